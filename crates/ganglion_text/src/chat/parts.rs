//! A message's content as a list of parts, in the shapes that OpenAI's, Mistral's and Anthropic's
//! clients send.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::Message;
use crate::TextError;

/// The names under which a message may have its reasoning. The first is the one that is written.
pub(crate) const THOUGHT_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

struct Part<'a> {
    text: Cow<'a, str>,
    is_thought: bool,
}

impl<'a> Part<'a> {
    fn read(part: &'a Value) -> Result<Self, String> {
        if let Some(text) = part.as_str() {
            return Ok(Self { text: text.into(), is_thought: false });
        }
        let kind = part["type"].as_str().ok_or("each part must be an object with a `type`")?;
        let text = |key: &str| match part[key].as_str() {
            Some(text) => Ok(Self { text: text.into(), is_thought: false }),
            None => Err(format!("a `{kind}` part needs a string `{key}`")),
        };
        match kind {
            "text" | "input_text" | "output_text" => text("text"),
            "refusal" => text("refusal"),
            "thinking" | "reasoning" | "reasoning_text" | "redacted_thinking" => {
                Ok(Self { text: thought_in(part), is_thought: true })
            }
            _ => Err(format!(
                "it has a part of the type `{kind}`, but only text is supported: no images, audio \
                 or files"
            )),
        }
    }

    fn to_json(&self) -> Value {
        let kind = if self.is_thought { "thinking" } else { "text" };
        json!({"type": kind, kind: self.text})
    }
}

/// Extracts reasoning from a string, an object that holds one, or a list of either. Encrypted
/// reasoning has no text.
fn thought_in(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.into(),
        Value::Array(items) => Vec::from_iter(items.iter().map(thought_in)).join("\n").into(),
        _ => {
            let keys = ["thinking", "reasoning", "text", "content", "summary"];
            let thoughts = keys.into_iter().filter_map(|key| value.get(key));
            thoughts.map(thought_in).find(|text| !text.is_empty()).unwrap_or_default()
        }
    }
}

fn joined<'a>(parts: impl Iterator<Item = &'a Part<'a>>) -> String {
    Vec::from_iter(parts.map(|part| &*part.text)).join("\n")
}

impl Message {
    /// Checks that the content is a string, a list of text or reasoning parts, or absent.
    ///
    /// # Errors
    ///
    /// [`TextError::Request`] for any other content, such as an image. The error names the part's
    /// type.
    pub fn check_content(&self) -> Result<(), TextError> {
        self.parts().map(drop).map_err(|cause| TextError::Request { cause })
    }

    /// The message's text parts joined with newlines, without its reasoning.
    pub fn plain_text(&self) -> Cow<'_, str> {
        match self.text() {
            Some(text) => text.into(),
            None => joined(self.parts().iter().flatten().filter(|part| !part.is_thought)).into(),
        }
    }

    /// Converts the content and the reasoning to strings, which every template accepts. The content
    /// stays a list if it has non-text parts, or has reasoning parts and `reads_thought_parts` is
    /// set.
    pub(crate) fn flatten(&mut self, reads_thought_parts: bool) {
        for name in THOUGHT_FIELDS {
            if let Some(thought) = self.fields.get_mut(name).filter(|it| !it.is_string()) {
                *thought = Some(thought_in(thought)).filter(|text| !text.is_empty()).into();
            }
        }
        if self.text().is_none() {
            self.flatten_parts(reads_thought_parts);
        }
        if let Some(Value::String(refusal)) = self.fields.shift_remove("refusal") {
            self.append(refusal.into());
        }
    }

    /// Adds to the content, after a blank line.
    pub(crate) fn append(&mut self, content: Value) {
        let as_parts = |content| match content {
            Value::Array(parts) => parts,
            text => vec![json!({"type": "text", "text": text})],
        };
        self.content = Some(match (self.content.take().filter(|own| own != ""), content) {
            (None, content) => content,
            (Some(own), content) if content == "" => own,
            (Some(Value::String(own)), Value::String(text)) => (own + "\n\n" + &text).into(),
            (Some(own), content) => {
                [own, "\n\n".into(), content].into_iter().flat_map(as_parts).collect()
            }
        });
    }

    /// Whether the content is nothing but white space.
    pub(crate) fn is_blank(&self) -> bool {
        self.content.is_none() || self.text().is_some_and(|text| text.trim().is_empty())
    }

    fn flatten_parts(&mut self, reads_thought_parts: bool) {
        let Ok(parts) = self.parts() else {
            if self.role == "tool" {
                self.content = self.content.take().map(|content| content.to_string().into());
            }
            return;
        };
        let thinks = parts.iter().any(|part| part.is_thought);
        if thinks && reads_thought_parts && matches!(&*self.role, "assistant" | "system") {
            self.content = Some(parts.iter().map(Part::to_json).collect());
            return;
        }
        // Only assistant messages have a reasoning field.
        let is_aside = |part: &&Part| part.is_thought && self.role == "assistant";
        let text = joined(parts.iter().filter(|part| !is_aside(part)));
        let thought = joined(parts.iter().filter(is_aside));
        self.content = Some(text.into());
        let has_own = |name| self.fields.get(name).is_some_and(|it| it.is_string() && it != "");
        if !thought.is_empty() && !THOUGHT_FIELDS.into_iter().any(has_own) {
            self.fields.insert(THOUGHT_FIELDS[0].into(), thought.into());
        }
    }

    fn parts(&self) -> Result<Vec<Part<'_>>, String> {
        match &self.content {
            None | Some(Value::Null) => Ok(Vec::new()),
            Some(text @ Value::String(_)) => Ok(vec![Part::read(text)?]),
            Some(Value::Array(parts)) => parts.iter().map(Part::read).collect(),
            Some(_) => Err("it must be a string, a list of text parts or null".into()),
        }
    }
}
