//! The plugin, in an app that is stepped by hand.

#[cfg(feature = "asset")]
mod assets;
mod calling;
mod host_app;
mod own_saves;
mod questions;
mod replying;
mod save_points;
mod saving;
mod scripts;
mod switching;
#[cfg(feature = "typed")]
mod typed;

use std::{
    thread,
    time::{Duration, Instant},
};

use bevy_app::prelude::*;
use bevy_ecs::prelude::*;
use bevy_ganglion::{EngineBuilder, ErrorKind, LoadStage, prelude::*};

use crate::support::{CRAWL, Cache, cache_offset, character, say};

const MODEL: &str = "tiny-granite.gguf";
const OTHER_MODEL: &str = "tiny-llama.gguf";

/// Every event of one type so far.
#[derive(Resource)]
struct Seen<E: Event>(Vec<E>);

struct Game(App);

impl Game {
    fn new(builder: EngineBuilder) -> Self {
        Self::in_app(App::new(), GanglionPlugin::new(builder))
    }

    fn scripted(script: Script) -> Self {
        Self::in_app(App::new(), GanglionPlugin::scripted(script))
    }

    fn without_model() -> Self {
        Self::in_app(App::new(), GanglionPlugin::default())
    }

    fn in_app(mut app: App, plugin: GanglionPlugin) -> Self {
        app.add_plugins(plugin);
        let replies =
            Self(app).watch::<ReplyText>().watch::<ReplyFinished>().watch::<ReplyFailed>();
        let saves = replies.watch::<ConversationSaved>().watch::<ConversationRestored>();
        saves.watch::<ModelLoaded>().watch::<ModelFailed>().watch::<BudgetChanged>()
    }

    fn watch<E: Event + Clone>(mut self) -> Self {
        let record = |event: On<E>, mut seen: ResMut<Seen<E>>| seen.0.push(event.event().clone());
        self.0.insert_resource(Seen::<E>(Vec::new())).add_observer(record);
        self
    }

    fn seen<E: Event>(&self) -> &[E] {
        &self.0.world().resource::<Seen<E>>().0
    }

    /// Runs frames until there have been `count` such events, and returns the last of those.
    fn wait<E: Event + Clone>(&mut self, count: usize) -> E {
        self.run_until(|game| game.seen::<E>().len() >= count);
        self.seen::<E>()[count - 1].clone()
    }

    fn run_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            let failures = self.seen::<ReplyFailed>();
            assert!(start.elapsed() < Duration::from_secs(300), "the app hangs: {failures:?}");
            thread::sleep(Duration::from_millis(2));
            self.0.update();
        }
    }

    fn run(&mut self, frames: usize) {
        (0..frames).for_each(|_| self.0.update());
    }

    /// Has `spawn` make an entity through commands.
    fn command(&mut self, spawn: impl FnOnce(&mut Commands) -> Entity) -> Entity {
        let entity = spawn(&mut self.0.world_mut().commands());
        self.0.world_mut().flush();
        entity
    }

    fn spawn(&mut self, conversation: Conversation) -> Entity {
        self.0.world_mut().spawn(conversation).id()
    }

    fn send<'a>(&mut self, event: impl Event<Trigger<'a>: Default>) {
        self.0.world_mut().trigger(event);
    }

    /// Spawns a character, and leaves it in the middle of a reply that has some text.
    fn interrupt(&mut self, seed: u64, text: &str) -> Entity {
        let entity = self.spawn(character(seed));
        self.ganglion().set_speed_limit(Some(CRAWL)).unwrap();
        self.send(Prompt::user(entity, text));
        self.run_until(|game| !game.0.world().get::<ReplyState>(entity).unwrap().text().is_empty());
        entity
    }

    fn ganglion(&mut self) -> Mut<'_, Ganglion> {
        self.0.world_mut().resource_mut()
    }

    fn history(&self, entity: Entity) -> &[Turn] {
        self.0.world().get::<Conversation>(entity).unwrap().messages()
    }
}

/// The history that the blocking engine gives a character who is told these things.
fn history_alone(cache: &Cache, seed: u64, texts: &[&str]) -> Vec<Turn> {
    history_with(cache, MODEL, seed, texts)
}

