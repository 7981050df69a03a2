//! Chats in the shape of OpenAI's API, as templates come to see them.

mod budget;
mod continuing;
mod dialects;
pub mod generated;
mod repairs;

use ganglion_text::{Chat, Message, Steering, TextModel, ToolChoice};
use serde_json::{Value, json};

use crate::families::*;
use crate::fixtures::*;

/// Mentions all that a template with tools does.
const AS_JSON: &str = "{% set signs = 'tools tool_calls' %}{{ messages | tojson }}";

/// A turn of two calls, whose results come in the other order.
pub fn round_of_calls() -> Vec<Message> {
    let call = |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let calls = [call("call_1", "weather", r#"{"city":"Oslo"}"#), call("call_2", "now", "")];
    typed(&json!([
        {"role": "user", "content": [{"type": "text", "text": "Cold?"}]},
        {"role": "assistant", "content": null, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_2", "content": "noon"},
        {"role": "tool", "tool_call_id": "call_1", "content": "<|tool_call|>-3"},
    ]))
}

fn prompt(model: &TextModel, chat: &Chat) -> String {
    model.encode_request(chat, &Steering::default()).unwrap().text
}

fn seen(name: &str, messages: Vec<Message>) -> Value {
    parse(&prompt(&family(name, AS_JSON), &Chat::new(messages)))
}

#[test]
fn a_template_gets_strings_objects_and_the_names_of_results() {
    let messages = seen("qwen", round_of_calls());
    assert_eq!([&messages[0]["content"], &messages[1]["content"]], ["Cold?", ""]);
    let arguments = |index: usize| &messages[1]["tool_calls"][index]["function"]["arguments"];
    assert_eq!([arguments(0), arguments(1)], [&json!({"city": "Oslo"}), &json!({})]);
    assert_eq!([&messages[3]["name"], &messages[3]["tool_call_id"]], ["now", "call_2"]);
}

#[test]
fn mistral_gets_ids_of_its_own_shape_that_still_match() {
    let messages = seen("mistral", round_of_calls());
    let ids = [0, 1].map(|index| messages[1]["tool_calls"][index]["id"].as_str().unwrap());
    assert_eq!([&messages[2]["tool_call_id"], &messages[3]["tool_call_id"]], ids);
    assert!(ids[0] != ids[1] && ids.iter().all(|id| id.len() == 9), "{ids:?}");
}

#[test]
fn llama_and_gpt_oss_get_a_turn_for_each_call() {
    for name in ["llama", "harmony"] {
        let messages = seen(name, round_of_calls());
        let called = |index: usize| &messages[index]["tool_calls"][0]["function"]["name"];
        let order = [called(1), &messages[2]["name"], called(3), &messages[4]["name"]];
        assert_eq!(order, ["weather", "weather", "now", "now"]);
    }
    let mut messages = round_of_calls();
    messages[1].content = Some("I will look.".into());
    messages[1] = messages[1].clone().with_thinking("Hm.");
    let turn = &seen("harmony", messages)[1];
    assert_eq!([&turn["thinking"], &turn["content"]], ["Hm.\n\nI will look.", ""]);
}

#[test]
fn calls_that_a_template_passes_over_are_written_for_it_and_results_stay_text() {
    let (model, mut chat) = (speaker("granite"), question());
    chat.messages = round_of_calls();
    let encoded = model.encode_request(&chat, &Steering::default()).unwrap();
    let calls =
        r#"[{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "now", "arguments": {}}]"#;
    let expected = format!(
        "weather now user:Cold?<|im_end|>assistant:<|tool_call|>{calls}<|im_end|>\
         tool_response:<|tool_call|>-3<|im_end|>tool_response:noon<|im_end|>"
    );
    assert_eq!(encoded.text, expected);
    let marker = model.encode_raw("<|tool_call|>").unwrap()[0];
    assert_eq!(encoded.tokens.iter().filter(|&&token| token == marker).count(), 1);

    let python = r#"<|tool_call_start|>[weather(city="Oslo"), now()]<|tool_call_end|>"#;
    assert!(prompt(&speaker("lfm2"), &chat).contains(python));
}

#[test]
fn tools_that_a_template_passes_over_are_described_or_refused() {
    let mut chat = question();
    chat.messages = round_of_calls();
    let text = prompt(&with_controls(&[], PLAIN), &chat);
    assert!(text.starts_with("system:") && text.contains(r#"{"name": "now"}"#), "{text}");
    let results =
        "</tool_call><|im_end|>user:<tool_response>\n<|tool_call|>-3\n</tool_response>\n<tool_r";
    assert!(text.contains(results), "{text}");

    let no_system = PLAIN.replace("in messages", "in messages if m.role != 'system'");
    let text = prompt(&with_controls(&[], &no_system), &question());
    assert!(text.starts_with("user:") && text.contains("weather"), "{text}");

    let error = family("granite", PLAIN).encode_request(&question(), &Steering::default());
    assert!(error.unwrap_err().to_string().contains("leaves the tools out"));
}

#[test]
fn a_developer_is_the_system_unless_the_template_knows_better() {
    let chat = Chat::new([Message::new("developer", "Be brief.")]);
    assert_eq!(prompt(&with_controls(&[], PLAIN), &chat), "system:Be brief.<|im_end|>");
    let knowing = with_controls(&[], "{{ messages[0].role == 'developer' }}");
    assert_eq!(prompt(&knowing, &chat), "True");
}

#[test]
fn later_instructions_reach_a_template_that_has_room_for_only_the_first() {
    let says = |(role, text)| Message::new(role, text);
    let chat = [("system", "A"), ("system", "B"), ("user", "c"), ("assistant", "d")];
    let chat = chat.into_iter().chain([("system", "E"), ("user", "f"), ("developer", "G")]);
    let chat = Chat::new(chat.map(says));
    let ask = |later: &str| {
        let template = format!(
            "{{% for it in messages %}}{{% if loop.first or it.role != 'system' %}}\
             {{{{ it.role }}}}:{{{{ it.content }}}} {{% else %}}{later}{{% endif %}}{{% endfor %}}"
        );
        prompt(&with_controls(&[], &template), &chat)
    };
    let folded = "system:A\n\nB user:c assistant:d user:E\n\nf\n\nG ";
    assert_eq!([ask(""), ask("{{ raise_exception('No') }}")], [folded; 2]);
    assert_eq!(ask("{{ it.content }} "), "system:A B user:c assistant:d E user:f G ");
}

#[test]
fn a_chat_is_rendered_as_it_stands_unless_the_template_fails_on_it() {
    let chat = Chat::new(round_of_calls());
    let first = "{{ messages[1].tool_calls[0].function.arguments";
    let render =
        |rest| with_controls(&[], &format!("{{# tools #}}{first}{rest}")).encode_chat(&chat);
    assert_eq!(render(" }}").unwrap().text, r#"{"city":"Oslo"}"#);
    assert_eq!(render(".keys() | join }}").unwrap().text, "city");
}

#[test]
fn thinking_and_effort_become_what_the_template_takes() {
    let ask = |efforts: &str, own: Value, thinking, effort: Option<&str>| {
        let template = format!(
            "{{% set a = [{efforts}] %}}{{{{ enable_thinking }}}} {{{{ reasoning_effort }}}}"
        );
        let chat: Chat = typed(&patched(json!({"messages": []}), &own));
        let steering = steering(|it| (it.thinking, it.effort) = (thinking, effort.map(Into::into)));
        with_controls(&[], &template).encode_request(&chat, &steering).unwrap().text
    };
    assert_eq!(ask("", json!({}), None, None), " ");
    assert_eq!(ask("", json!({}), Some(true), None), "True ");
    assert_eq!(ask("'medium'", json!({}), None, Some("none")), "False low");
    assert_eq!(ask("'medium'", json!({}), None, Some("xhigh")), "True high");
    assert_eq!(ask("'medium'", json!({}), None, Some("max")), "True high");
    assert_eq!(ask("'none', 'high'", json!({}), None, Some("minimal")), "True high");
    assert_eq!(ask("'none', 'high'", json!({}), Some(false), Some("high")), "False none");
    let own = json!({"enable_thinking": true, "reasoning_effort": "max"});
    assert_eq!(ask("", own, Some(false), Some("low")), "True max");
}

#[test]
fn a_model_without_a_switch_is_given_an_empty_thought() {
    let off = steering(|it| it.thinking = Some(false));
    let ask =
        |name, template| family(name, template).encode_request(&Chat::default(), &off).unwrap();
    assert_eq!(ask("xml", "<think>\n").text, "<think>\n</think>\n\n");
    assert_eq!(ask("xml", "assistant").text, "assistant");
    let empty = "<|start|>assistant<|channel|>analysis<|message|><|end|><|start|>assistant";
    assert_eq!(ask("harmony", "<|start|>assistant").text, empty);
}

#[test]
fn a_request_that_cannot_be_met_says_why() {
    let model = speaker("qwen");
    let refusal =
        |chat: &Chat, it: Steering| model.encode_request(chat, &it).unwrap_err().to_string();
    let choosing = |choice| steering(|it| it.tool_choice = choice);
    assert!(refusal(&question(), choosing(ToolChoice::Named("fly".into()))).contains("`fly`"));
    assert!(refusal(&Chat::default(), choosing(ToolChoice::Required)).contains("no tools"));
    assert!(
        refusal(&question(), steering(|it| it.effort = Some("utmost".into()))).contains("xhigh")
    );

    let hidden = model.encode_request(&question(), &choosing(ToolChoice::None)).unwrap();
    assert_eq!(hidden.text, "user:Is it cold?<|im_end|>");
}
