//! A reply as a response, and the events that build one.

use std::{collections::BTreeMap, sync::Arc};

use axum::http::StatusCode;
use bevy_ganglion::{FinishReason, Message};
use serde::Serialize;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::store::Stored;
use crate::commands::serve::{
    api::{
        Asked,
        answer::{Out, Writer},
        blocks::{Block, Blocks, Change},
        random_id,
        replies::{Delta, Replies, Usage},
        tools::Tools,
    },
    error::{ApiError, Result},
    now,
};

/// The fields that a response repeats from its request, each with the JSON of its default.
const ECHOES: [(&str, &str); 12] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("previous_response_id", "null"),
    ("reasoning", "null"),
    ("store", "true"),
    ("temperature", "null"),
    ("text", r#"{"format":{"type":"text"}}"#),
    ("tool_choice", "\"auto\""),
    ("top_p", "null"),
    ("truncation", "\"disabled\""),
];

pub struct Responses {
    /// Each field as JSON, which takes far less memory than its values would.
    response: BTreeMap<&'static str, Box<RawValue>>,
    /// Its client and its history, if it is to be stored.
    kept: Option<(Arc<str>, Arc<str>)>,
    blocks: Blocks,
    events: Events,
}

struct Events {
    key: String,
    sent: usize,
    is_cut_off: bool,
}

#[derive(Serialize)]
struct Event<'a, T> {
    r#type: &'a str,
    sequence_number: usize,
    #[serde(flatten)]
    rest: T,
}

impl Responses {
    pub fn new(asked: &Asked, history: &[Message], tools: &Tools) -> Result<Self> {
        let Asked { server, fields, client } = asked;
        let history = fields.get("store")?.unwrap_or(true).then(|| serde_json::to_string(history));
        let history = history.transpose().map_err(ApiError::internal)?;
        let mut this = Self {
            response: BTreeMap::new(),
            kept: history.map(|history| (Arc::clone(client), history.into())),
            blocks: Blocks::default(),
            events: Events { key: random_id(), sent: 0, is_cut_off: false },
        };
        for (name, default) in ECHOES {
            // An event is one line.
            let json = fields.raw(name).unwrap_or(default).replace(['\r', '\n'], " ");
            this.response.insert(name, RawValue::from_string(json).map_err(ApiError::internal)?);
        }
        let flat = tools.all.iter().map(|tool| {
            let mut flat = tool["function"].clone();
            (flat["type"], flat["strict"]) = (json!("function"), json!(flat["strict"] == true));
            flat
        });
        this.set([
            ("id", json!(format!("resp_{}", this.events.key))),
            ("object", json!("response")),
            ("created_at", json!(now())),
            ("model", json!(server.name)),
            ("status", json!("in_progress")),
            ("tools", flat.collect()),
            ("output", json!([])),
            ("error", Value::Null),
            ("incomplete_details", Value::Null),
        ]);
        Ok(this)
    }

