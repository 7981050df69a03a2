//! `/v1/chat/completions`.

use bevy_ganglion::{FinishReason, Tokenizer};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    Endpoint, ParsedRequest, RequestContext,
    choices::{Choices, Shape},
    history::read_chat,
    logprobs,
    replies::Delta,
    settings::{Names, Settings},
    tools::Tools,
    unsupported,
};
use crate::commands::serve::error::{ApiError, Result};

pub struct Chat {
    has_logprobs: bool,
}

#[derive(Serialize)]
struct Choice<L> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Map<String, Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Map<String, Value>>,
    logprobs: Option<L>,
    finish_reason: Option<&'static str>,
}

impl Endpoint for Choices<Chat> {
    fn read(RequestContext { server, fields, .. }: &RequestContext) -> Result<ParsedRequest<Self>> {
        let settings = Settings::read(fields, &Names::COMPLETIONS)?;
        for (name, neutral) in
            [("add_special_tokens", "false"), ("best_of", "1"), ("echo", "false")]
        {
            unsupported::refuse(fields, name, &[neutral])?;
        }
        let (chat, tools) = (read_chat(fields)?, Tools::read(fields)?);
        let mut request =
            tools.request(chat, (fields, settings.has_grammar()), server.engine.tokenizer())?;
        if let Some(effort) = fields.get::<String>("reasoning_effort")? {
            request = request.reasoning_effort(&effort);
        }
        let has_logprobs = fields.flag("logprobs")?;
        match fields.count("top_logprobs", 0..=logprobs::MAX_TOP)?.unwrap_or(0) {
            top if has_logprobs => request = request.logprobs(top),
            0 => {}
            _ => return Err(ApiError::invalid("top_logprobs", "it needs `logprobs` to be true")),
        }
        Ok(ParsedRequest {
            writer: Self::new(Chat { has_logprobs }, fields)?,
            settings,
            prompts: vec![request],
        })
    }
}

impl Shape for Chat {
    const ID: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn opening(&self, _: usize) -> Option<Delta> {
        Some(Delta::default())
    }

    fn choice<'a>(
        &self,
        delta: &'a Delta,
        is_part: bool,
        tokenizer: &'a Tokenizer,
    ) -> impl Serialize {
        let has_logprobs = self.has_logprobs && !(is_part && delta.scored.is_empty());
        Choice {
            index: delta.index,
            message: (!is_part).then(|| message(delta)),
            delta: is_part.then(|| part(delta)),
            logprobs: has_logprobs.then(|| logprobs::of_chat(&delta.scored, tokenizer)),
            finish_reason: delta.finish_reason.map(FinishReason::as_str),
        }
    }
}

fn message(delta: &Delta) -> Map<String, Value> {
    let content = (!delta.text.is_empty() || delta.calls.is_empty()).then_some(&delta.text);
    let always =
        [("role", json!("assistant")), ("content", json!(content)), ("refusal", Value::Null)];
    object(always.into_iter().chain(extras(delta, false)))
}

fn part(delta: &Delta) -> Map<String, Value> {
    let is_opening = delta.is_empty();
    let role = is_opening.then(|| ("role", json!("assistant")));
    let content = (is_opening || !delta.text.is_empty()).then(|| ("content", json!(delta.text)));
    object(role.into_iter().chain(content).chain(extras(delta, true)))
}

/// The reasoning and the tool calls, if there are any.
fn extras(delta: &Delta, is_part: bool) -> impl Iterator<Item = (&'static str, Value)> {
    let calls = delta.calls.iter().map(|(index, call)| {
        let function = json!({ "name": call.name, "arguments": call.arguments.to_string() });
        let mut call = json!({ "id": call.id, "type": "function", "function": function });
        if is_part {
            call["index"] = json!(index);
        }
        call
    });
    let thinking = (!delta.thinking.is_empty()).then(|| json!(delta.thinking));
    let calls = (!delta.calls.is_empty()).then(|| calls.collect());
    [("reasoning_content", thinking), ("tool_calls", calls)]
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
}

fn object(entries: impl Iterator<Item = (&'static str, Value)>) -> Map<String, Value> {
    entries.map(|(key, value)| (key.to_owned(), value)).collect()
}
