//! Writes a reply in the format of the Responses API.

use std::{collections::BTreeMap, sync::Arc};

use axum::http::StatusCode;
use bevy_ganglion::{FinishReason, Message};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{
    events::{Events, Style},
    store::Stored,
};
use crate::commands::serve::{
    api::{
        RequestContext,
        answer::{Out, Writer},
        blocks::Blocks,
        random_id,
        replies::{Delta, Replies, Usage},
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

impl Responses {
    pub fn new(
        asked: &RequestContext,
        history: &[Message],
        tools: Vec<Value>,
        style: Style,
    ) -> Result<Self> {
        let RequestContext { server, fields, client } = asked;
        let history = fields.get("store")?.unwrap_or(true).then(|| serde_json::to_string(history));
        let history = history.transpose().map_err(ApiError::internal)?;
        let mut this = Self {
            response: BTreeMap::new(),
            kept: history.map(|history| (Arc::clone(client), history.into())),
            blocks: Blocks::default(),
            events: Events::new(random_id(), style),
        };
        for (name, default) in ECHOES {
            // An event is one line.
            let json = fields.raw(name).unwrap_or(default).replace(['\r', '\n'], " ");
            this.response.insert(name, RawValue::from_string(json).map_err(ApiError::internal)?);
        }
        this.set([
            ("id", json!(format!("resp_{}", this.events.key))),
            ("object", json!("response")),
            ("created_at", json!(now())),
            ("model", json!(server.name)),
            ("status", json!("in_progress")),
            ("tools", tools.into()),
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

    /// Sets the output and the `status`, and returns the items. The last is unfinished unless that is `completed`.
    fn conclude(&mut self, status: &str) -> Vec<Value> {
        let (blocks, is_whole) = (&self.blocks.all, status == "completed");
        let items = blocks.iter().enumerate().map(|(index, block)| {
            self.events.item(index, block, is_whole || index + 1 < blocks.len())
        });
        let items: Vec<_> = items.collect();
        self.set([("output", json!(items)), ("status", json!(status))]);
        items
    }
}

impl Writer for Responses {
    const KEEPS_ALL: bool = true;

    fn open(&mut self, _: &Replies, out: &mut Out) -> Result<()> {
        // Account for the response, and for the events that repeat it.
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
        let items = self.conclude(status).iter().map(Value::to_string).collect();
        if let Some((client, history)) = self.kept.take() {
            let response =
                serde_json::to_string(&self.response).map_err(ApiError::internal)?.into();
            out.server.store.insert(Stored {
                key: self.events.key.clone(),
                client,
                history,
                items,
                response,
            });
        }
        self.announce(&format!("response.{status}"), out)?;
        out.whole(&self.response)
    }

    fn keep_alive(&mut self, out: &mut Out) -> Result<()> {
        self.announce("response.in_progress", out)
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
