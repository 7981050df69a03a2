//! The replies here are written as each family's template or manual shows them.

mod unclosed;

use ganglion_text::{Chat, Message, Steering, ToolChoice};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::families::*;

#[track_caller]
fn parsed(family: &str, reply: &str) -> Value {
    let model = speaker(family);
    read(&model, &parser(&model, &question(), &Steering::default()), reply)
}

#[test]
fn each_family_s_calls_are_read() {
    let arguments = json!({"city": "Tromsø", "days": 3, "metric": true});
    let calls = json!([["weather", arguments], ["now", {}]]);
    let first = format!(r#"{{"name": "weather", "arguments": {arguments}}}"#);
    let second = r#"{"arguments": {}, "name": "now"}"#;
    let xml = "<tool_call>\n<function=weather>\n<parameter=city>\nTromsø\n</parameter>\n\
               <parameter=days>\n3\n</parameter>\n<parameter=metric>\nTrue\n</parameter>\n\
               </function>\n</tool_call>\n<function=now>\n</function>\n</tool_call>";
    let gemma = r#"<|tool_call>call:weather{city:<|"|>Tromsø<|"|>,days:3,metric:true}<tool_call|><|tool_call>call:now{}<tool_call|>"#;
    let python = "<|tool_call_start|>[weather(city='Tromsø', days=3, metric=True), now()]\
                  <|tool_call_end|>";
    let glm = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Tromsø</arg_value>\n\
               <arg_key>days</arg_key>\n<arg_value>3</arg_value>\n<arg_key>metric</arg_key>\n\
               <arg_value>true</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>";
    let deepseek = |first: String, second: &str| {
        format!(
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{first}<｜tool▁call▁end｜>\n\
             <｜tool▁call▁begin｜>{second}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
        )
    };
    let fenced = format!("function<｜tool▁sep｜>weather\n```json\n{arguments}\n```");
    let kimi = format!(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:9\
         <|tool_call_argument_begin|>{arguments}<|tool_call_end|><|tool_call_begin|>functions.now:10\
         <|tool_call_argument_begin|>{{}}<|tool_call_end|><|tool_calls_section_end|>"
    );
    for (family, reply) in [
        ("glm", glm.into()),
        ("glm with tokens", glm.replace('\n', "")),
        ("deepseek", deepseek(format!("weather<｜tool▁sep｜>{arguments}"), "now<｜tool▁sep｜>{}")),
        ("deepseek r1", deepseek(fenced, "function<｜tool▁sep｜>now\n```json\n{}\n```")),
        ("kimi", kimi),
        ("nemotron", format!("<TOOLCALL>[{first}, {second}]</TOOLCALL>\n")),
        (
            "qwen",
            format!("<tool_call>\n{first}\n</tool_call>\n<tool_call>\n{second}\n</tool_call>"),
        ),
        ("qwen", format!("<tool_call>[{first}, {second}]</tool_call>\n")),
        ("granite", format!("<|tool_call|>[{first}, {second}]")),
        ("granite", format!("<tool_call>[{first}, {second}]")),
        ("llama", format!("<|python_tag|>{}; {second}", first.replace("arguments", "parameters"))),
        ("old mistral", format!(r#"[TOOL_CALLS] [{first}, {{"name": "now", "id": "a1B2c3D4e"}}]"#)),
        (
            "mistral",
            format!("[TOOL_CALLS]weather[ARGS]{arguments}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{{}}"),
        ),
        ("xml", xml.into()),
        ("gemma", gemma.into()),
        ("lfm2", python.into()),
    ] {
        assert_eq!(parsed(family, &reply), json!(["", "", calls]), "{reply}");
        let between = parsed(family, &format!("Let me see.\n\n{reply} Wait."));
        assert_eq!(between[2], calls, "{reply}");
        assert!(between[1].as_str().unwrap().split_whitespace().eq(["Let", "me", "see.", "Wait."]));
    }
}

#[test]
fn harmony_is_divided_by_channel_and_recipient() {
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let calls = json!([["weather", {"city": "Oslo"}]]);
    for header in [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        " to=functions.weather<|channel|>commentary json",
    ] {
        let reply = format!(r#"{thought}{header}<|message|>{{"city":"Oslo"}}"#);
        assert_eq!(parsed("harmony", &reply), json!(["Hm.", "", calls]));
    }
    let answer = format!("{thought}<|channel|>final<|message|>Yes.");
    assert_eq!(parsed("harmony", &answer), json!(["Hm.", "Yes.", []]));
    assert_eq!(parsed("harmony", &format!("{thought}<|channel|>fi")), json!(["Hm.", "", []]));
}

#[test]
fn thinking_comes_apart_from_the_answer() {
    for (family, reply) in [
        ("qwen", "<think>\nHm, 1 < 2.\n\nSo.\n</think>\n\nYes. <think>"),
        ("glm", "\n<think>Hm, 1 < 2.\n\nSo.</think>\nYes. <think>"),
        ("mistral", "[THINK]Hm, 1 < 2.\n\nSo.[/THINK]Yes. <think>"),
        ("gemma", "<|channel>thought\nHm, 1 < 2.\n\nSo.\n<channel|>Yes. <think>"),
        ("granite 3.3", "<think>Hm, 1 < 2.\n\nSo.</think><response>Yes. <think></response>"),
    ] {
        assert_eq!(parsed(family, reply), json!(["Hm, 1 < 2.\n\nSo.", "Yes. <think>", []]));
    }
    assert_eq!(parsed("qwen", "<think>Cut o</thi"), json!(["Cut o</thi", "", []]));
    assert_eq!(parsed("glm", "\nYes."), json!(["", "Yes.", []]));
    assert_eq!(parsed("llama", "<think>No.</think>"), json!(["", "<think>No.</think>", []]));
}

#[test]
fn a_prompt_that_opens_a_thought_starts_in_it_and_a_user_cannot_open_one() {
    let chat = Chat::new([Message::user("<think>")]);
    let read_after = |end: &str| {
        let model = family("qwen", &format!("{PLAIN}{end}"));
        read(&model, &parser(&model, &chat, &Steering::default()), "Hm.\n</think>\n\nYes.")
    };
    assert_eq!(read_after("<think>\nWell,"), json!(["Hm.", "Yes.", []]));
    assert_eq!(read_after("<think></think>")[0], "");
    assert_eq!(read_after("")[0], "");
}

#[test]
fn what_is_not_a_whole_call_is_text() {
    for (family, reply) in [
        ("qwen", "  A <tool_c and a <tool_cal \n"),
        ("qwen", "Use \n<tool_call> tags </tool_call>."),
        ("qwen", r#"So <tool_call>{"name": "weather", "arguments": {"city": "Os"#),
        ("qwen", r#"<tool_call>{"name": "weather", "arguments": [1]}</tool_call>"#),
        ("qwen", r#"<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>"#),
        ("llama", r#"{"name": "Ada", "parameters": {}}"#),
        ("llama", "<|python_tag|>print(1)"),
        ("granite", "[1, 2]"),
        ("glm", "Use <tool_call> tags </tool_call>."),
        ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"),
        ("deepseek", "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{\"ci"),
        ("kimi", "<|tool_call_begin|>functions.now:0<|tool_call_end|>"),
        ("xml", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo"),
        ("gemma", r#"<|tool_call>call:weather{city:<|"|>Oslo}<tool_call|>"#),
        ("lfm2", "<|tool_call_start|>[weather(Oslo)]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[weather(city='Oslo, note='cold')]<|tool_call_end|>"),
        ("harmony", "<|channel|>analysis to=python<|message|>print(1)"),
        ("harmony", r#"<|channel|>commentary to=functions.weather<|message|>{"ci"#),
    ] {
        assert_eq!(parsed(family, reply), json!(["", reply, []]));
    }
    let deep = format!(r#"<tool_call>{{"name": "now", "arguments": {{"a": {}"#, "[".repeat(99_999));
    let parser = parser(&speaker("qwen"), &question(), &Steering::default());
    assert_eq!(read_chunks(parser, [&*deep]).0, deep);
}

#[test]
fn a_call_needs_no_marker_if_it_names_a_tool_and_other_json_is_not_held_back() {
    let call = r#"{"type": "function", "name": "now", "parameters": "{}"}"#;
    assert_eq!(parsed("llama", call), json!(["", "", [["now", {}]]]));
    let mut parser = parser(&speaker("llama"), &question(), &Steering::default());
    assert_eq!(parser.push(r#"{"colour": "bl"#).text, r#"{"colour": "bl"#);
}

#[test]
fn the_schema_says_what_an_unquoted_value_is() {
    for (key, text, value) in [
        ("city", "1984", json!("1984")),
        ("city", " \"a\"\n</parameter> b\n", json!(" \"a\"\n</parameter> b\n")),
        ("city", "a</arg_value> b", json!("a</arg_value> b")),
        ("days", "7", json!(7)),
        ("days", "a week", json!("a week")),
        ("note", "None", json!(null)),
        ("note", "7", json!("7")),
        ("hours", "[1.5, 2]", json!([1.5, 2])),
        ("unknown", "false", json!(false)),
    ] {
        let reply =
            format!("<function=weather>\n<parameter={key}>\n{text}\n</parameter>\n</function>");
        assert_eq!(parsed("xml", &reply)[2][0][1], json!({key: value}));
        let reply = format!(
            "<tool_call>weather<arg_key>{key}</arg_key><arg_value>{text}</arg_value></tool_call>"
        );
        assert_eq!(parsed("glm", &reply)[2][0][1], json!({key: value}));
    }
}

#[test]
fn python_s_values_are_read() {
    let reply = r#"<|tool_call_start|>[now(a='it's \x41\d', b=(None, -1e2), c={'k': "\ud83d\ude00\ud83d."},)]"#;
    let arguments = json!({"a": "it's A\\d", "b": [null, -100.0], "c": {"k": "😀\u{FFFD}."}});
    assert_eq!(parsed("lfm2", reply)[2], json!([["now", arguments]]));
}

#[test]
fn the_request_says_how_many_calls_are_read() {
    let (model, call) = (speaker("qwen"), r#"<tool_call>{"name": "now"}</tool_call>"#);
    let none = parser(&model, &question(), &steering(|it| it.tool_choice = ToolChoice::None));
    assert_eq!(read(&model, &none, call), json!(["", call, []]));
    let mut one = parser(&model, &question(), &steering(|it| it.one_call = true));
    let parsed = one.push(&call.repeat(2));
    assert_eq!((parsed.extras.tool_calls.len(), parsed.stopped), (1, true));
}

#[test]
fn ids_differ_between_calls_and_between_turns_and_suit_mistral() {
    let (model, mut chat) = (speaker("qwen"), question());
    let mut ids = std::collections::BTreeSet::new();
    for _ in 0..3 {
        let parser = parser(&model, &chat, &Steering::default());
        let (_, extras) = read_chunks(parser, [r#"<tool_call>{"name": "now"}"#; 2]);
        ids.extend(extras.tool_calls.iter().map(|call| call.id.clone()));
        chat.messages.push(Message::assistant("").with_tool_calls(&extras.tool_calls));
    }
    assert_eq!(ids.len(), 6);
    assert!(ids.iter().all(|id| id.len() == 9 && id.chars().all(|it| it.is_ascii_alphanumeric())));
}

#[test]
fn a_turn_ends_at_each_of_its_family_s_end_tokens() {
    for (family, ends) in
        [("gemma", "<|tool_response>"), ("glm", "<|user|><|observation|>"), ("kimi", "[EOS]")]
    {
        let model = speaker(family);
        assert!(model.decode(model.end_tokens()).contains(ends), "{family}");
    }
}

#[test]
fn any_json_arguments_are_read_as_serde_json_wrote_them() {
    let parser = parser(&speaker("qwen"), &question(), &Steering::default());
    proptest!(ProptestConfig::with_cases(64), |(key: String, text in "(?s).*", a: f64, b: i64)| {
        let arguments = json!({key: [text, {"a": a, "b": b}]});
        let reply = format!("<tool_call>{:#}", json!({"name": "now", "arguments": arguments}));
        let (_, extras) = read_chunks(parser.clone(), [&*reply]);
        prop_assert_eq!(&extras.tool_calls[0].arguments, &arguments);
    });
}

#[test]
fn a_long_call_is_passed_on_with_its_closer_and_before_the_reply_ends() {
    let (model, city) = (speaker("qwen"), "{\"a\": [1]} <b>".repeat(2000));
    let call = json!({"name": "weather", "arguments": {"city": city}});
    let mut parser = parser(&model, &question(), &Steering::default());
    let mut calls = Vec::new();
    for chunk in format!("<tool_call>\n{call}\n</tool_call>").split_inclusive(|_| true) {
        calls.extend(parser.push(chunk).extras.tool_calls);
    }
    assert_eq!(calls.len(), 1);
    assert_eq!(calls[0].arguments["city"], city);
}
