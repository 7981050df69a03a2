//! Replies that leave out a closing tag.

use ganglion_text::Steering;
use serde_json::json;

use super::parsed;
use crate::families::*;

#[test]
fn a_parameter_without_its_closing_tag_ends_where_the_next_part_of_the_call_begins() {
    let calls = json!([["weather", {"city": "Oslo", "days": 3}]]);
    for body in [
        "<parameter=city>\nOslo\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        "<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</function>\n</tool_call>",
        "<parameter=city>Oslo<parameter=days>3</function></tool_call>",
        "<parameter=city>\nOslo\n<parameter=days>\n3\n</function>\n",
        "<parameter=city>\nOslo\n<parameter=days>\n3\n</parameter>\n</tool_call>",
        "<parameter=city>\nOslo\n<parameter=days>\n3\n</tool_call>",
    ] {
        let call = format!("<tool_call>\n<function=weather>\n{body}");
        assert_eq!(parsed("xml", &call), json!(["", "", calls]), "{body}");
        let twice = parsed("xml", &format!("{call}\n{call}"));
        assert_eq!(twice, json!(["", "", [calls[0], calls[0]]]), "{body}");
    }
}

#[test]
fn a_tag_that_a_value_only_mentions_stays_in_it() {
    for city in ["a </function> b", "a <parameter=other> b", "a\n<parameter=city>\n</tool_call> b"]
    {
        let reply =
            format!("<function=weather>\n<parameter=city>\n{city}\n</parameter></function>");
        assert_eq!(parsed("xml", &reply), json!(["", "", [["weather", {"city": city}]]]));
    }
}

/// A family, its brackets of a thought, and a call of `now`.
const THINKERS: [(&str, &str, &str, &str); 5] = [
    ("qwen", "<think>", "</think>", "<tool_call>\n{\"name\": \"now\"}\n</tool_call>"),
    ("xml", "<think>", "</think>", "<tool_call>\n<function=now>\n</function>\n</tool_call>"),
    ("granite 3.3", "<think>", "</think>", "<|tool_call|>[{\"name\": \"now\"}]"),
    ("mistral", "[THINK]", "[/THINK]", "[TOOL_CALLS]now[ARGS]{}"),
    ("gemma", "<|channel>thought\n", "<channel|>", "<|tool_call>call:now{}<tool_call|>"),
];

#[test]
fn calls_that_end_an_unclosed_thought_are_calls() {
    let now = json!(["now", {}]);
    for (family, open, _, call) in THINKERS {
        let reply = format!("{open}Hm.\n\n{call}\n{call}\n");
        assert_eq!(parsed(family, &reply), json!(["Hm.", "", [now, now]]), "{family}");
        let after_draft = parsed(family, &format!("{open}{call} Yes. {call}"));
        assert_eq!(after_draft, json!([format!("{call} Yes."), "", [now]]), "{family}");

        let model = speaker(family);
        let one = parser(&model, &question(), &steering(|it| it.one_call = true));
        assert_eq!(read(&model, &one, &reply), json!(["Hm.", "", [now]]), "{family}");
    }
    for header in ["<|start|>assistant<|channel|>", "<|channel|>"] {
        let reply = format!(
            "<|channel|>analysis<|message|>Hm.{header}commentary to=functions.now<|message|>{{}}"
        );
        assert_eq!(parsed("harmony", &reply), json!(["Hm.", "", [now]]));
    }
}

#[test]
fn a_call_that_is_only_drafted_or_is_cut_short_stays_in_its_thought() {
    for (family, open, close, call) in THINKERS {
        let draft = format!("Say {call}");
        assert_eq!(parsed(family, &format!("{open}{draft}{close}No.")), json!([draft, "No.", []]));
        for thought in [format!("{draft} or"), draft[..draft.len() - 2].to_owned()] {
            assert_eq!(parsed(family, &format!("{open}{thought}")), json!([thought, "", []]));
        }
    }
    let mut parser = parser(&speaker("qwen"), &question(), &Steering::default());
    let streamed = parser.push("<think>Use <tool_call> tags").extras.thinking;
    assert_eq!(streamed, "Use <tool_call> tags");
}
