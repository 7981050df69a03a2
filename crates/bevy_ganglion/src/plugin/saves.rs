//! Saving and restoring from systems.

use std::{mem, path::PathBuf, sync::Arc};

use bevy_ecs::prelude::*;

use super::{
    ConversationRestored, ConversationSaved, Ganglion, ReplyState, RestoreConversation,
    SaveConversation, announce,
    host::Job,
    replies::{Restore, announce_calls, no_conversation},
};
use crate::{Conversation, engine::conversation::QueuedPrompt};

/// The most restores that land in one frame.
const RESTORES_PER_FRAME: usize = 16;

pub(super) fn on_save(
    save: On<SaveConversation>,
    ganglion: If<Res<Ganglion>>,
    mut conversations: Query<(&Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let (entity, path) = (save.entity, save.path.clone());
    let Ok((conversation, mut state)) = conversations.get_mut(entity) else {
        let result = Err(no_conversation(entity));
        return commands.trigger(ConversationSaved { entity, path, result });
    };
    match state.bypass_change_detection().restores.back_mut() {
        Some(restore) => restore.saves.push(path),
        None => ganglion.host.send(save_job(entity, conversation, &state, path)),
    }
}

fn save_job(entity: Entity, conversation: &Conversation, state: &ReplyState, path: PathBuf) -> Job {
    let mut snapshot = conversation.snapshot();
    if let Some(prompt) = state.owed_reply() {
        snapshot.waiting.push_front(prompt);
    } else if state.is_replying() {
        snapshot.push_reply(state.turn());
    }
    Job::Save(entity, Box::new(snapshot), path)
}

pub(super) fn on_restore(
    restore: On<RestoreConversation>,
    ganglion: If<Res<Ganglion>>,
    mut states: Query<(&Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let (entity, path) = (restore.entity, restore.path.clone());
    let Ok((conversation, mut state)) = states.get_mut(entity) else {
        let result = Err(no_conversation(entity));
        return commands.trigger(ConversationRestored { entity, path, result });
    };
    state.stop();
    let answer = ganglion.host.ask(|answer| Job::Restore(path.clone(), answer));
    state.restores.push_back(Restore {
        path,
        answer,
        saves: Vec::new(),
        earlier: conversation.waiting.len(),
    });
}

pub(super) fn finish_restores(
    ganglion: Res<Ganglion>,
    mut conversations: Query<(Entity, &mut Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let landed = conversations.iter_mut().filter_map(|(entity, conversation, mut state)| {
        // The reply that it stopped has to end first, in the history that it belongs to.
        let result = state.restores.front().filter(|_| !state.is_replying())?.answer.take()?;
        let restore = state.restores.pop_front()?;
        Some((entity, conversation, state, restore, result))
    });
    for (entity, mut conversation, mut state, restore, result) in landed.take(RESTORES_PER_FRAME) {
        let result = result.map(|restored| {
            let old = mem::replace(&mut *conversation, restored.conversation);
            for later in &mut state.restores {
                later.earlier = later.earlier - restore.earlier + conversation.waiting.len();
            }
            // These prompts were meant for the restored conversation, and so take its settings.
            let settings = Arc::new(conversation.settings());
            let later = old.waiting.into_iter().skip(restore.earlier);
            let later =
                later.map(|prompt| QueuedPrompt { settings: Arc::clone(&settings), ..prompt });
            conversation.waiting.extend(later);
            let open = conversation.open_calls();
            conversation.open_call_ids = Some(open.iter().map(|call| call.id.clone()).collect());
            state.unannounced = open.into();
            restored.cache
        });
        for path in restore.saves {
            ganglion.host.send(save_job(entity, &conversation, &state, path));
        }
        announce(&mut commands, ConversationRestored { entity, path: restore.path, result });
        commands.queue(move |world: &mut World| announce_calls(world, entity));
    }
}
