//! What the plugin tells its app, and what it hears from it.

use bevy_ecs::system::RunSystemOnce;

use super::*;

#[test]
fn each_state_has_its_run_condition() {
    let (cache, mut game) = (Cache::new(), Game::without_model());
    let holds = |game: &mut Game| {
        let conditions = [model_unloaded, model_loading, model_ready, model_failed];
        conditions
            .map(|condition| game.0.world_mut().run_system_once::<_, bool, _>(condition).unwrap())
    };
    assert_eq!(holds(&mut game), [true, false, false, false]);
    game.ganglion().load(cache.builder(MODEL));
    assert_eq!(holds(&mut game), [false, true, false, false]);
    game.wait::<ModelLoaded>(1);
    assert_eq!(holds(&mut game), [false, false, true, false]);
    game.ganglion().load(cache.builder("missing.gguf"));
    game.wait::<ModelFailed>(1);
    assert_eq!(holds(&mut game), [false, false, false, true]);
}

#[test]
fn memory_warnings_lower_the_budget_to_what_pins_and_then_to_the_least() {
    let cache = Cache::new();
    let needs = cache.builder(MODEL).inspect().unwrap().memory;
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.interrupt(1, "Hello");
    for (count, budget) in [(1, needs.pinned), (2, needs.least), (3, needs.least)] {
        game.send(MemoryWarning);
        assert_eq!(game.wait::<BudgetChanged>(count).result.unwrap(), budget);
    }
    game.ganglion().set_speed_limit(None).unwrap();
    game.wait::<ReplyFinished>(1);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello"]));
}

#[test]
#[cfg(feature = "lifecycle")]
fn the_background_frees_the_weights_and_does_not_undo_the_apps_own_suspension() {
    use bevy_window::AppLifecycle;

    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL).preload());
    game.wait::<ModelLoaded>(1);
    let loaded = game.ganglion().stats().memory;
    let tell = |game: &mut Game, change: AppLifecycle| {
        game.0.world_mut().write_message(change);
        game.run(1);
        game.ganglion().is_suspended()
    };
    assert!(tell(&mut game, AppLifecycle::Suspended));
    game.run_until(|game| game.ganglion().stats().memory < loaded);
    let entity = game.spawn(character(1));
    game.send(Prompt::user(entity, "Hello"));

    game.ganglion().suspend();
    assert!(tell(&mut game, AppLifecycle::Running));
    assert!(tell(&mut game, AppLifecycle::WillSuspend));
    game.ganglion().resume();
    assert_eq!(
        (game.ganglion().is_suspended(), game.ganglion().stats().generated_tokens),
        (true, 0)
    );
    assert!(!tell(&mut game, AppLifecycle::WillResume));
    game.wait::<ReplyFinished>(1);
}

#[test]
#[cfg(feature = "diagnostic")]
fn diagnostics_follow_a_reply_while_it_is_written() {
    use bevy_diagnostic::DiagnosticsStore;
    use bevy_ganglion::GanglionDiagnosticsPlugin as Paths;

    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL).preload().speed_limit(20.0));
    game.0.add_plugins(Paths);
    let value = |game: &Game, path| {
        game.0.world().resource::<DiagnosticsStore>().get(&path).unwrap().value()
    };
    let entity = game.spawn(character(1).with_max_tokens(900));
    game.send(Prompt::user(entity, "Hello"));
    game.run_until(|game| {
        value(game, Paths::TOKENS_PER_SECOND) > Some(0.0) && value(game, Paths::HIT_RATE).is_some()
    });
    assert!(game.seen::<ReplyFinished>().is_empty());

    let weights =
        cache.builder(MODEL).inspect().unwrap().feed_forward.0 as f64 / f64::from(1 << 20);
    assert_eq!(value(&game, Paths::HIT_RATE), Some(100.0));
    assert!((weights..64.0).contains(&value(&game, Paths::MEMORY).unwrap()));
    assert!(value(&game, Paths::BYTES_READ) >= Some(weights));

    game.send(StopReply { entity });
    let tokens = game.wait::<ReplyFinished>(1).completion.tokens.len();
    game.run_until(|game| value(game, Paths::TOKENS_PER_SECOND) == Some(0.0));
    assert_eq!(game.ganglion().stats().generated_tokens, tokens as u64);
}
