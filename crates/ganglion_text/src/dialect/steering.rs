//! What a request says about thinking and tools, in the terms of one template.

use serde_json::Value;

use super::Dialect;
use crate::calls::Tool;
use crate::{Chat, TextError, ToolChoice};

/// OpenAI's, from least to most.
pub(super) const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// For a template that names only its default, as gpt-oss's does.
const USUAL_EFFORTS: [&str; 3] = ["low", "medium", "high"];

/// How a reply is to think and call tools, and the room that it has. A chat's own variables win over it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Steering {
    /// Whether to think first. `None` leaves that to the effort, and then to the template.
    pub thinking: Option<bool>,
    /// Rules thinking out, whatever any other setting or variable says.
    pub never_thinks: bool,
    /// How long: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.
    pub effort: Option<String>,
    /// Whether to call tools.
    pub tool_choice: ToolChoice,
    /// Whether the reply ends with its first call.
    pub one_call: bool,
    /// The tokens of context that the prompt has to fit. If it is known, the prompt is made or refused
    /// within its [`prompt_memory`](crate::TextModel::prompt_memory).
    pub context: Option<usize>,
}

impl Steering {
    /// Sets the chat's tools and variables, and returns whether the model is to think.
    pub(super) fn apply(
        &self,
        chat: &mut Chat,
        dialect: &Dialect,
    ) -> Result<Option<bool>, TextError> {
        self.choose_tools(chat)?;
        let switches = [dialect.switch, "enable_thinking", "thinking"];
        if self.never_thinks {
            chat.variables
                .retain(|name, _| name != "reasoning_effort" && !switches.contains(&&**name));
            chat.variables.insert(dialect.switch.into(), false.into());
        }
        let effort = self.effort.as_deref().map(level).transpose()?;
        let own = |name: &str| chat.variables.get(name).and_then(Value::as_bool);
        let own = switches.into_iter().find_map(own);
        let own_effort = chat.variables.get("reasoning_effort").map(|effort| effort != "none");
        let asked = self.thinking.or(effort.map(|level| level > 0));
        let thinks = own.or(asked.map(|asked| own_effort.unwrap_or(asked)));

        let Some(thinks) = thinks else { return Ok(None) };
        chat.variables.entry(dialect.switch).or_insert(thinks.into());
        let offered = if dialect.efforts.len() < 2 { &USUAL_EFFORTS[..] } else { &dialect.efforts };
        let nearest = if thinks { effort } else { Some(0) }.and_then(|wanted| {
            let offered = offered.iter().rev().filter(|&&name| !thinks || name != "none");
            offered.min_by_key(|name| level(name).map(|level| level.abs_diff(wanted)).ok())
        });
        if let Some(&name) = nearest {
            chat.variables.entry("reasoning_effort").or_insert(name.into());
        }
        Ok(Some(thinks))
    }

    fn choose_tools(&self, chat: &mut Chat) -> Result<(), TextError> {
        let mut tools = chat.tools.iter().flatten().filter_map(Tool::of);
        let cause = match &self.tool_choice {
            ToolChoice::Required if tools.next().is_none() => {
                "a tool call is required, but there are no tools".into()
            }
            ToolChoice::Named(name) if !tools.any(|tool| tool.name == *name) => {
                format!("the chosen tool `{name}` is not among the tools")
            }
            choice => {
                chat.tools.take_if(|tools| tools.is_empty() || *choice == ToolChoice::None);
                return Ok(());
            }
        };
        Err(TextError::Request { cause })
    }
}

fn level(effort: &str) -> Result<usize, TextError> {
    EFFORTS.iter().position(|&name| name == effort).ok_or_else(|| TextError::Request {
        cause: format!("the reasoning effort `{effort}` is not one of {}", EFFORTS.join(", ")),
    })
}
