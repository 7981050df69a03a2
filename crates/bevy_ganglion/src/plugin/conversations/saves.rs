//! Saving and restoring from systems.

use std::{
    collections::VecDeque,
    mem,
    path::{Path, PathBuf},
};

use async_channel::{Receiver, bounded};
use bevy_ecs::prelude::*;

use super::{ReplyState, calls::announce_calls, no_conversation};
use crate::{
    Completion, Conversation, ConversationRestored, ConversationSaved, Engine, ErrorKind,
    RestoreConversation, Restored, RestoredCache, Result, SaveConversation, Turn,
    plugin::{
        announce,
        models::{
            Models,
            host::{Answer, catch_panic},
        },
    },
};

/// The most restores that land in one frame.
const RESTORES_PER_FRAME: usize = 16;

/// One conversation's work with files.
#[derive(Debug, Default)]
pub struct Files {
    /// In the order that they were asked for. No reply starts until they have landed.
    restores: VecDeque<Restore>,
    /// Closes when the latest job has ended. The next waits for that, even on another model's host.
    latest: Option<Receiver<()>>,
}

/// A restore that has been asked for.
#[derive(Debug)]
struct Restore {
    path: PathBuf,
    answer: Answer<Restored>,
    /// Saves that came after it. Made at once, they would write the old conversation over the new.
    saves: Vec<SaveConversation>,
    /// How many of the waiting prompts came before it, and so go with the old conversation.
    earlier: usize,
}

/// The jobs that change no conversation. They are carried out even if theirs is despawned.
#[derive(Resource, Default)]
pub struct FileJobs {
    saves: Vec<(Entity, PathBuf, Answer<()>)>,
    caches: Vec<(Entity, PathBuf, Answer<RestoredCache>)>,
}

impl Files {
    pub fn is_restoring(&self) -> bool {
        !self.restores.is_empty()
    }

    pub fn without_restores(self) -> Self {
        Self { restores: VecDeque::new(), ..self }
    }

    /// Has `job` follow this conversation's earlier ones. It is given the engine, if there is one.
    fn send<T: Send + 'static>(
        &mut self,
        entity: Entity,
        models: &Models,
        job: impl FnOnce(Option<&Engine>) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        let (running, ended) = bounded::<()>(1);
        let earlier = self.latest.replace(ended);
        let (sender, answer) = Answer::channel();
        match models.for_files_of(entity) {
            // Not withdrawn with its answer, since a save has to outlast the app.
            Ok(model) => model.host.send(move |hosted| {
                _ = earlier.map(|ended| ended.recv_blocking());
                _ = sender.try_send(catch_panic(|| job(hosted.engine().ok())));
                drop(running);
            }),
            Err(error) => _ = sender.try_send(Err(error)),
        }
        answer
    }
}

impl FileJobs {
    fn save(
        &mut self,
        SaveConversation { entity, path, has_cache }: SaveConversation,
        conversation: &Conversation,
        state: &mut ReplyState,
        models: &Models,
    ) {
        let (mut snapshot, own_path) = (conversation.snapshot(), path.clone());
        // A reply that has been stopped is saved as far as it went.
        if state.is_replying() && conversation.owed_reply.is_none() && !conversation.is_from_save {
            snapshot
                .push_reply(state.so_far().map_or_else(|| Turn::assistant(""), Completion::turn));
        }
        let job = move |engine: Option<&Engine>| {
            write(engine.filter(|_| has_cache), &snapshot, &own_path)
        };
        self.saves.push((entity, path, state.files.send(entity, models, job)));
    }
}

