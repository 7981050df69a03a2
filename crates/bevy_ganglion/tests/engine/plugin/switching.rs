use super::*;

#[test]
fn a_prompt_waits_for_a_model_that_is_loaded_later() {
    let (cache, mut game) = (Cache::new(), Game::without_model());
    let entity = game.spawn(character(1));
    ["Hello", "Goodbye"].into_iter().for_each(|text| game.send(Prompt::user(entity, text)));
    game.run(20);
    assert!(matches!(game.ganglion().state(), ModelState::Unloaded));
    assert!(game.seen::<ReplyFinished>().is_empty() && game.seen::<ReplyFailed>().is_empty());

    game.ganglion().load(cache.builder(MODEL));
    game.wait::<ReplyFinished>(2);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello", "Goodbye"]));
    assert_eq!(game.wait::<ModelLoaded>(1).entity, game.ganglion().entity());
}

#[test]
fn a_switch_ends_a_reply_that_has_begun_and_hands_the_others_on() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let speaker = game.interrupt(1, "Hello");
    let said = game.0.world().get::<ReplyState>(speaker).unwrap().text().to_owned();
    // The first engine takes this prompt, and writes none of its reply.
    game.ganglion().suspend();
    let listener = game.spawn(character(2));
    game.send(Prompt::user(listener, "Hello"));
    game.run(20);

    game.ganglion().load(cache.builder(OTHER_MODEL));
    let cut = game.wait::<ReplyFinished>(1);
    assert_eq!((cut.entity, cut.completion.finish_reason), (speaker, FinishReason::Cancelled));
    assert_eq!(game.history(speaker).last(), Some(&Turn::assistant(said)));

    game.wait::<ModelLoaded>(2);
    game.run(20);
    assert_eq!(game.ganglion().stats().generated_tokens, 0, "the suspension holds");
    game.ganglion().set_speed_limit(None).unwrap();
    game.ganglion().resume();
    game.wait::<ReplyFinished>(2);
    assert_eq!(game.history(listener), history_with(&cache, OTHER_MODEL, 2, &["Hello"]));
    assert!(game.seen::<ReplyFailed>().is_empty());
}

#[test]
fn loads_that_are_overtaken_leave_no_trace() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.spawn(character(1));
    game.send(Prompt::user(entity, "Hello"));
    game.ganglion().load(cache.builder("missing.gguf"));
    game.ganglion().load(cache.builder(OTHER_MODEL));
    game.ganglion().unload();
    game.ganglion().reload();
    game.wait::<ReplyFinished>(1);
    assert_eq!(game.history(entity), history_with(&cache, OTHER_MODEL, 1, &["Hello"]));
    assert_eq!((game.seen::<ModelLoaded>().len(), game.seen::<ModelFailed>().len()), (1, 0));
}

#[test]
fn a_conversation_goes_on_after_an_unload() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL)).watch::<ModelUnloaded>();
    let entity = game.spawn(character(1));
    game.send(Prompt::user(entity, "Hello"));
    game.wait::<ReplyFinished>(1);
    game.ganglion().unload();
    game.send(Prompt::user(entity, "Goodbye"));
    game.wait::<ModelUnloaded>(1);
    assert_eq!(game.ganglion().memory(), None);

    game.ganglion().reload();
    game.wait::<ReplyFinished>(2);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello", "Goodbye"]));
}

#[test]
fn a_retry_from_the_failures_observer_saves_the_prompts() {
    let cache = Cache::new();
    let path = cache.path("late.gguf");
    let mut game = Game::new(cache.builder(path.to_str().unwrap()));
    game.0.add_observer(move |_: On<ModelFailed>, mut ganglion: ResMut<Ganglion>| {
        std::fs::copy(crate::support::asset(MODEL), &path).unwrap();
        ganglion.reload();
    });
    let entity = game.spawn(character(1));
    game.send(Prompt::user(entity, "Hello"));
    game.wait::<ReplyFinished>(1);
    assert_eq!(game.wait::<ModelFailed>(1).error.kind(), ErrorKind::NotFound);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello"]));
}

#[test]
fn two_models_answer_at_once_each_in_its_own_budget() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let other = LanguageModel::new(cache.builder(OTHER_MODEL).memory(Bytes::mib(48)));
    let other = game.0.world_mut().spawn(other).id();
    game.wait::<ModelLoaded>(2);
    assert_eq!(game.0.world().get::<LanguageModel>(other).unwrap().memory(), Some(Bytes::mib(48)));
    assert_eq!(game.ganglion().memory(), Some(Bytes::mib(64)));

    let texts = ["Hello", "Any news?", "Goodbye"];
    let cast =
        [game.spawn(character(1)), game.0.world_mut().spawn((character(1), UsesModel(other))).id()];
    texts.iter().for_each(|&text| cast.iter().for_each(|&it| game.send(Prompt::user(it, text))));
    game.wait::<ReplyFinished>(6);
    for (entity, model) in cast.into_iter().zip([MODEL, OTHER_MODEL]) {
        assert_eq!(game.history(entity), history_with(&cache, model, 1, &texts));
    }
}

#[test]
fn a_model_that_is_despawned_finishes_its_saves_and_leaves_its_prompts_to_the_default() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let mut other = LanguageModel::new(cache.builder(OTHER_MODEL));
    other.suspend();
    let other = game.0.world_mut().spawn(other).id();
    let entity = game.0.world_mut().spawn((character(1), UsesModel(other))).id();
    game.wait::<ModelLoaded>(2);
    game.send(Prompt::user(entity, "Hello"));
    game.send(SaveConversation::new(entity, cache.path("saved.chat")));
    game.0.world_mut().despawn(other);
    game.wait::<ReplyFinished>(1);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello"]));
    game.wait::<ConversationSaved>(1).result.unwrap();
}

#[test]
fn a_prompt_for_an_entity_that_is_no_model_fails() {
    let mut game = Game::without_model();
    let nothing = game.0.world_mut().spawn_empty().id();
    let entity = game.0.world_mut().spawn((character(1), UsesModel(nothing))).id();
    game.send(Prompt::user(entity, "Hello"));
    let failed = game.wait::<ReplyFailed>(1);
    assert!(failed.error.to_string().contains("no `LanguageModel`"));
    assert_eq!(failed.turn, Some(Turn::user("Hello")));
}

#[test]
fn a_restore_on_a_new_model_waits_for_another_models_save_and_keeps_its_cache() {
    let cache = Cache::new();
    let mut game = Game::without_model();
    let cast = |game: &mut Game| {
        let model = game.0.world_mut().spawn(LanguageModel::new(cache.builder(MODEL))).id();
        (model, game.0.world_mut().spawn((character(1), UsesModel(model))).id())
    };
    let (model, old) = cast(&mut game);
    game.send(Prompt::user(old, "Hello"));
    game.wait::<ReplyFinished>(1);
    game.send(SaveConversation::new(old, cache.path("saved.chat")));
    [old, model].into_iter().for_each(|entity| _ = game.0.world_mut().despawn(entity));

    let (_, new) = cast(&mut game);
    game.send(RestoreConversation::new(new, cache.path("saved.chat")));
    let restored = game.wait::<ConversationRestored>(1).result;
    assert!(matches!(restored, Ok(bevy_ganglion::RestoredCache::Loaded { .. })), "{restored:?}");
}
