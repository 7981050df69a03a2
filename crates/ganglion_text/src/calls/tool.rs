//! The parts of a tool definition that are needed to parse and constrain its calls.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Cursor;

/// The maximum number of subschemas visited through `$ref` and `anyOf`, since a schema may be
/// recursive.
const MAX_SCHEMAS: usize = 64;

#[derive(Debug)]
pub(crate) struct Tool {
    pub(crate) name: String,
    /// A JSON schema, or null.
    pub(crate) parameters: Value,
    pub(crate) is_strict: bool,
}

impl Tool {
    /// Parses a tool definition in OpenAI's format, with or without the `function` wrapper.
    pub(crate) fn of(description: &Value) -> Option<Self> {
        let function = description.get("function").unwrap_or(description);
        Some(Self {
            name: function["name"].as_str()?.to_owned(),
            parameters: function["parameters"].clone(),
            is_strict: function["strict"] == true,
        })
    }

    /// The value of a parameter that was written without quotes, where only the schema can tell
    /// the number 7 from the string.
    pub(crate) fn typed(tool: Option<&Self>, parameter: &str, text: &str) -> Value {
        let types = tool.map(|tool| tool.types_of(parameter)).unwrap_or_default();
        let ended = format!("{text},");
        let mut cursor = Cursor(&ended);
        let value = cursor.value().ok().filter(|_| cursor.0.trim_start() == ",");
        let fits = |value: &Value| {
            !types.contains("string")
                || !value.is_string() && types.contains(type_of(value))
                || value.is_number() && types.contains("integer")
        };
        value.filter(fits).unwrap_or_else(|| text.into())
    }

    /// The JSON types that a parameter may have. There are none if the schema does not say.
    pub(crate) fn types_of(&self, parameter: &str) -> BTreeSet<&str> {
        let mut schemas = vec![&self.parameters["properties"][parameter]];
        let mut types = BTreeSet::new();
        for _ in 0..MAX_SCHEMAS {
            let Some(schema) = schemas.pop() else { break };
            let items = |key: &str| schema[key].as_array().into_iter().flatten();
            types.extend(items("type").chain([&schema["type"]]).filter_map(Value::as_str));
            types.extend(items("enum").chain(schema.get("const")).map(type_of));
            let target = schema["$ref"].as_str().and_then(|path| path.strip_prefix('#'));
            schemas.extend(target.and_then(|path| self.parameters.pointer(path)));
            schemas.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(items));
        }
        types
    }
}

fn type_of<'a>(value: &Value) -> &'a str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