    fn set<const N: usize>(&mut self, fields: [(&'static str, Value); N]) {
        let raw = |value| to_raw_value(&value).expect("a value is JSON");
        self.response.extend(fields.map(|(name, value)| (name, raw(value))));
    }

    fn announce(&mut self, kind: &str, out: &Out) -> Result<()> {
        self.events.send(kind, BTreeMap::from([("response", &self.response)]), out)
    }

    /// Sets the output and the `status`. The last item is unfinished unless that is `completed`.
    fn conclude(&mut self, status: &str) {
        let (blocks, is_whole) = (&self.blocks.all, status == "completed");
        let items = blocks.iter().enumerate().map(|(index, block)| {
            self.events.item(index, block, is_whole || index + 1 < blocks.len())
        });
        self.set([("output", items.collect()), ("status", json!(status))]);
    }
}

impl Writer for Responses {
    const KEEPS_ALL: bool = true;

    fn open(&mut self, _: &Replies, out: &mut Out) -> Result<()> {
        // Itself, and the events that repeat it.
        let own: usize = self.response.values().map(|json| json.get().len()).sum();
        out.lease.grow(4 * own + self.kept.as_ref().map_or(0, |(_, history)| history.len()))?;
        self.announce("response.created", out)?;
        self.announce("response.in_progress", out)
    }

    fn add(&mut self, delta: Delta, out: &mut Out) -> Result<()> {
        self.events.is_cut_off = delta.finish_reason == Some(FinishReason::Length);
        self.blocks.add(delta, |index, block, change| self.events.change(index, block, change, out))
    }

    fn close(&mut self, usage: Usage, out: &mut Out) -> Result<()> {
        let Usage { prompt, cached, generated, thinking } = usage;
        let usage = json!({
            "input_tokens": prompt,
            "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": 0 },
            "output_tokens": generated,
            "output_tokens_details": { "reasoning_tokens": thinking },
            "total_tokens": prompt + generated,
        });
        let is_cut_off = self.events.is_cut_off;
        let details = is_cut_off.then(|| json!({ "reason": "max_output_tokens" }));
        self.set([("usage", usage), ("incomplete_details", json!(details))]);
        let status = if is_cut_off { "incomplete" } else { "completed" };
        self.conclude(status);
        if let Some((client, history)) = self.kept.take() {
            let response =
                serde_json::to_string(&self.response).map_err(ApiError::internal)?.into();
            out.server.store.insert(Stored {
                key: self.events.key.clone(),
                client,
                history,
                response,
            });
        }
        self.announce(&format!("response.{status}"), out)?;
        out.whole(&self.response)
    }

    fn fail(&mut self, error: &ApiError, out: &mut Out) -> Result<()> {
        // The specification has the error's fields at the top, and OpenAI's clients look under `error`.
        let mut event = error.to_json();
        for name in ["code", "message", "param"] {
            event[name] = event["error"][name].clone();
        }
        self.events.send("error", event, out)?;
        let is_busy = error.status == StatusCode::TOO_MANY_REQUESTS;
        let code = if is_busy { "rate_limit_exceeded" } else { "server_error" };
        self.set([("error", json!({ "code": code, "message": error.message }))]);
        self.conclude("failed");
        self.announce("response.failed", out)
    }
}

impl Events {
    fn send(&mut self, kind: &str, rest: impl Serialize, out: &Out) -> Result<()> {
        self.sent += 1;
        out.event(Some(kind), &Event { r#type: kind, sequence_number: self.sent - 1, rest })
    }

    fn item_id(&self, index: usize, block: &Block) -> String {
        let prefix = match block {
            Block::Thinking(_) => "rs",
            Block::Text(_) => "msg",
            Block::Call(_) => "fc",
        };
        format!("{prefix}_{}_{index}", self.key)
    }

    fn item(&self, index: usize, block: &Block, is_whole: bool) -> Value {
        let mut item = match block {
            Block::Thinking(_) => {
                json!({ "type": "reasoning", "summary": [], "content": [part(block)] })
            }
            Block::Text(_) => {
                json!({ "type": "message", "role": "assistant", "content": [part(block)] })
            }
            Block::Call(call) => json!({
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": call.arguments.to_string(),
            }),
        };
        // A call is given only once it is whole.
        let is_whole = is_whole || matches!(block, Block::Call(_));
        item["status"] = json!(if is_whole { "completed" } else { "incomplete" });
        item["id"] = json!(self.item_id(index, block));
        item
    }

    fn change(&mut self, index: usize, block: &Block, change: Change, out: &Out) -> Result<()> {
        let (stream, is_call) = match block {
            Block::Thinking(_) => ("response.reasoning_text", false),
            Block::Text(_) => ("response.output_text", false),
            Block::Call(_) => ("response.function_call_arguments", true),
        };
        let id = self.item_id(index, block);
        // An event about the item's one part.
        let within = |mut event: Value| {
            (event["item_id"], event["output_index"]) = (json!(id), json!(index));
            if !is_call {
                event["content_index"] = json!(0);
            }
            if matches!(block, Block::Text(_)) && event.get("part").is_none() {
                event["logprobs"] = json!([]);
            }
            event
        };
        match (change, block) {
            (Change::Begins, _) => {
                let mut item = self.item(index, block, false);
                item["status"] = json!("in_progress");
                let (key, empty) =
                    if is_call { ("arguments", json!("")) } else { ("content", json!([])) };
                item[key] = empty;
                self.send(
                    "response.output_item.added",
                    json!({ "output_index": index, "item": item }),
                    out,
                )?;
                if !is_call {
                    self.send(
                        "response.content_part.added",
                        within(json!({ "part": part(block) })),
                        out,
                    )?;
                }
                return Ok(());
            }
            (Change::Grows(more), _) => {
                return self.send(
                    &format!("{stream}.delta"),
                    within(json!({ "delta": more })),
                    out,
                );
            }
            (Change::Ends, Block::Call(call)) => {
                let done = json!({ "name": call.name, "arguments": call.arguments.to_string() });
                self.send(&format!("{stream}.done"), within(done), out)?;
            }
            (Change::Ends, Block::Thinking(text) | Block::Text(text)) => {
                self.send(&format!("{stream}.done"), within(json!({ "text": text })), out)?;
                self.send(
                    "response.content_part.done",
                    within(json!({ "part": part(block) })),
                    out,
                )?;
            }
        }
        let item = self.item(index, block, !self.is_cut_off);
        self.send("response.output_item.done", json!({ "output_index": index, "item": item }), out)
    }
}

fn part(block: &Block) -> Value {
    match block {
        Block::Thinking(text) => json!({ "type": "reasoning_text", "text": text }),
        Block::Text(text) => {
            json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] })
        }
        Block::Call(_) => Value::Null,
    }
}
