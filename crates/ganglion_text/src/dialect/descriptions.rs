//! Rewrites tool definitions into forms that a template can render.

use serde_json::{Map, Value, json};

use super::spelling::dumps;
use crate::calls::CallFormat;

/// Some templates look for a tool under `function`, or fail on one that lacks a field.
pub(super) fn complete(tool: &mut Value, format: CallFormat) {
    use CallFormat::{Gemma, Harmony, MistralList, Xml};
    if matches!(format, MistralList | Gemma | Harmony) {
        wrap(tool);
    }
    let Some(Value::Object(function)) = tool.get_mut("function") else { return };
    function.retain(|_, value| !value.is_null());
    match format {
        Harmony => _ = function.entry("description").or_insert("".into()),
        Xml => _ = function.entry("parameters").or_insert(json!({"properties": {}})),
        _ => {}
    }
}

/// Simplifies each of `tools` until `takes` reports that the template accepts it. Returns whether
/// all are accepted.
pub(super) fn simplify(tools: &mut [Value], mut takes: impl FnMut(&Value) -> bool) -> bool {
    tools.iter_mut().all(|tool| {
        let changes = [|_: &mut _| {}, fill_in, schema_as_text];
        let changed = changes.into_iter().map(|change: fn(&mut Map<String, Value>)| {
            let mut tool = tool.clone();
            wrap(&mut tool);
            tool.get_mut("function").and_then(Value::as_object_mut).map(change);
            tool
        });
        changed.into_iter().find(&mut takes).map(|taken| *tool = taken).is_some()
    })
}

fn wrap(tool: &mut Value) {
    if tool.get("name").is_some() {
        *tool = json!({"type": "function", "function": tool.take()});
    }
}

/// Adds the fields that templates assume, and converts to strings the values that they concatenate.
fn fill_in(function: &mut Map<String, Value>) {
    make_text(function.entry("description").or_insert("".into()));
    let schema = function.entry("parameters").or_insert(json!({"type": "object"}));
    if let Value::Object(keywords) = schema {
        keywords.entry("properties").or_insert(json!({}));
        keywords.entry("required").or_insert(json!([]));
    }
    annotations_as_text(schema);
}

fn annotations_as_text(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    // gpt-oss's template writes a choice's default bare, and any other as JSON.
    let is_choice = keywords.contains_key("enum") || keywords.contains_key("oneOf");
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("description", value) => make_text(value),
            ("default", value) if is_choice => make_text(value),
            ("items", items) => annotations_as_text(items),
            ("properties", Value::Object(all)) => all.values_mut().for_each(annotations_as_text),
            ("oneOf" | "anyOf", Value::Array(all)) => all.iter_mut().for_each(annotations_as_text),
            _ => {}
        }
    }
}

/// Moves the schema into the description, so that the template does not have to traverse it.
fn schema_as_text(function: &mut Map<String, Value>) {
    let schema = function.shift_remove("parameters").unwrap_or_default();
    fill_in(function);
    if let Some(Value::String(description)) = function.get_mut("description") {
        let text = format!("{description} Its arguments have the JSON schema {}", dumps(&schema));
        *description = text.trim_start().into();
    }
}

fn make_text(value: &mut Value) {
    if !value.is_string() {
        *value = dumps(value).into();
    }
}
