//! A conversation in the game's own save file.

use bevy_ganglion::RestoredCache;
use serde_json::json;

use super::*;

fn serialize(game: &Game, entity: Entity) -> String {
    serde_json::to_string(game.0.world().get::<Conversation>(entity).unwrap()).unwrap()
}

/// A character in mid-reply, with another prompt waiting.
fn busy(cache: &Cache) -> (Game, Entity) {
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.interrupt(1, "Hello");
    game.send(Prompt::user(entity, "Goodbye"));
    (game, entity)
}

#[test]
fn a_reply_that_is_under_way_starts_again_after_a_load() {
    let cache = Cache::new();
    let (mut game, entity) = busy(&cache);
    let saved = serialize(&game, entity);
    // Over the old one, whose own reply is dropped.
    *game.0.world_mut().get_mut::<Conversation>(entity).unwrap() =
        serde_json::from_str(&saved).unwrap();
    game.run(1);
    game.ganglion().set_speed_limit(None).unwrap();
    game.wait::<ReplyFinished>(2);
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello", "Goodbye"]));
}

#[test]
fn a_call_without_a_result_is_announced_again_after_a_load() {
    let mut game = Game::scripted(Script::new().call("door", json!({}))).watch::<ToolCalled>();
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "Go"));
    let call = game.wait::<ToolCalled>(1).call;
    let loaded = game.spawn(serde_json::from_str(&serialize(&game, entity)).unwrap());
    game.run(5);
    assert!(
        game.seen::<ToolCalled>()[1..].iter().map(|it| (it.entity, &it.call)).eq([(loaded, &call)])
    );
}

#[test]
fn the_kv_cache_is_an_optional_extra() {
    let cache = Cache::new();
    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.spawn(character(1));
    game.send(Prompt::user(entity, "Hello"));
    let cached = game.wait::<ReplyFinished>(1).completion.prompt_tokens.len();
    game.send(SaveConversation::new(entity, cache.path("full")));
    game.send(SaveConversation::new(entity, cache.path("bare")).without_cache());
    game.wait::<ConversationSaved>(2);
    let (saved, bare) = (serialize(&game, entity), cache.path("bare").metadata().unwrap().len());
    assert!(bare as usize <= saved.len());

    let mut game = Game::new(cache.builder(MODEL));
    let entity = game.spawn(serde_json::from_str(&saved).unwrap());
    game.send(RestoreConversation::new(entity, cache.path("full")).cache_only());
    game.send(Prompt::user(entity, "Goodbye"));
    assert!(game.wait::<ReplyFinished>(1).completion.usage.reused_tokens() >= cached);
    assert!(matches!(
        game.wait::<ConversationRestored>(1).result,
        Ok(RestoredCache::Loaded { .. })
    ));
    assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello", "Goodbye"]));
}

/// These are the steps of Bevy's world serialization.
#[test]
#[cfg(feature = "reflect")]
fn reflection_carries_a_busy_conversation_into_another_world() {
    use bevy_reflect::serde::{ReflectDeserializer, ReflectSerializer};
    use serde::de::DeserializeSeed;

    let cache = Cache::new();
    let (game, entity) = busy(&cache);
    let registry = game.0.world().resource::<AppTypeRegistry>().read();
    let component: &ReflectComponent =
        registry.get_type_data(std::any::TypeId::of::<Conversation>()).unwrap();
    let copy = component.reflect(game.0.world().entity(entity)).unwrap().reflect_clone().unwrap();
    let text =
        ron::to_string(&ReflectSerializer::new(copy.as_partial_reflect(), &registry)).unwrap();
    let mut reader = ron::Deserializer::from_str(&text).unwrap();
    let loaded = ReflectDeserializer::new(&registry).deserialize(&mut reader).unwrap();

    let mut next = Game::new(cache.builder(MODEL));
    let mut spawned = next.0.world_mut().spawn_empty();
    component.insert(&mut spawned, &*loaded, &registry);
    let entity = spawned.id();
    next.wait::<ReplyFinished>(2);
    assert_eq!(next.history(entity), history_alone(&cache, 1, &["Hello", "Goodbye"]));
}

#[test]
fn a_reply_that_has_just_been_stopped_is_saved_as_far_as_it_went() {
    let mut game = Game::scripted(Script::new().say("One two three"));
    let entity = game.spawn(Conversation::default());
    game.send(Prompt::user(entity, "Count"));
    game.run(2);
    game.send(StopReply { entity });
    let saved: Conversation = serde_json::from_str(&serialize(&game, entity)).unwrap();
    assert_eq!(saved.messages(), [Turn::user("Count"), Turn::assistant("One ")]);
}
