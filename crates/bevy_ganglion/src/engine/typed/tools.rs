//! Tools whose arguments are a Rust type.

use std::{collections::HashMap, fmt};

use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::schema;
use crate::{Completion, Conversation, Engine, Request, Result, ToolCall, ToolChoice, Turn};

/// After this many rounds of tool calls for one question, the model must answer.
const MAX_ROUNDS: usize = 8;

/// Functions that [`Engine::reply_with_tools`] runs when the model calls them.
#[derive(Default)]
#[must_use]
pub struct Tools<'a>(HashMap<String, Box<dyn FnMut(&ToolCall) -> String + 'a>>);

impl<'a> Tools<'a> {
    /// No tools.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the function for [the tool](Conversation::with_typed_tool) whose arguments are an `A`. Its
    /// result is sent to the model: a string as it is, and anything else as JSON.
    pub fn with<A, R>(mut self, mut tool: impl FnMut(A) -> R + 'a) -> Self
    where
        A: JsonSchema + DeserializeOwned,
        R: Serialize,
    {
        let run = move |call: &ToolCall| result_of(call, |arguments| Ok(tool(arguments)));
        self.0.insert(A::schema_name().into(), Box::new(run));
        self
    }
}

impl fmt::Debug for Tools<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Conversation {
    /// Offers the model a tool whose arguments are the struct `A`.
    ///
    /// The struct's name is the tool's name, and its doc comments describe the tool and its arguments.
    /// Decoding is constrained so that every call matches the type.
    #[must_use]
    pub fn with_typed_tool<A: JsonSchema>(self) -> Self {
        let mut schema = schema::of::<A>();
        let mut take = |key| schema.as_object_mut().and_then(|it| it.shift_remove(key));
        let (description, _) = (take("description").unwrap_or_else(|| "".into()), take("title"));
        // A unit struct.
        if schema["type"] == "null" {
            schema = json!({"type": "object", "properties": {}, "additionalProperties": false});
        }
        let function = json!({
            "name": A::schema_name(),
            "description": description,
            "parameters": schema,
            "strict": true,
        });
        self.with_tool(json!({"type": "function", "function": function}))
    }

    /// Whether the tool of this call is among its own. A model can make a name up.
    pub(crate) fn offers(&self, call: &ToolCall) -> bool {
        self.tools.iter().any(|tool| tool.get("function").unwrap_or(tool)["name"] == *call.name)
    }

    /// Whether the reply to its latest calls' results may call again.
    pub(crate) fn next_tool_choice(&self) -> ToolChoice {
        let since_question = self.messages.iter().rev().take_while(|turn| turn.role != "user");
        let rounds = since_question.filter(|turn| turn.role != "tool");
        let rounds = rounds.take_while(|turn| !turn.tool_calls().is_empty()).count();
        if rounds < MAX_ROUNDS { ToolChoice::Auto } else { ToolChoice::None }
    }
}

impl Engine {
    /// Replies to `conversation`, running the `tools` that the model calls, until the model answers.
    ///
    /// The calls, their results and the answer are appended to the history. After eight rounds of calls
    /// the model must answer.
    ///
    /// # Errors
    ///
    /// As [`reply`](Self::reply). The history keeps the calls that were run.
    pub fn reply_with_tools(
        &self,
        conversation: &mut Conversation,
        tools: &mut Tools<'_>,
    ) -> Result<Completion> {
        loop {
            let request = Request::conversation(conversation);
            let reply = self.ask(request.tool_choice(conversation.next_tool_choice()))?;
            conversation.push(reply.turn());
            for call in &reply.tool_calls {
                let tool = tools.0.get_mut(&call.name).filter(|_| conversation.offers(call));
                let result =
                    tool.map_or_else(|| "Error: there is no such tool.".into(), |run| run(call));
                conversation.push(Turn::tool(&call.id, result));
            }
            if reply.tool_calls.is_empty() {
                return Ok(reply);
            }
        }
    }
}

/// Runs `call` through `tool`, and returns the text for the model. A failure becomes text too, so the
/// model can retry.
pub(crate) fn result_of<A: DeserializeOwned, R: Serialize>(
    call: &ToolCall,
    tool: impl FnOnce(A) -> Result<R, String>,
) -> String {
    // To serde a unit struct is null, and to a model an object with no field.
    let arguments =
        A::deserialize(&call.arguments).or_else(|cause| A::deserialize(Value::Null).or(Err(cause)));
    let result = arguments.map_err(|cause| cause.to_string()).and_then(tool);
    match result.and_then(|result| serde_json::to_value(result).map_err(|cause| cause.to_string()))
    {
        Ok(Value::String(text)) => text,
        Ok(Value::Null) => "Done.".into(),
        Ok(value) => value.to_string(),
        Err(cause) => format!("Error: {cause}"),
    }
}
