use super::*;
use crate::calling::{CALLER, THINKER, door};

#[test]
fn thinking_reaches_the_app_apart_from_the_text() {
    let cache = Cache::new();
    let mut game = Game::new(cache.with_template(Some(THINKER))).watch::<ReplyThinking>();
    let entity = game.spawn(character(1));
    game.send(Prompt::user(entity, "Hello"));
    let completion = game.wait::<ReplyFinished>(1).completion;
    let thoughts: String = game.seen::<ReplyThinking>().iter().map(|it| &*it.text).collect();
    assert!(!thoughts.is_empty() && game.seen::<ReplyText>().is_empty());
    assert_eq!(game.history(entity).last(), Some(&Turn::assistant("").with_thinking(&thoughts)));
    assert_eq!(completion.thinking, thoughts);
}

#[test]
#[cfg_attr(not(feature = "grammar"), ignore = "needs the feature `grammar`")]
fn an_observer_can_answer_a_call_at_once() {
    let cache = Cache::new();
    let mut game = Game::new(cache.with_template(Some(CALLER)));
    game.0.add_observer(|called: On<ToolCalled>, mut commands: Commands| {
        commands.trigger(StopReply { entity: called.entity });
        commands.trigger(Prompt::tool(called.entity, &called.call, "Open."));
    });
    // This leaves the model a choice between calling and answering with a call.
    let call = Grammar::regex(r#"<tool_call>\{"name": "door"\}"#).unwrap();
    let entity = game.spawn(Conversation::default().with_tool(door()).with_grammar(call));
    game.send(Prompt::user(entity, "Go"));
    let completion = game.wait::<ReplyFinished>(1).completion;
    game.run_until(|game| game.history(entity).len() > 2);
    let result = Turn::tool(&completion.tool_calls[0].id, "Open.");
    assert_eq!(game.history(entity)[1..3], [completion.turn(), result]);
}

#[test]
fn the_results_of_a_turn_s_calls_get_one_reply() {
    let cache = Cache::new();
    let mut game = Game::new(cache.with_template(Some(CALLER)));
    let calls = ["a", "b"].map(|id| ToolCall::new(id, "door", serde_json::json!({})));
    let turns = [Turn::user("Go"), Turn::assistant("").with_tool_calls(&calls)];
    let entity = game.spawn(Conversation::new(turns).with_tool(door()).with_max_tokens(2));
    calls.iter().for_each(|call| game.send(Prompt::tool(entity, call, "Open.")));
    game.wait::<ReplyFinished>(1);
    let roles: Vec<_> = game.history(entity).iter().map(|turn| &*turn.role).collect();
    assert_eq!(roles, ["user", "assistant", "tool", "tool", "assistant"]);
}
