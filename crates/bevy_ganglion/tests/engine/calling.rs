//! Thinking and tool calls. The tiny models write noise, so a template opens their thought, and a
//! grammar makes them call.

use bevy_ganglion::{ErrorKind, prelude::*};
use serde_json::json;

use crate::support::{Cache, character};

/// Ends inside a thought, unless that is switched off.
pub const THINKER: &str = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}<think>\
                           {% if enable_thinking is false %}</think>{% endif %}";
/// Has a short way to name tools, since the tiny models have a token for each letter.
pub const CALLER: &str = "{% for t in tools or [] %}{{ (t.function or t).name }} {% endfor %}\
                          {% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}";

pub fn door() -> serde_json::Value {
    let properties = json!({"side": {"enum": ["left", "right"]}});
    json!({"name": "door", "parameters": {"properties": properties, "required": ["side"]}})
}

fn greeting() -> Conversation {
    let mut conversation = character(1);
    conversation.push(Turn::user("Hello"));
    conversation
}

#[test]
fn thinking_is_not_the_answer_and_has_no_stop_strings() {
    let cache = Cache::new();
    let engine = cache.with_template(Some(THINKER)).build().unwrap();
    let run = |request| engine.generate(request).unwrap().finish().unwrap();
    let request = Request::conversation(&greeting());
    let thought = run(request.clone());
    assert_eq!((&*thought.text, thought.thinking_tokens), ("", 12));

    let unparsed = Request::tokens(&*thought.prompt_tokens).sampling(greeting().sampling);
    assert_eq!(thought.thinking, run(unparsed.max_tokens(12).ignore_end(true)).text.trim());
    let stop = thought.thinking.chars().next().unwrap();
    let pieces = engine.generate(request.clone().stop(stop)).unwrap().map(Result::unwrap);
    assert_eq!(pieces.map(|it| it.thinking().to_owned()).collect::<String>(), thought.thinking);

    let best = run(request.clone().best_of(2));
    assert_eq!(best.candidates[0].thinking, thought.thinking);
    assert_eq!(best.thinking, best.candidates[best.winner.unwrap()].thinking);
    assert_eq!(thought.turn().fields["reasoning_content"], thought.thinking);

    let direct = run(request.reasoning_effort("none"));
    assert!(direct.thinking.is_empty() && !direct.text.is_empty());
}

#[test]
fn the_switch_and_a_round_of_calls_survive_saving() {
    let (cache, mut conversation) =
        (Cache::new(), greeting().with_thinking(false).with_tool(door()));
    let call = ToolCall::new("a", "door", json!({"side": "left"}));
    conversation.push(Turn::assistant("").with_thinking("Hm.").with_tool_calls(&[call]));
    conversation.push(Turn::tool("a", "Locked."));
    conversation.write(cache.path("saved")).unwrap();
    let read = Conversation::read(cache.path("saved")).unwrap();
    assert_eq!((read.messages(), read.thinking), (conversation.messages(), Some(false)));
    assert_eq!(std::fs::read(cache.path("saved")).unwrap()[8], 3, "older builds must refuse it");
}

#[test]
fn a_forced_call_comes_back_parsed_if_the_build_has_grammars() {
    let cache = Cache::new();
    let engine = cache.with_template(Some(CALLER)).build().unwrap();
    let mut chat = Chat::new([Turn::user("Go")]);
    chat.tools = Some(vec![door()]);
    let request = Request::chat(chat).tool_choice(ToolChoice::Required).parallel_tool_calls(false);
    let reply = engine.generate(request);
    if cfg!(not(feature = "grammar")) {
        return assert_eq!(reply.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    let mut reply = reply.unwrap();
    let streamed: Vec<_> =
        reply.by_ref().flat_map(|it| it.unwrap().tool_calls().to_vec()).collect();
    let completion = reply.finish().unwrap();
    assert_eq!((&*completion.text, completion.finish_reason), ("", FinishReason::ToolCalls));
    assert_eq!(streamed, completion.tool_calls);
    let [call] = &streamed[..] else { panic!("{streamed:?}") };
    assert_eq!(call.name, "door");
    assert!([json!({"side": "left"}), json!({"side": "right"})].contains(&call.arguments));

    let raw = engine.generate(Request::raw("Go").tool_choice(ToolChoice::Required));
    assert_eq!(raw.unwrap_err().kind(), ErrorKind::InvalidInput);
}
