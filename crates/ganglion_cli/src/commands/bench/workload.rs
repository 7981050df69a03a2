//! A workload: conversations to time, one on each line of a JSON Lines file.

use std::path::Path;

use bevy_ganglion::{Chat, Message};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{
    failure::{Failure, Result},
    input::TextInput,
};

const SHAPES: &str = r#"{"prompt": "…"}, {"messages": […]} or {"turns": ["…", "…"]}"#;

/// One conversation.
pub struct Case {
    pub name: String,
    /// The messages before the first reply.
    pub chat: Chat,
    /// What the user says after each reply but the last.
    pub follow_ups: Vec<String>,
    pub max_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct Line {
    name: Option<String>,
    max_tokens: Option<usize>,
    messages: Option<Vec<Message>>,
    prompt: Option<String>,
    turns: Option<Vec<String>>,
    tools: Option<Vec<Value>>,
    /// Variables for the chat template, as in a messages file.
    #[serde(flatten)]
    variables: Map<String, Value>,
}

pub fn read(path: &Path) -> Result<Vec<Case>> {
    let mut input = TextInput::open(path)?;
    let text = input.whole_text()?;
    // A stream of values takes blank lines, and objects that an editor has spread over several.
    let mut cases = Vec::new();
    for line in serde_json::Deserializer::from_str(&text).into_iter::<Line>() {
        let problem = |what: &dyn std::fmt::Display| {
            let number = cases.len() + 1;
            Failure::in_file(
                input.name(),
                format!("conversation {number}: {what}. Write each as {SHAPES}"),
            )
        };
        let line = line.map_err(|error| problem(&error))?;
        let mut turns = line.prompt.into_iter().chain(line.turns.into_iter().flatten());
        let first = turns.next().map(Message::user);
        let mut chat = Chat::new(line.messages.into_iter().flatten().chain(first));
        if chat.messages.is_empty() {
            return Err(problem(&"it has no prompt, messages or turns"));
        }
        (chat.tools, chat.variables) = (line.tools, line.variables);
        let name = line.name.unwrap_or_else(|| (cases.len() + 1).to_string());
        cases.push(Case { name, chat, follow_ups: turns.collect(), max_tokens: line.max_tokens });
    }
    if cases.is_empty() {
        return Err(Failure::in_file(
            input.name(),
            format!("it is empty. Write each line as {SHAPES}"),
        ));
    }
    Ok(cases)
}
