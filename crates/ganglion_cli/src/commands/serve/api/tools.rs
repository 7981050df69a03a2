//! The tools that a chat offers, in the chat completions format, which chat templates also use.

use bevy_ganglion::{Chat, Request, Tokenizer, ToolChoice};
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::{
    commands::serve::error::{ApiError, Result},
    options::chat_or_raw,
};

pub struct Tools {
    pub all: Vec<Value>,
    pub choice: ToolChoice,
}

impl Tools {
    /// Reads a chat completion's `tools` and `tool_choice`.
    pub fn read(fields: &Fields) -> Result<Self> {
        let all: Vec<Value> = fields.get("tools")?.unwrap_or_default();
        Self::new(all, fields.get("tool_choice")?)
    }

    /// Converts a `tool` whose fields are at the top level, with its schema under `schema_key`, to
    /// the chat completions format.
    pub fn nested(tool: &Value, schema_key: &str) -> Value {
        let keys = [
            ("name", "name"),
            ("description", "description"),
            (schema_key, "parameters"),
            ("strict", "strict"),
        ];
        let known = keys.into_iter().filter(|(from, _)| !tool[from].is_null());
        let mut function: Map<_, _> =
            known.map(|(from, to)| (to.to_owned(), tool[from].clone())).collect();
        function.entry("parameters").or_insert(json!({ "type": "object", "properties": {} }));
        json!({ "type": "function", "function": function })
    }

    pub fn new(mut all: Vec<Value>, choice: Option<Value>) -> Result<Self> {
        if let Some(index) = all.iter().position(|tool| name_of(tool).is_none()) {
            let problem =
                "a tool must be of the type `function`, and its `function` needs a `name`";
            return Err(ApiError::invalid(format!("tools[{index}]"), problem));
        }
        let choice = choice.map_or(Some(ToolChoice::Auto), |choice| choose(&choice, &mut all));
        let choice = choice.ok_or_else(|| {
            let problem = "it must be `none`, `auto`, `required`, a function or `allowed_tools`";
            ApiError::invalid("tool_choice", problem)
        })?;
        Ok(Self { all, choice })
    }

    /// The request for a `chat` that offers these tools. If the request has a grammar, their
    /// schemas are compiled too.
    pub fn request(
        self,
        mut chat: Chat,
        (fields, has_grammar): (&Fields, bool),
        tokenizer: &Tokenizer,
    ) -> Result<Request> {
        let is_strict = |tool: &Value| tool["function"]["strict"] == true;
        if has_grammar || self.choice.is_forced() || self.all.iter().any(is_strict) {
            fields.count_as_grammar("tools")?;
        }
        chat.tools = Some(self.all).filter(|tools| !tools.is_empty());
        if chat.tools.is_some() && !tokenizer.has_template() {
            return Err(ApiError::invalid(
                "tools",
                "the model has no chat template, which tool calls need",
            ));
        }
        let request = chat_or_raw(chat, tokenizer).tool_choice(self.choice);
        Ok(fields
            .get("parallel_tool_calls")?
            .into_iter()
            .fold(request, Request::parallel_tool_calls))
    }
}

fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str().filter(|name| !name.is_empty())
}

/// Reads `tool_choice`, and keeps only the `tools` that it allows. Chat completions nest its fields
/// under the type's name, while the Responses API has them at the top level.
fn choose(choice: &Value, tools: &mut Vec<Value>) -> Option<ToolChoice> {
    fn inner(value: &Value) -> &Value {
        value["type"].as_str().and_then(|kind| value.get(kind)).unwrap_or(value)
    }
    match choice.as_str().or(choice["type"].as_str())? {
        "none" => Some(ToolChoice::None),
        "auto" => Some(ToolChoice::Auto),
        "required" => Some(ToolChoice::Required),
        "function" | "custom" => {
            Some(ToolChoice::Named(inner(choice)["name"].as_str()?.to_owned()))
        }
        "allowed_tools" => {
            let allowed = inner(choice)["tools"].as_array()?;
            tools.retain(|tool| {
                allowed.iter().any(|it| inner(it)["name"].as_str() == name_of(tool))
            });
            choose(&inner(choice)["mode"], tools)
        }
        _ => None,
    }
}
