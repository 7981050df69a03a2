//! Saving and restoring from systems.

use std::{
    mem,
    path::{Path, PathBuf},
};

use async_channel::{Receiver, bounded};
use bevy_ecs::prelude::*;

use super::{ReplyState, calls::announce_calls, no_conversation};
use crate::{
    Conversation, ConversationRestored, ConversationSaved, Engine, ErrorKind, RestoreConversation,
    Restored, RestoredCache, Result, SaveConversation,
    plugin::{
        announce,
        models::{
            Models,
            host::{Answer, catch_panic},
        },
    },
};

/// The maximum number of restores that complete in one frame.
const RESTORES_PER_FRAME: usize = 16;

/// A restore that has been asked for.
#[derive(Debug)]
pub struct Restore {
    path: PathBuf,
    answer: Answer<Restored>,
    /// Saves that came after it. Made at once, they would write the old conversation over the new.
    saves: Vec<SaveConversation>,
    /// How many of the waiting prompts came before it, and so go with the old conversation.
    earlier: usize,
}

/// The work with files in progress.
#[derive(Resource, Default)]
pub struct FileJobs {
    /// Each job's conversation and path, and a channel that closes when it has ended.
    running: Vec<(Entity, PathBuf, Receiver<()>)>,
    // Saves and cache-only restores do not change a conversation, so they finish even if it is despawned.
    saves: Vec<(Entity, PathBuf, Answer<()>)>,
    caches: Vec<(Entity, PathBuf, Answer<RestoredCache>)>,
}

/// Whether a job is done even if nobody waits for its answer any more.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

impl FileJobs {
    /// Has `job` follow the earlier ones of its conversation and of its path, even those on another
    /// model's host. It is given the engine, if there is one.
    fn send<T: Send + 'static>(
        &mut self,
        (entity, path): (Entity, &Path),
        access: Access,
        models: &Models,
        job: impl FnOnce(Option<&Engine>, &Path) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        self.running.retain(|(.., ended)| !ended.is_closed());
        let related =
            self.running.iter().filter(|(other, file, _)| *other == entity || file == path);
        let earlier: Vec<_> = related.map(|(.., ended)| ended.clone()).collect();
        let ((running, ended), (sender, answer)) = (bounded::<()>(1), Answer::channel());
        let path = path.to_owned();
        self.running.push((entity, path.clone(), ended));
        match models.for_files_of(entity) {
            Ok(model) => model.host.send(move |hosted| {
                earlier.iter().for_each(|ended| _ = ended.recv_blocking());
                if access == Access::Write || !sender.is_closed() {
                    _ = sender.try_send(catch_panic(|| job(hosted.engine().ok(), &path)));
                }
                drop(running);
            }),
            Err(error) => _ = sender.try_send(Err(error)),
        }
        answer
    }

    fn save(&mut self, save: SaveConversation, conversation: &Conversation, models: &Models) {
        let (SaveConversation { entity, path, has_cache }, snapshot) =
            (save, conversation.snapshot());
        let answer = self.send((entity, &path), Access::Write, models, move |engine, path| {
            write(engine.filter(|_| has_cache), &snapshot, path)
        });
        self.saves.push((entity, path, answer));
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
    match state.bypass_change_detection().restores.back_mut() {
        Some(restore) => restore.saves.push(save),
        None => jobs.save(save, conversation, &models),
    }
}

pub fn on_restore(
    restore: On<RestoreConversation>,
    models: Models,
    mut jobs: ResMut<FileJobs>,
    mut states: Query<(&mut Conversation, &mut ReplyState)>,
    mut commands: Commands,
) {
    let (entity, path) = (restore.entity, restore.path.clone());
    let Ok((mut conversation, mut state)) = states.get_mut(entity) else {
        let result = Err(no_conversation(entity));
        return commands.trigger(ConversationRestored { entity, path, result });
    };
    if restore.is_cache_only {
        let snapshot = conversation.snapshot();
        let answer = jobs.send((entity, &path), Access::Read, &models, move |engine, path| {
            engine.map_or(Ok(RestoredCache::NoModel), |it| it.restore_cache(&snapshot, path))
        });
        return jobs.caches.push((entity, path, answer));
    }
    state.stop(&mut conversation);
    let answer = jobs.send((entity, &path), Access::Read, &models, read);
    let earlier = conversation.waiting.len();
    state.restores.push_back(Restore { path, answer, saves: Vec::new(), earlier });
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
            let usual = conversation.settings();
            let later = old.waiting.into_iter().skip(restore.earlier);
            conversation.waiting.extend(later.map(|prompt| prompt.rebased(usual.clone())));
            state.resume(&mut conversation);
            restored.cache
        });
        for save in restore.saves {
            jobs.save(save, &conversation, &models);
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
