//! `/v1/responses`.

mod events;
mod functions;
mod input;
mod output;
mod store;

use bevy_ganglion::{Chat, Message, Request};
use serde_json::Value;

use super::{
    Endpoint, ParsedRequest, RequestContext,
    settings::{Names, Settings},
    tools::Tools,
    unsupported,
};
use crate::commands::serve::error::{ApiError, Result};
use events::Style;
use functions::Functions;
pub use output::Responses;
pub use store::{Store, delete_response, get_response};

const NAMES: Names = Names { max_tokens: &["max_output_tokens"], stop: "stop", formats: &["text"] };

impl Endpoint for Responses {
    const COUNT_OBJECT: Option<&str> = Some("response.input_tokens");

    fn read(asked: &RequestContext) -> Result<ParsedRequest<Self>> {
        let RequestContext { server, fields, .. } = asked;
        fields.refuse("conversation", "it is not supported: send `previous_response_id`")?;
        fields.refuse("prompt", "stored prompts are not supported: send `instructions`")?;
        for (name, neutral) in [("background", "false"), ("top_logprobs", "0")] {
            unsupported::refuse(fields, name, &[neutral])?;
        }
        if fields.strings("include")?.iter().any(|it| it == "message.output_text.logprobs") {
            return Err(ApiError::invalid(
                "include",
                "log-probabilities are supported only for completions",
            ));
        }
        let settings = Settings::read(fields, &NAMES)?.for_one_reply()?;
        let history = input::read(asked)?;
        let (mut functions, mut offered) =
            (Functions::default(), fields.get::<Vec<Value>>("tools")?.unwrap_or_default());
        functions.add(&offered, None);
        let tools = Tools::new(functions.all, fields.get("tool_choice")?)?;
        // A response's functions have every field.
        for tool in offered.iter_mut().filter(|tool| tool["type"] == "function") {
            (tool["strict"], tool["parameters"]) =
                (tool["strict"].take(), tool["parameters"].take());
        }
        let reasoning = fields.get::<Value>("reasoning")?.unwrap_or_default();
        let style =
            Style { declared: functions.declared, summarizes: reasoning["summary"].is_string() };
        let writer = Self::new(asked, &history, offered, style)?;

        let instructions = fields.get::<String>("instructions")?.filter(|it| !it.is_empty());
        let chat = Chat::new(instructions.map(Message::system).into_iter().chain(history));
        if chat.messages.is_empty() {
            return Err(ApiError::invalid("input", "send a text or at least one item"));
        }
        let request =
            tools.request(chat, (fields, settings.has_grammar()), server.engine.tokenizer())?;
        let request =
            reasoning["effort"].as_str().into_iter().fold(request, Request::reasoning_effort);
        Ok(ParsedRequest { writer, settings, prompts: vec![request] })
    }
}