fn history_with(cache: &Cache, model: &str, seed: u64, texts: &[&str]) -> Vec<Turn> {
    let (engine, mut conversation) = (cache.builder(model).build().unwrap(), character(seed));
    texts.iter().for_each(|text| _ = say(&engine, &mut conversation, text));
    conversation.messages().to_vec()
}

/// Naming an item fails to compile if two of the three preludes have it.
#[expect(unused_imports, reason = "importing is the check")]
mod the_preludes_do_not_clash {
    use super::{
        AskExt, Budget, BudgetChanged, Bytes, Chat, Chosen, Conversation, ConversationRestored,
        ConversationSaved, Embedded, Embedding, Engine, FinishReason, Ganglion, GanglionPlugin,
        GanglionSystems, LanguageModel, MemoryWarning, Message, ModelFailed, ModelLoaded,
        ModelSource, ModelState, ModelUnloaded, Priority, Prompt, ReplyFailed, ReplyFinished,
        ReplyState, ReplyText, Request, RestoreConversation, Result, Sampling, SaveConversation,
        Script, StopReply, Turn, Update, UsesModel,
    };
}

#[test]
fn loading_goes_through_its_stages_and_still_tells_the_builders_callbacks() {
    let (cache, (step, steps)) = (Cache::new(), std::sync::mpsc::sync_channel(0));
    let also = step.clone();
    let builder = cache.builder(MODEL).in_place(false).on_progress(move |_| _ = step.send(()));
    let mut game = Game::new(builder.on_load(move |_, _| _ = also.send(())));
    // The load waits for each report to be taken, so every stage lasts a frame.
    let mut stages = Vec::new();
    while steps.recv_timeout(Duration::from_secs(300)).is_ok() {
        game.0.update();
        let ModelState::Loading(progress) = *game.ganglion().state() else { break };
        stages.push(progress.stage);
        if progress.stage == LoadStage::Reading {
            break;
        }
    }
    drop(steps);
    stages.dedup();
    assert_eq!(stages, [LoadStage::Converting, LoadStage::Reading]);
    game.wait::<ModelLoaded>(1);
    assert!(matches!(game.ganglion().state(), ModelState::Ready));
}

#[test]
fn a_model_that_fails_to_load_hands_each_prompt_back() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL).memory(Bytes::mib(1)));
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "One"));
    game.send(Prompt::user(entity, "Two"));
    let kind = game.wait::<ModelFailed>(1).error.kind();
    assert!(matches!(kind, ErrorKind::BudgetTooSmall { .. }));
    assert!(matches!(game.ganglion().state(), ModelState::Failed(_)));
    for (count, text) in [(1, "One"), (2, "Two")] {
        let failed = game.wait::<ReplyFailed>(count);
        assert_eq!((failed.error.kind(), failed.turn), (kind, Some(Turn::user(text))));
    }
    assert_eq!(game.history(entity), []);
}

#[test]
fn systems_change_the_budget_and_suspend_without_changing_the_text() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.interrupt(1, "Hello");
    game.ganglion().suspend();
    game.ganglion().set_speed_limit(None).unwrap();
    game.ganglion().set_memory(Bytes(1));
    let refusal = game.wait::<BudgetChanged>(1).result.unwrap_err();
    let ErrorKind::BudgetTooSmall { least, .. } = refusal.kind() else { panic!("{refusal}") };
    assert_eq!(game.ganglion().memory(), Some(Bytes::mib(64)));

    game.ganglion().set_memory(least);
    assert_eq!(game.wait::<BudgetChanged>(2).result.unwrap(), least);
    assert_eq!(game.ganglion().memory(), Some(least));
    assert!(game.seen::<ReplyFinished>().is_empty());
    game.ganglion().resume();
    game.wait::<ReplyFinished>(1);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello"]));
}

#[test]
fn a_conversation_can_be_spawned_before_the_plugin_is_added() {
    let (cache, mut app) = (Cache::new(), App::new());
    let early = app.world_mut().spawn(character(1)).id();
    let mut game = Game::in_app(app, GanglionPlugin::new(cache.builder(MODEL)));
    let late = game.spawn(character(1));
    [early, late].into_iter().for_each(|entity| game.send(Prompt::user(entity, "Hello")));
    game.wait::<ReplyFinished>(2);
    let expected = history_alone(&cache, 1, &["Hello"]);
    assert_eq!([game.history(early), game.history(late)], [&expected; 2]);
}
