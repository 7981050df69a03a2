use bevy_app::ScheduleRunnerPlugin;
use bevy_ganglion::RestoredCache;

use super::*;

#[test]
fn prompts_sent_before_the_load_ends_are_answered_in_turn() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let cast = [1, 2].map(|seed| (seed, game.spawn(character(seed))));
    for text in ["Hello", "Goodbye"] {
        cast.iter().for_each(|&(_, entity)| game.send(Prompt::user(entity, text)));
    }
    game.wait::<ReplyFinished>(4);
    for (seed, entity) in cast {
        let expected = history_alone(&cache, seed, &["Hello", "Goodbye"]);
        assert_eq!(game.history(entity), expected);
        let own = game.seen::<ReplyText>().iter().filter(|piece| piece.entity == entity);
        let streamed: String = own.map(|piece| &*piece.text).collect();
        assert_eq!(streamed, [2, 4].map(|at| expected[at].text().unwrap()).concat());
    }
}

#[test]
fn a_plain_app_runs_until_an_observer_of_the_entity_ends_it() {
    let cache = Cache::new();
    let runner = ScheduleRunnerPlugin::run_loop(Duration::from_millis(2));
    let greet = |mut commands: Commands| {
        let leave = |done: On<ReplyFinished>, mut exit: MessageWriter<AppExit>| {
            exit.write(AppExit::from_code(done.completion.tokens.len() as u8));
        };
        let entity = commands.spawn(character(0)).observe(leave).id();
        commands.trigger(Prompt::user(entity, "Hello"));
    };
    let plugins = (runner, GanglionPlugin::new(cache.builder(MODEL)));
    let exit = App::new().add_plugins(plugins).add_systems(Startup, greet).run();
    assert_eq!(exit, AppExit::from_code(12));
}

#[test]
fn a_stopped_reply_stays_as_far_as_it_went_and_the_next_prompt_follows() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.interrupt(1, "Hello");
    game.send(Prompt::user(entity, "Wait"));
    game.send(StopReply { entity });
    let stopped = game.wait::<ReplyFinished>(1).completion;
    assert_eq!((stopped.finish_reason, stopped.tokens.len()), (FinishReason::Cancelled, 1));

    game.ganglion().set_speed_limit(None).unwrap();
    let next = game.wait::<ReplyFinished>(2).completion;
    let turns = [Turn::assistant(stopped.text), Turn::user("Wait"), Turn::assistant(next.text)];
    assert_eq!(game.history(entity)[2..], turns);
}

#[test]
fn a_reply_can_be_stopped_before_it_has_started() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "Hello"));
    game.send(StopReply { entity });
    game.0.update();
    assert_eq!(game.seen::<ReplyFinished>()[0].completion.finish_reason, FinishReason::Cancelled);
    assert_eq!(game.history(entity), [Turn::user("Hello"), Turn::assistant("")]);
}

#[test]
fn despawning_or_removing_the_conversation_cancels_its_reply() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let (despawned, removed) = (game.interrupt(1, "Hello"), game.interrupt(1, "Hello"));
    game.0.world_mut().despawn(despawned);
    let taken = game.0.world_mut().entity_mut(removed).take::<Conversation>().unwrap();
    assert!(!game.0.world().get::<ReplyState>(removed).unwrap().is_replying());

    // Had its reply gone on beside this one, its cache would have grown by the whole of it.
    game.ganglion().set_speed_limit(None).unwrap();
    let (other, taken) = (game.spawn(character(2)), game.spawn(taken));
    game.send(Prompt::user(other, "Hello"));
    let prompt = game.wait::<ReplyFinished>(1).completion.prompt_tokens.len();
    game.send(SaveConversation::new(taken, cache.path("taken.chat")));
    game.send(RestoreConversation::new(taken, cache.path("taken.chat")));
    let kept = game.wait::<ConversationRestored>(1).result.unwrap();
    assert!(matches!(kept, RestoredCache::Loaded { tokens, .. } if tokens == prompt), "{kept:?}");
    assert!(game.seen::<ReplyFinished>().iter().map(|done| done.entity).eq([other]));
}

#[test]
fn a_prompt_that_fails_is_handed_back_and_spoils_no_later_one() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL).context(128));
    let (entity, bare) = (game.spawn(character(1)), game.0.world_mut().spawn_empty().id());
    let long = Turn::user("#".repeat(200));
    game.send(Prompt::new(entity, long.clone()));
    game.send(Prompt::user(entity, "Hello"));
    let failed = game.wait::<ReplyFailed>(1);
    assert!(matches!(failed.error.kind(), ErrorKind::PromptTooLong { .. }));
    assert_eq!(failed.turn, Some(long));
    game.wait::<ReplyFinished>(1);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello"]));

    game.send(Prompt::user(bare, "Anyone?"));
    assert_eq!(game.wait::<ReplyFailed>(2).turn, Some(Turn::user("Anyone?")));
}