pub fn on_save(
    save: On<SaveConversation>,
    models: Models,
    mut jobs: ResMut<FileJobs>,
    mut conversations: Query<(&Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let (entity, save) = (save.entity, save.event().clone());
    let Ok((conversation, mut state)) = conversations.get_mut(entity) else {
        let result = Err(no_conversation(entity));
        return commands.trigger(ConversationSaved { entity, path: save.path, result });
    };
    let state = state.bypass_change_detection();
    match state.files.restores.back_mut() {
        Some(restore) => restore.saves.push(save),
        None => jobs.save(save, conversation, state, &models),
    }
}

pub fn on_restore(
    restore: On<RestoreConversation>,
    models: Models,
    mut jobs: ResMut<FileJobs>,
    mut states: Query<(&mut Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let (entity, path, own_path) = (restore.entity, restore.path.clone(), restore.path.clone());
    let Ok((mut conversation, mut state)) = states.get_mut(entity) else {
        let result = Err(no_conversation(entity));
        return commands.trigger(ConversationRestored { entity, path, result });
    };
    if restore.is_cache_only {
        let snapshot = conversation.snapshot();
        let answer = state.files.send(entity, &models, move |engine| {
            engine.map_or(Ok(RestoredCache::NoModel), |it| it.restore_cache(&snapshot, own_path))
        });
        return jobs.caches.push((entity, path, answer));
    }
    state.stop(&mut conversation);
    let answer = state.files.send(entity, &models, move |engine| read(engine, &own_path));
    let earlier = conversation.waiting.len();
    state.files.restores.push_back(Restore { path, answer, saves: Vec::new(), earlier });
}

pub fn finish_file_jobs(mut jobs: ResMut<FileJobs>, mut commands: Commands) {
    jobs.saves.retain_mut(|(entity, path, answer)| {
        let Some(result) = answer.take() else { return true };
        commands.trigger(ConversationSaved { entity: *entity, path: mem::take(path), result });
        false
    });
    jobs.caches.retain_mut(|(entity, path, answer)| {
        let Some(result) = answer.take() else { return true };
        announce(
            &mut commands,
            ConversationRestored { entity: *entity, path: mem::take(path), result },
        );
        false
    });
}

pub fn finish_restores(
    models: Models,
    mut jobs: ResMut<FileJobs>,
    mut conversations: Query<(Entity, &mut Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let landed = conversations.iter_mut().filter_map(|(entity, conversation, mut state)| {
        // The reply that it stopped has to end first, in the history that it belongs to.
        let result =
            state.files.restores.front().filter(|_| !state.is_replying())?.answer.take()?;
        let restore = state.files.restores.pop_front()?;
        Some((entity, conversation, state, restore, result))
    });
    for (entity, mut conversation, mut state, restore, result) in landed.take(RESTORES_PER_FRAME) {
        let result = result.map(|restored| {
            let old = mem::replace(&mut *conversation, restored.conversation);
            for later in &mut state.files.restores {
                later.earlier = later.earlier - restore.earlier + conversation.waiting.len();
            }
            // These prompts were meant for the restored conversation, and so take its settings.
            let usual = conversation.settings();
            let later = old.waiting.into_iter().skip(restore.earlier);
            conversation.waiting.extend(later.map(|prompt| prompt.rebased(usual.clone())));
            state.resume(&mut conversation);
            restored.cache
        });
        for save in restore.saves {
            jobs.save(save, &conversation, &mut state, &models);
        }
        announce(&mut commands, ConversationRestored { entity, path: restore.path, result });
        commands.queue(move |world: &mut World| announce_calls(world, entity));
    }
}

/// The messages are saved even if the engine has stopped.
fn write(engine: Option<&Engine>, conversation: &Conversation, path: &Path) -> Result<()> {
    match engine.map(|engine| engine.save(conversation, path)) {
        Some(Err(error)) if error.kind() != ErrorKind::Stopped => Err(error),
        Some(Ok(())) => Ok(()),
        _ => conversation.write(path),
    }
}

fn read(engine: Option<&Engine>, path: &Path) -> Result<Restored> {
    let bare = |conversation| Restored { conversation, cache: RestoredCache::NoModel };
    engine.map_or_else(|| Conversation::read(path).map(bare), |engine| engine.restore(path))
}
