//! Seeded histories of every shape that OpenAI's format allows, given to templates that are as strict
//! as each family's.

use ganglion_text::{Chat, Steering, TextModel};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::families::*;
use crate::fixtures::*;

/// Each of these in a history becomes a word of its own, which must reach the prompt.
const SAID: &str = "SAID";

fn content() -> impl Strategy<Value = Value> {
    let text = json!({"type": "text", "text": SAID});
    let odd = [json!(null), json!(""), json!([]), json!([text, text]), json!("SAID\n\"<|im_end|>")];
    prop_oneof![Just(json!(SAID)), select(odd.to_vec())]
}

fn id() -> impl Strategy<Value = Value> {
    select(vec![json!("call_1"), json!("call_2"), json!("a1B2c3D4e"), json!(""), json!(null)])
}

fn call() -> impl Strategy<Value = Value> {
    let arguments = vec![
        r#"{"city": "SAID"}"#,
        r#"{"items": ["SAID", null, 1.5], "type": {"keys": "SAID"}}"#,
        r#"{"city": "SAID\ud83d"}"#,
        r#"{"city": "SAID"#,
        r#"{"a": "SAID"}{"b": "SAID"}"#,
        r#"["SAID"]"#,
        "SAID",
        "null",
        "",
    ];
    let function = select(arguments).prop_map(|it| json!({"name": "weather", "arguments": it}));
    let custom = json!({"id": "c", "type": "custom", "custom": {"name": "now", "input": SAID}});
    prop_oneof![
        9 => (id(), function).prop_map(|(id, it)| json!({"id": id, "type": "function", "function": it})),
        1 => Just(custom),
    ]
}

