//! A response's items, and the events that build each.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Value, json};

use super::functions::Declared;
use crate::commands::serve::{
    api::{
        answer::Out,
        blocks::{Block, Change},
    },
    error::Result,
};

/// The request settings that decide the types of the output items.
pub struct Style {
    pub declared: BTreeMap<String, Declared>,
    /// Whether thinking is given as its own summary, which is all that some clients show.
    pub summarizes: bool,
}

pub struct Events {
    /// What the ids of a response and its items have in common.
    pub key: String,
    pub is_cut_off: bool,
    style: Style,
    sent: usize,
}

#[derive(Serialize)]
struct Event<'a, T> {
    r#type: &'a str,
    sequence_number: usize,
    #[serde(flatten)]
    rest: T,
}

/// The names that go with a kind of item.
struct Kind {
    item: &'static str,
    prefix: &'static str,
    /// The events of its text, and that text's field.
    stream: &'static str,
    text: &'static str,
    /// Unless it is a call: its list of parts, their type, and their events.
    parts: Option<[&'static str; 3]>,
}

const MESSAGE: Kind = Kind {
    item: "message",
    prefix: "msg",
    stream: "output_text",
    text: "text",
    parts: Some(["content", "output_text", "content_part"]),
};
const REASONING: Kind = Kind {
    item: "reasoning",
    prefix: "rs",
    stream: "reasoning_text",
    text: "text",
    parts: Some(["content", "reasoning_text", "content_part"]),
};
const SUMMARY: Kind = Kind {
    stream: "reasoning_summary_text",
    parts: Some(["summary", "summary_text", "reasoning_summary_part"]),
    ..REASONING
};
const FUNCTION: Kind = Kind {
    item: "function_call",
    prefix: "fc",
    stream: "function_call_arguments",
    text: "arguments",
    parts: None,
};
const CUSTOM: Kind = Kind {
    item: "custom_tool_call",
    prefix: "ctc",
    stream: "custom_tool_call_input",
    text: "input",
    parts: None,
};

impl Kind {
    fn part(&self, text: &str) -> Option<Value> {
        let mut part = json!({ "type": self.parts?[1], "text": text });
        if self.item == MESSAGE.item {
            (part["annotations"], part["logprobs"]) = (json!([]), json!([]));
        }
        Some(part)
    }
}

impl Events {
    pub fn new(key: String, style: Style) -> Self {
        Self { key, is_cut_off: false, style, sent: 0 }
    }

    pub fn send(&mut self, kind: &str, rest: impl Serialize, out: &Out) -> Result<()> {
        self.sent += 1;
        out.event(Some(kind), &Event { r#type: kind, sequence_number: self.sent - 1, rest })
    }

    pub fn item(&self, index: usize, block: &Block, is_whole: bool) -> Value {
        let kind = self.kind(block);
        // A call is given only once it is whole.
        let status = if is_whole || kind.parts.is_none() { "completed" } else { "incomplete" };
        let mut item = json!({ "id": self.id(index, kind), "type": kind.item, "status": status });
        match block {
            Block::Thinking(_) => item["summary"] = json!([]),
            Block::Text(_) => item["role"] = json!("assistant"),
            Block::Call(call) => {
                let declared = self.style.declared.get(&call.name);
                item["call_id"] = json!(call.id);
                item["name"] = json!(declared.map_or(&call.name, |it| &it.name));
                if let Some(namespace) = declared.and_then(|it| it.namespace.as_ref()) {
                    item["namespace"] = json!(namespace);
                }
            }
        }
        let text = self.text(block);
        match kind.parts {
            Some([list, ..]) => item[list] = json!([kind.part(&text)]),
            None => item[kind.text] = json!(text),
        }
        item
    }

    pub fn change(&mut self, index: usize, block: &Block, change: Change, out: &Out) -> Result<()> {
        let kind = self.kind(block);
        // Where in the output an event about the item's text or its one part belongs.
        let mut place = json!({ "item_id": self.id(index, kind), "output_index": index });
        kind.parts.into_iter().for_each(|[list, ..]| place[format!("{list}_index")] = json!(0));
        let placed = |field: &str, value: Value| {
            let mut event = place.clone();
            event[field] = value;
            if kind.item == MESSAGE.item && field != "part" {
                event["logprobs"] = json!([]);
            }
            event
        };
        let (stream, parts) = (kind.stream, kind.parts.map(|[.., events]| events));
        let events = match change {
            Change::Begins => {
                let mut item = self.item(index, block, false);
                item["status"] = json!("in_progress");
                let (field, empty) =
                    kind.parts.map_or((kind.text, json!("")), |[list, ..]| (list, json!([])));
                item[field] = empty;
                [
                    Some((
                        "output_item.added".into(),
                        json!({ "output_index": index, "item": item }),
                    )),
                    parts.map(|it| (format!("{it}.added"), placed("part", json!(kind.part(""))))),
                    None,
                ]
            }
            Change::Grows(more) => {
                let more = if parts.is_some() { json!(more) } else { json!(self.text(block)) };
                [Some((format!("{stream}.delta"), placed("delta", more))), None, None]
            }
            Change::Ends => {
                let (text, item) = (self.text(block), self.item(index, block, !self.is_cut_off));
                let mut done = placed(kind.text, json!(text));
                if kind.item == FUNCTION.item {
                    done["name"] = item["name"].clone();
                }
                [
                    Some((format!("{stream}.done"), done)),
                    parts.map(|it| (format!("{it}.done"), placed("part", json!(kind.part(&text))))),
                    Some((
                        "output_item.done".into(),
                        json!({ "output_index": index, "item": item }),
                    )),
                ]
            }
        };
        events
            .into_iter()
            .flatten()
            .try_for_each(|(name, event)| self.send(&format!("response.{name}"), event, out))
    }

    fn kind(&self, block: &Block) -> &'static Kind {
        match block {
            Block::Text(_) => &MESSAGE,
            Block::Thinking(_) if self.style.summarizes => &SUMMARY,
            Block::Thinking(_) => &REASONING,
            Block::Call(call)
                if self.style.declared.get(&call.name).is_some_and(|it| it.is_custom) =>
            {
                &CUSTOM
            }
            Block::Call(_) => &FUNCTION,
        }
    }

    fn id(&self, index: usize, kind: &Kind) -> String {
        format!("{}_{}_{index}", kind.prefix, self.key)
    }

    fn text(&self, block: &Block) -> String {
        match block {
            Block::Thinking(text) | Block::Text(text) => text.clone(),
            Block::Call(call) => {
                let input = call.arguments["input"]
                    .as_str()
                    .filter(|_| self.kind(block).item == CUSTOM.item);
                input.map_or_else(|| call.arguments.to_string(), str::to_owned)
            }
        }
    }
}
