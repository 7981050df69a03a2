use bevy_ganglion::RestoredCache;

use super::*;
use crate::calling::CALLER;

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

#[test]
fn a_prompt_that_waits_keeps_the_settings_of_its_trigger_through_a_save() {
    let cache = Cache::new();
    let (mut game, path) = (Game::new(cache.builder(MODEL)), cache.path("new/folder/inn.chat"));
    let entity = game.interrupt(1, "One");
    for (max_tokens, text) in [(5, Some("Two")), (2, None)] {
        let mut conversation = game.0.world_mut().get_mut::<Conversation>(entity).unwrap();
        conversation.max_tokens = Some(max_tokens);
        text.into_iter().for_each(|text| game.send(Prompt::user(entity, text)));
    }
    game.send(SaveConversation::new(entity, &path));
    game.ganglion().set_speed_limit(None).unwrap();
    game.wait::<ReplyFinished>(2);
    game.send(RestoreConversation::new(entity, &path));
    game.send(Prompt::user(entity, "Three"));
    game.wait::<ReplyFinished>(5);
    let lengths = game.seen::<ReplyFinished>().iter().map(|it| it.completion.tokens.len());
    assert_eq!(lengths.collect::<Vec<_>>(), [12, 5, 12, 5, 2]);
}

#[test]
fn a_restore_announces_a_call_until_its_result_has_been_sent() {
    let cache = Cache::new();
    // No model loads, so the result's reply fails, which takes the result out of the history.
    let mut game = Game::new(cache.builder(MODEL).memory(Bytes::mib(1))).watch::<ToolCalled>();
    let call = ToolCall::new("a", "door", serde_json::json!({"side": "left"}));
    let turns =
        [Turn::user("Go"), Turn::assistant("").with_tool_calls(std::slice::from_ref(&call))];
    let path = cache.path("inn.chat");
    Conversation::new(turns.clone()).write(&path).unwrap();
    let entity = game.spawn(Conversation::default());
    game.send(RestoreConversation::new(entity, &path));
    assert_eq!(game.wait::<ToolCalled>(1).call, call);

    game.send(Prompt::tool(entity, &call, "Open."));
    game.wait::<ReplyFailed>(1);
    game.send(SaveConversation::new(entity, &path));
    game.send(RestoreConversation::new(entity, &path));
    game.wait::<ConversationRestored>(2).result.unwrap();
    assert_eq!((game.history(entity), game.seen::<ToolCalled>().len()), (&turns[..], 1));
}

#[test]
fn a_prompt_that_waits_keeps_a_sampling_setting_that_was_chosen_at_its_default() {
    let cache = Cache::new();
    let (mut game, path) = (Game::new(cache.builder(MODEL)), cache.path("inn.chat"));
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "One"));
    // The chosen 40 overrides a model's own setting, and the default 40 does not.
    game.0.world_mut().get_mut::<Conversation>(entity).unwrap().sampling =
        Sampling::default().with_top_k(40);
    game.send(Prompt::user(entity, "Two"));
    game.0.world_mut().get_mut::<Conversation>(entity).unwrap().sampling = Sampling::default();
    game.send(SaveConversation::new(entity, &path));
    game.wait::<ConversationSaved>(1).result.unwrap();

    let bytes = std::fs::read(&path).unwrap();
    let saved: serde_json::Value =
        serde_json::from_slice(&bytes[24..cache_offset(&bytes)]).unwrap();
    assert!(saved["sampling"]["top_k"].is_null());
    assert_eq!(saved["waiting_settings"]["1"]["sampling"]["top_k"], 40);
}

#[test]
fn a_call_that_was_written_by_hand_stays_open_through_a_reply() {
    let cache = Cache::new();
    let mut game = Game::new(cache.with_template(Some(CALLER))).watch::<ToolCalled>();
    let calls = [ToolCall::new("a", "door", serde_json::json!({}))];
    let turns = [Turn::user("Go"), Turn::assistant("").with_tool_calls(&calls)];
    let entity = game.spawn(Conversation::new(turns).with_max_tokens(2));
    game.send(Prompt::user(entity, "Hurry"));
    game.wait::<ReplyFinished>(1);
    game.send(SaveConversation::new(entity, cache.path("inn.chat")));
    game.send(RestoreConversation::new(entity, cache.path("inn.chat")));
    game.wait::<ConversationRestored>(1).result.unwrap();
    let announced: Vec<_> = game.seen::<ToolCalled>().iter().map(|it| it.call.clone()).collect();
    assert_eq!(announced, calls);
}
