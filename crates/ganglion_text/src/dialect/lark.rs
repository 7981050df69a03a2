//! Writes a Lark grammar, a rule at a time.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::TextModel;

/// Any text, as a terminal.
pub(super) const ANY: &str = "/(?s:.*)/";
/// Optional whitespace, bounded so that the model cannot generate it endlessly.
pub(super) const GAP: &str = r"/[ \n]{1,4}/?";

pub(super) struct Lark<'a> {
    model: &'a TextModel,
    source: String,
    rules: usize,
}

impl<'a> Lark<'a> {
    pub(super) fn new(model: &'a TextModel) -> Self {
        Self { model, source: String::new(), rules: 0 }
    }

    /// Adds a rule, and returns its name.
    pub(super) fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// Adds a terminal, and returns its name.
    pub(super) fn terminal(&mut self, body: &str) -> String {
        self.define("TEXT", "", body)
    }

    /// `marker`, as a token if it is a control token, and otherwise as text.
    pub(super) fn marker(&self, marker: &str) -> String {
        self.token(marker).unwrap_or_else(|| literal(marker))
    }

    /// A rule that matches the terminals `text` up to and including the first `marker`.
    pub(super) fn until(&mut self, text: &str, marker: &str) -> String {
        match self.token(marker) {
            Some(token) => format!("{} {token}", self.terminal(text)),
            None => self.define("rule", "[lazy]", &format!("{text} {}", literal(marker))),
        }
    }

    pub(super) fn token(&self, marker: &str) -> Option<String> {
        let id = self.model.vocabulary().id(marker).filter(|&id| self.model.is_control(id))?;
        Some(format!("<[{id}]>"))
    }

    pub(super) fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.source)
    }

    fn define(&mut self, kind: &str, options: &str, body: &str) -> String {
        let name = format!("{kind}{}", self.rules);
        self.rules += 1;
        _ = writeln!(self.source, "{name}{options}: {body}");
        name
    }
}

/// Lark strings use JSON's syntax, except that DEL must be escaped.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7F', "\\u007F")
}

pub(super) fn either(choices: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(choices).join(" | "))
}

/// JSON that matches `schema`, as far as a grammar can enforce it. A strict tool's call is
/// validated in full after parsing.
pub(super) fn json(mut schema: Value) -> String {
    drop_prose(&mut schema);
    if let Value::Object(fields) = &mut schema {
        fields.insert("x-guidance".into(), json!({"lenient": true}));
    }
    format!("%json {schema}")
}

/// Removes titles and descriptions, which make up most of a tool and would count against the
/// grammar's size limit.
fn drop_prose(schema: &mut Value) {
    match schema {
        Value::Object(fields) => fields.retain(|name, value| {
            if name != "const" && name != "enum" {
                drop_prose(value);
            }
            // A property of one of these names has a schema here, and not a string.
            !(value.is_string() && (name == "description" || name == "title"))
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_prose),
        _ => {}
    }
}
