//! Anthropic's `/v1/messages`.

mod output;

use bevy_ganglion::{Chat, Request};
use serde_json::{Value, json};

use super::{
    Endpoint, ParsedRequest, RequestContext,
    fields::Fields,
    settings::{Names, Settings},
    tools::Tools,
    turns::{Turns, result_of, string, text_of},
};
use crate::commands::serve::error::{ApiError, Result};
pub use output::Messages;

const NAMES: Names = Names {
    max_tokens: &["max_tokens"],
    stop: "stop_sequences",
    formats: &["output_config", "output_format"],
};
/// Claude Code begins its system prompt with this. It differs each time, so no prefix would be reused.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

impl Endpoint for Messages {
    fn read(RequestContext { server, fields, .. }: &RequestContext) -> Result<ParsedRequest<Self>> {
        let settings = Settings::read(fields, &NAMES)?.for_one_reply()?;
        let choice = fields.get::<Value>("tool_choice")?.unwrap_or_default();
        // Any other type is one that Anthropic hosts or defines.
        let tools = fields.get::<Vec<Value>>("tools")?.into_iter().flatten();
        let tools = tools.filter(|tool| tool["type"].is_null() || tool["type"] == "custom");
        let tools = Tools::new(
            tools.map(|it| Tools::nested(&it, "input_schema")).collect(),
            tool_choice(&choice)?,
        )?;
        let request = tools.request(
            read_chat(fields)?,
            (fields, settings.has_grammar()),
            server.engine.tokenizer(),
        )?;
        let request = request.parallel_tool_calls(choice["disable_parallel_tool_use"] != true);

        let thinks = fields.get::<Value>("thinking")?.is_some_and(|it| it["type"] != "disabled");
        let config = fields.get::<Value>("output_config")?.unwrap_or_default();
        let effort = config["effort"].as_str().filter(|_| thinks);
        let request = effort.into_iter().fold(request.thinking(thinks), Request::reasoning_effort);
        Ok(ParsedRequest { writer: Self::new(thinks), settings, prompts: vec![request] })
    }
}

/// The same `choice` as chat completions spell it.
fn tool_choice(choice: &Value) -> Result<Option<Value>> {
    Ok(match choice["type"].as_str() {
        None if choice.is_null() => None,
        Some(same @ ("auto" | "none")) => Some(json!(same)),
        Some("any") => Some(json!("required")),
        Some("tool") if choice["name"].is_string() => {
            Some(json!({ "type": "function", "name": choice["name"] }))
        }
        _ => {
            let problem = "its `type` must be `auto`, `any`, `none`, or `tool` with a `name`";
            return Err(ApiError::invalid("tool_choice", problem));
        }
    })
}

fn read_chat(fields: &Fields) -> Result<Chat> {
    let mut turns = Turns::default();
    let mut system = fields.get::<Value>("system")?.unwrap_or_default();
    if let Value::Array(blocks) = &mut system {
        blocks.retain(|it| !it["text"].as_str().is_some_and(|it| it.starts_with(BILLING_HEADER)));
    }
    let system = text_of(&system).map_err(|problem| ApiError::invalid("system", problem))?;
    if !system.is_empty() {
        turns.say("system", system);
    }
    let messages: Vec<Value> = fields.get("messages")?.unwrap_or_default();
    if messages.is_empty() {
        return Err(ApiError::invalid("messages", "send at least one message"));
    }
    for (index, message) in messages.iter().enumerate() {
        add(message, &mut turns)
            .map_err(|it| ApiError::invalid(format!("messages[{index}]"), it))?;
    }
    // If the last message is the assistant's, the reply continues it.
    let continues = turns.0.last().is_some_and(|last| {
        last.role == "assistant"
            && last.text() != Some("")
            && !last.fields.contains_key("tool_calls")
    });
    let mut chat = Chat::new(turns.0);
    (chat.continue_final_message, chat.add_generation_prompt) = (continues, !continues);
    Ok(chat)
}

fn add(message: &Value, turns: &mut Turns) -> Result<(), String> {
    let (role, mut texts) = (string(message, "role")?, Vec::new());
    let Value::Array(blocks) = &message["content"] else {
        turns.say(role, text_of(&message["content"])?);
        return Ok(());
    };
    for block in blocks {
        match string(block, "type")? {
            "text" => texts.push(string(block, "text")?),
            "thinking" => turns.think(string(block, "thinking")?),
            "tool_use" => turns.call(string(block, "id")?, string(block, "name")?, &block["input"]),
            "tool_result" => {
                let mark = if block["is_error"] == true { "Error: " } else { "" };
                turns.answer(
                    string(block, "tool_use_id")?,
                    mark.to_owned() + &result_of(&block["content"])?,
                );
            }
            // Skip encrypted reasoning, and the calls and results of Anthropic's hosted tools.
            "redacted_thinking" => {}
            kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {}
            kind => {
                return Err(format!(
                    "this server reads only text, and not a block of the type `{kind}`"
                ));
            }
        }
    }
    if !texts.is_empty() {
        turns.say(role, texts.join("\n"));
    }
    Ok(())
}