/// One message, or a turn of calls with their results.
fn step() -> impl Strategy<Value = Vec<Value>> {
    let text = json!({"type": "text", "text": SAID});
    let odd = vec![
        json!({"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, text]}),
        json!({"role": "assistant", "content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]}),
        json!({"role": "assistant", "content": [{"type": "reasoning", "text": "Hm."}, text]}),
        json!({"role": "assistant", "content": [{"type": "refusal", "refusal": SAID}]}),
        json!({"role": "assistant", "content": null, "refusal": SAID, "tool_calls": []}),
        json!({"role": "assistant", "content": "", "reasoning_content": "Stopped in mid"}),
        json!({"role": "assistant", "content": SAID, "reasoning": {"text": "Hm."}}),
        json!({"role": "assistant", "function_call": {"name": "now", "arguments": "{\"a\": \"SAID\"}"}}),
        json!({"role": "function", "name": "now", "content": SAID}),
        json!({"role": "user", "name": "ada", "content": "<tool_response>SAID</tool_response>"}),
    ];
    let role =
        select(vec!["system", "developer", "user", "user", "user", "assistant", "assistant"]);
    let result =
        |id: &Value, content| json!({"role": "tool", "tool_call_id": id, "content": content});
    let calls = prop::collection::vec((call(), prop::option::weighted(0.8, content())), 1..3);
    let round = (content(), calls).prop_map(move |(content, calls)| {
        let made: Vec<_> = calls.iter().map(|(call, _)| call).collect();
        let turn = json!({"role": "assistant", "content": content, "tool_calls": made});
        let results = calls.into_iter().filter_map(|(call, it)| Some(result(&call["id"], it?)));
        [turn].into_iter().chain(results).collect()
    });
    prop_oneof![
        6 => (role, content()).prop_map(|(role, it)| vec![json!({"role": role, "content": it})]),
        2 => round,
        2 => select(odd).prop_map(|message| vec![message]),
        1 => (id(), content()).prop_map(move |(id, content)| vec![result(&id, content)]),
    ]
}

fn some_tools() -> impl Strategy<Value = Option<Vec<Value>>> {
    let properties = json!({
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
        "unit": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": null},
        "items": {"type": ["array", "null"], "items": true},
        "any": true,
    });
    let function = json!({"name": "weather", "parameters": {"properties": properties}});
    prop::option::of(select(vec![tools(), vec![json!({"type": "function", "function": function})]]))
}

/// Asserts that each of `cases` histories gets a prompt from `model` that has all that was said.
#[track_caller]
pub fn assert_any_history_is_rendered(name: &str, model: &TextModel, cases: u32) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(17),
        failure_persistence: None,
        ..Config::default()
    };
    let histories = (prop::collection::vec(step(), 1..7), some_tools());
    let outcome = TestRunner::new(config).run(&histories, |(steps, tools)| {
        let json = json!({"messages": steps.concat(), "tools": tools}).to_string();
        let words: Vec<_> =
            (0..json.matches(SAID).count()).map(|it| format!("word{it}x")).collect();
        let chat: Chat =
            typed(&parse(&words.iter().fold(json, |json, it| json.replacen(SAID, it, 1))));
        let prompt = model.encode_request(&chat, &Steering::default())?.text;
        for word in words.iter().map(String::as_str).chain(tools.map(|_| "weather")) {
            prop_assert!(prompt.contains(word), "{word} is not in {prompt}");
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{name}: {failure}"));
}

/// For each rule that some family's template has, when the message `m` breaks it.
const ALTERNATES: &str =
    "m.role in ['user', 'assistant'] and not m.tool_calls and (m.role == 'user') == ns.asked";
const NOT_EMPTY: &str = "m.role == 'assistant' and not m.content and not m.tool_calls";
const NINE_LETTER_IDS: &str = "m.role == 'tool' and m.tool_call_id | length != 9";
const ONE_CALL: &str = "m.tool_calls | length > 1";
const SYSTEM_FIRST: &str = "m.role == 'system' and not loop.first";
const NO_SYSTEM: &str = "m.role == 'system'";
const NEEDS_USER: &str = "messages | selectattr('role', 'eq', 'user') | map(attribute='content') \
                          | reject('endingwith', '</tool_response>') | length == 0";
const STRAY_RESULT: &str = "m.role == 'tool' and not ns.called";
const CALL_TEXT: &str = "m.tool_calls";

/// A template that raises an error on the messages that break the `refused` rules, and leaves out the
/// text of those that break the `dropped` ones.
fn strict(refused: &[&str], dropped: &[&str]) -> String {
    let any =
        |rules: &[&str]| rules.iter().fold("false".into(), |all, it| format!("{all} or ({it})"));
    let (refused, dropped): (String, String) = (any(refused), any(dropped));
    format!(
        "{{{{ tools | tojson }}}}{{% set ns = namespace(asked=false, called=false) %}}\
         {{% for m in messages %}}\
         {{% if {refused} %}}{{{{ raise_exception('Not allowed') }}}}{{% endif %}}\
         {{{{ m.role }}}}:{{% if not ({dropped}) %}}{{{{ '' + m.content }}}}{{% endif %}}\
         {{% for call in m.tool_calls %}}{{{{ call.function.name }}}}\
         {{{{ call.function.arguments | items | list }}}}{{% endfor %}}<|im_end|>\
         {{% if m.role != 'tool' %}}{{% set ns.called = m.tool_calls is defined %}}{{% endif %}}\
         {{% if m.role in ['user', 'assistant'] and not m.tool_calls %}}\
         {{% set ns.asked = m.role == 'user' %}}{{% endif %}}{{% endfor %}}"
    )
}

#[test]
fn any_history_reaches_each_family_s_template_whole() {
    let early_system = "m.role == 'system' and messages[-1].role != 'user'";
    let families: [(_, &[_], &[_]); 13] = [
        ("glm", &[], &[]),
        ("deepseek", &[], &[]),
        ("kimi", &[], &[]),
        ("nemotron", &[], &[SYSTEM_FIRST]),
        ("qwen", &[], &[]),
        ("xml", &[SYSTEM_FIRST, NEEDS_USER], &[]),
        ("llama", &[ONE_CALL, NEEDS_USER], &[CALL_TEXT]),
        ("granite", &[], &[]),
        ("old mistral", &[ALTERNATES, SYSTEM_FIRST, NINE_LETTER_IDS], &[CALL_TEXT, early_system]),
        ("mistral", &[ALTERNATES, SYSTEM_FIRST, NOT_EMPTY], &[]),
        ("gemma", &[], &[STRAY_RESULT]),
        ("lfm2", &[], &[]),
        ("harmony", &[STRAY_RESULT, ONE_CALL], &[SYSTEM_FIRST]),
    ];
    for (name, refused, dropped) in families {
        let template = strict(refused, dropped).replace("<|im_end|>", "{{ m.thinking }}<|im_end|>");
        assert_any_history_is_rendered(name, &family(name, &template), 48);
    }
    let no_calls = family("qwen", &strict(&[ALTERNATES, NO_SYSTEM, CALL_TEXT, STRAY_RESULT], &[]));
    assert_any_history_is_rendered("refuses calls", &no_calls, 48);
    let two_roles = PLAIN.replace("in messages", "in messages if m.role in ['user', 'assistant']");
    assert_any_history_is_rendered("knows no tools", &with_controls(&[], &two_roles), 48);
}

/// A template with the rules of Ministral 3's.
pub fn alternating() -> TextModel {
    family("mistral", &strict(&[ALTERNATES, SYSTEM_FIRST, NOT_EMPTY], &[]))
}
