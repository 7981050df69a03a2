use bevy_ganglion::RestoredCache;

use super::*;

#[test]
fn an_app_that_is_saved_in_mid_reply_and_dropped_goes_on_in_the_next() {
    let cache = Cache::new();
    let (mut game, path) = (Game::new(cache.builder(MODEL)), cache.path("inn.chat"));
    let entity = game.interrupt(1, "One");
    game.send(Prompt::user(entity, "Two"));
    game.ganglion().suspend();
    game.send(SaveConversation::new(entity, &path));
    drop(game);

    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.spawn(Conversation::default());
    game.send(RestoreConversation::new(entity, &path));
    game.send(Prompt::user(entity, "Three"));
    let restored = game.wait::<ConversationRestored>(1).result;
    assert!(matches!(restored, Ok(RestoredCache::Loaded { .. })), "{restored:?}");
    let usage = game.wait::<ReplyFinished>(1).completion.usage;
    assert_eq!(usage.reused_tokens(), usage.prompt_tokens() - 1);
    game.wait::<ReplyFinished>(3);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["One", "Two", "Three"]));
}

#[test]
fn a_save_that_follows_a_restore_does_not_write_the_old_conversation() {
    let cache = Cache::new();
    let path = cache.path("inn.chat");
    character(7).write(&path).unwrap();
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.spawn(Conversation::default());
    game.send(RestoreConversation::new(entity, &path));
    game.send(SaveConversation::new(entity, &path));
    game.wait::<ConversationSaved>(1).result.unwrap();
    assert_eq!(Conversation::read(&path).unwrap().messages(), character(7).messages());
}

#[test]
fn a_restore_that_fails_leaves_the_conversation_to_answer() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.spawn(character(1));
    game.send(RestoreConversation::new(entity, cache.path("missing.chat")));
    game.send(Prompt::user(entity, "Hello"));
    assert_eq!(
        game.wait::<ConversationRestored>(1).result.unwrap_err().kind(),
        ErrorKind::NotFound
    );
    game.wait::<ReplyFinished>(1);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello"]));
}

#[test]
fn messages_are_saved_and_restored_without_a_model() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL).memory(Bytes::mib(1)));
    let (saved, restored) = (game.spawn(character(1)), game.spawn(Conversation::default()));
    game.send(SaveConversation::new(saved, cache.path("inn.chat")));
    game.send(RestoreConversation::new(restored, cache.path("inn.chat")));
    assert_eq!(game.wait::<ConversationRestored>(1).result.unwrap(), RestoredCache::NoModel);
    assert_eq!(game.history(restored), character(1).messages());
}

#[test]
fn a_prompt_that_was_saved_while_it_waited_is_answered_once_after_a_restore() {
    let cache = Cache::new();
    let (mut game, path) = (Game::new(cache.builder(MODEL)), cache.path("inn.chat"));
    let entity = game.interrupt(1, "One");
    game.send(Prompt::user(entity, "Two"));
    game.send(SaveConversation::new(entity, &path));
    game.send(RestoreConversation::new(entity, &path));
    game.send(Prompt::user(entity, "Three"));
    game.wait::<ConversationRestored>(1).result.unwrap();
    game.ganglion().set_speed_limit(None).unwrap();
    // The first is the reply that the restore stopped.
    game.wait::<ReplyFinished>(4);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["One", "Two", "Three"]));
}
