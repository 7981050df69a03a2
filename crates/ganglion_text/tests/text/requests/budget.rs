//! A prompt is made or refused in the memory that a budget sets aside for it, as the allocator sees it.

use ganglion_text::{Chat, EncodedChat, Message, TextError, TextModel};
use serde_json::json;

use crate::families::*;
use crate::fixtures::*;
use crate::memory::with_peak;

#[track_caller]
fn encode(template: &str, chat: &Chat, context: usize) -> Result<EncodedChat, TextError> {
    let (model, steering) =
        (chat_model("llama2", template), steering(|it| it.context = Some(context)));
    let (encoded, peak) = with_peak(|| model.encode_request(chat, &steering));
    assert!(peak <= TextModel::prompt_memory(context), "{template:.200} took {peak}");
    encoded
}

#[test]
fn a_prompt_far_past_the_context_is_refused_with_both_counts() {
    let texts = ["word ".repeat(180_000), "word ".repeat(30_000), "<s>".repeat(150_000)];
    let call =
        json!({"name": "now", "arguments": format!("{{\"a\": [{}]}}", "0,".repeat(200_000))});
    let caller = typed(&json!({"role": "assistant", "tool_calls": [call]}));
    let chats = texts.map(|text| vec![Message::user(text)]).into_iter();
    for messages in chats.chain([vec![caller], vec![Message::user(""); 10_000]]) {
        let error = encode(PLAIN, &Chat::new(messages), 512).unwrap_err();
        assert!(matches!(error, TextError::TooLong { tokens: 10_000.., context: 512 }), "{error}");
    }
}

#[test]
fn a_template_cannot_spend_a_long_prompt_s_fuel_on_memory() {
    let expressions = [
        "'x' * 9000000",
        "3000 // 1 * 'x' * 3000",
        "'x' * 2 ** 23",
        "[0] * 900000",
        "text * 90",
        &["text"; 90].join(" + "),
        &["[text]"; 60].join(" ~ "),
        "([text] * 90) | join",
        "range(90) | join(text)",
        "text.join([''] * 90)",
        "text | replace(' ', 'x' * 999)",
        "text.replace(' ', 'x' * 999)",
        "(text * 3) | list",
        "(text * 3).split('')",
        "range(90) | map('center', 99999) | list",
        "range(999) | tojson(indent='x' * 9999)",
        "('\\n' * 999) | indent('x' * 9999, blank=true)",
        "[1] | batch(900000, 0)",
        "'%9000000s' | format(1)",
        "'{:9000000}'.format(1)",
    ];
    let turns = |body: &str| format!("{{% for _ in range(200) %}}{body}{{% endfor %}}");
    let statements = [
        turns("{{ text }}"),
        turns("{% set ns.x = ns.x + ns.x + ['x'] %}"),
        turns("{% set ns.x = ns.x + [text ~ loop.index] %}"),
        format!("{{% set x %}}{}{{% endset %}}", turns("{{ text }}")),
        format!(
            "{{% macro f() %}}{}{{% endmacro %}}{{{{ f() }}}}",
            turns(&turns(&"x".repeat(300)))
        ),
        (0..90).map(|number| format!("{{% set copy{number} = text ~ {number} %}}")).collect(),
        "{% macro f(a) %}{{ f(a ~ 'x') }}{% endmacro %}{{ f(text) }}".into(),
    ];
    let chat = Chat::new([Message::user("the ".repeat(25_000))]);
    let start = "{% set text, ns = messages[0].content, namespace(x=[]) %}";
    for template in expressions.map(|it| format!("{{{{ {it} }}}}")).into_iter().chain(statements) {
        let error = encode(&format!("{start}{template}"), &chat, 4096).unwrap_err();
        let is_size = matches!(error, TextError::OutOfMemory { .. } | TextError::TooLong { .. });
        assert!(is_size || error.to_string().contains("fuel"), "{template:.200}: {error}");
    }
    let error = encode("{{ 'x' * 3000000 }}", &question(), 4096).unwrap_err().to_string();
    assert!(error.contains("3072 KiB of memory"), "{error}");
}

#[test]
fn what_a_template_is_done_with_is_not_held_against_it() {
    let template = "{% macro f(m) %}{{ m.content | trim }}{% endmacro %}{% set ns = namespace(all='') %}\
        {% for m in messages %}{% set ns.all = ns.all + f(m) %}{% endfor %}{{ ns.all }}";
    let chat = Chat::new(vec![Message::user("word".repeat(50)); 300]);
    assert_eq!(encode(template, &chat, 4096).unwrap().text, "word".repeat(15_000));
}
