//! Validates the values in a reply against the schema keywords that the grammar could not enforce.
//!
//! The parser captures the text that each schema has matched, wherever in a grammar that is. A
//! tool's arguments need not be JSON, so they are checked once the call has been read.

use serde_json::Value;

use super::{GrammarError, schema::Validator};
use crate::ToolCall;

const CAPTURE: &str = "value";

#[derive(Default)]
pub(super) struct Checks {
    /// For each schema of the grammar, in order.
    schemas: Vec<Option<Validator>>,
    has_validator: bool,
    tools: Vec<(String, Validator)>,
}

impl Checks {
    pub fn add_schema(&mut self, validator: Option<Validator>) {
        self.has_validator |= validator.is_some();
        self.schemas.push(validator);
    }

    pub fn add_tool(&mut self, name: &str, validator: Validator) {
        self.tools.push((name.to_owned(), validator));
    }

    /// The capture name for a schema's text. If any schema has a validator then all are captured,
    /// because text that violates one schema may be a valid match of another.
    pub fn capture(&self, schema: usize) -> Option<String> {
        self.has_validator.then(|| format!("{CAPTURE}{schema}"))
    }

    pub fn heap_bytes(&self) -> usize {
        let tools = self.tools.iter().map(|(_, validator)| validator);
        self.schemas.iter().flatten().chain(tools).map(|validator| validator.bytes).sum()
    }

    /// Checks the names and texts that one token has completed. Text that several schemas have
    /// matched needs to fit only one of them.
    pub fn check_captures(&self, captures: &[(String, Vec<u8>)]) -> Result<(), GrammarError> {
        let validator =
            |name: &str| self.schemas.get(name.strip_prefix(CAPTURE)?.parse::<usize>().ok()?);
        for (_, text) in captures.iter().filter(|_| self.has_validator) {
            let same = captures.iter().filter(|(_, other)| other.trim_ascii() == text.trim_ascii());
            let outcomes = same.filter_map(|(name, _)| validator(name)).map(|it| check(it, text));
            outcomes.reduce(Result::or).unwrap_or(Ok(())).map_err(GrammarError::Broken)?;
        }
        Ok(())
    }

    pub fn check_call(&self, call: &ToolCall) -> Result<(), GrammarError> {
        let Some((name, validator)) = self.tools.iter().find(|it| it.0 == call.name) else {
            return Ok(());
        };
        let broken = |cause| GrammarError::Broken(format!("in a call of `{name}`, {cause}"));
        validator.check(&call.arguments).map_err(broken)
    }
}

fn check(validator: &Option<Validator>, text: &[u8]) -> Result<(), String> {
    let Some(validator) = validator else { return Ok(()) };
    let value: Value =
        serde_json::from_slice(text).map_err(|cause| format!("it is not valid JSON: {cause}"))?;
    validator.check(&value)
}
