//! Translates a request's reasoning and tool settings into template variables.

use serde_json::Value;

use super::Dialect;
use crate::calls::Tool;
use crate::{Chat, TextError, ToolChoice};

/// OpenAI's reasoning effort levels, in increasing order.
pub(super) const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// For a template that names only its default, as gpt-oss's does.
const USUAL_EFFORTS: [&str; 3] = ["low", "medium", "high"];

/// A request's reasoning and tool settings, and its context length.
///
/// [`Chat::variables`] override `thinking` and `effort`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Steering {
    /// Whether the model reasons before it answers. `None` defers to `effort`, and then to the
    /// template's default.
    pub thinking: Option<bool>,
    /// Turns reasoning off, overriding every other setting and variable.
    pub never_thinks: bool,
    /// The reasoning effort: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.
    pub effort: Option<String>,
    /// Whether the model may, must or must not call tools.
    pub tool_choice: ToolChoice,
    /// Whether the reply ends with its first call.
    pub one_call: bool,
    /// The context length that the prompt must fit, in tokens. If set, encoding the prompt is
    /// limited to [`prompt_memory`](crate::TextModel::prompt_memory) bytes.
    pub context: Option<usize>,
}

impl Steering {
    /// Sets the chat's tools and variables. Returns whether reasoning is on, or `None` if that is
    /// left to the template.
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
