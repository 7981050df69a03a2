//! The grammar of one call, from its tool's schema.

use serde_json::{Map, Value, json};

use super::lark::{self, ANY, GAP, Lark, either, literal};
use crate::calls::section::{DEEPSEEK, KIMI, KIMI_ID_PREFIX};
use crate::calls::{CallFormat, GEMMA_QUOTE, Tool, glm};
use crate::reasoning::{CHANNEL, CONSTRAIN, MESSAGE};

/// The schema keywords that can be enforced in Gemma's own syntax. A value with any other keyword
/// is written as JSON.
const SIMPLE_KEYWORDS: [&str; 9] = [
    "type",
    "enum",
    "items",
    "properties",
    "required",
    "additionalProperties",
    "title",
    "description",
    "default",
];

/// A call of any of `tools`, without its opener and closer.
pub(super) fn call(lark: &mut Lark, format: CallFormat, tools: &[&Tool]) -> String {
    let each = |lark: &mut Lark, write: fn(&mut Lark, &Tool) -> String| {
        either(tools.iter().map(|tool| write(lark, tool)))
    };
    let body = match format {
        CallFormat::Hermes
        | CallFormat::Granite
        | CallFormat::MistralList
        | CallFormat::Nemotron => in_json(tools, "arguments"),
        CallFormat::Llama => in_json(tools, "parameters"),
        CallFormat::Mistral => each(lark, mistral),
        CallFormat::Harmony => each(lark, harmony),
        CallFormat::Xml => each(lark, xml),
        CallFormat::Gemma => each(lark, gemma),
        CallFormat::Python => each(lark, python),
        CallFormat::Glm => each(lark, glm),
        CallFormat::DeepSeek => each(lark, deepseek),
        CallFormat::DeepSeekFenced => each(lark, deepseek_fenced),
        CallFormat::Kimi => each(lark, kimi),
    };
    lark.rule(&body)
}

fn in_json(tools: &[&Tool], key: &str) -> String {
    let mut definitions = Map::new();
    let calls = tools.iter().enumerate().map(|(index, tool)| {
        let place = format!("#/$defs/{index}");
        definitions.insert(index.to_string(), moved(&closed(tool), &place));
        let properties = json!({"name": {"const": tool.name}, key: {"$ref": place}});
        json!({"type": "object", "properties": properties, "required": ["name", key], "additionalProperties": false})
    });
    let schema = json!({"anyOf": calls.collect::<Value>(), "$defs": definitions});
    lark::json(schema)
}

fn mistral(lark: &mut Lark, tool: &Tool) -> String {
    let (id, args) = (lark.marker("[CALL_ID]"), lark.marker("[ARGS]"));
    let arguments = lark::json(closed(tool));
    format!("{} ({id} /[a-zA-Z0-9]{{9}}/)? {args} {arguments}", literal(&tool.name))
}

/// The recipient comes after the channel, where the model puts it.
fn harmony(lark: &mut Lark, tool: &Tool) -> String {
    let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(|it| lark.marker(it));
    let recipient = literal(&format!("commentary to=functions.{} ", tool.name));
    let arguments = lark::json(closed(tool));
    format!("{channel} {recipient} {constrain}? \"json\" {message} {arguments}")
}

fn xml(lark: &mut Lark, tool: &Tool) -> String {
    const END: &str = "\n</parameter>\n";
    let parameters = members(lark, &tool.parameters, "", |lark, key, schema| {
        let value = match choices(schema) {
            Some(texts) => either(texts.iter().map(|text| literal(&format!("{text}{END}")))),
            None if tool.types_of(key).contains("string") => {
                format!("{} \"\\n\"", lark.until(ANY, END.trim()))
            }
            None => format!("{} {}", value(schema, tool), literal(END)),
        };
        format!("{} {value}", literal(&format!("<parameter={key}>\n")))
    });
    format!("{} {parameters} \"</function>\"", literal(&format!("<function={}>\n", tool.name)))
}

fn glm(lark: &mut Lark, tool: &Tool) -> String {
    let [key_start, key_end, start, end] =
        [glm::KEY, glm::KEY_END, glm::VALUE, glm::VALUE_END].map(|it| lark.marker(it));
    // Shared by the parameters, since each copy would take memory to compile.
    let before_key = lark.rule(&format!("{GAP} {key_start}"));
    let after_key = lark.rule(&format!("{key_end} {GAP} {start}"));
    let text = lark.until(ANY, glm::VALUE_END);
    let pairs = members(lark, &tool.parameters, "", |_, key, schema| {
        let value = match choices(schema) {
            Some(texts) => format!("{} {end}", either(texts.into_iter().map(literal))),
            None if tool.types_of(key).contains("string") => text.clone(),
            None => format!("{} {end}", value(schema, tool)),
        };
        format!("{before_key} {} {after_key} {value}", literal(key))
    });
    format!("{} {pairs}", literal(&tool.name))
}

fn deepseek(lark: &mut Lark, tool: &Tool) -> String {
    let separator = lark.marker(DEEPSEEK.separator);
    format!("{} {separator} {}", literal(&tool.name), lark::json(closed(tool)))
}

fn deepseek_fenced(lark: &mut Lark, tool: &Tool) -> String {
    let separator = lark.marker(DEEPSEEK.separator);
    let (head, tail) = (literal(&format!("{}\n```json\n", tool.name)), literal("\n```"));
    format!("\"function\" {separator} {head} {} {tail}", lark::json(closed(tool)))
}

fn kimi(lark: &mut Lark, tool: &Tool) -> String {
    let id = literal(&format!("{KIMI_ID_PREFIX}{}:", tool.name));
    format!("{id} /[0-9]{{1,6}}/ {} {}", lark.marker(KIMI.separator), lark::json(closed(tool)))
}

fn python(lark: &mut Lark, tool: &Tool) -> String {
    let keywords = members(lark, &tool.parameters, "\", \"", |_, key, schema| {
        let is_switch =
            schema["type"] == "boolean" && is_simple(schema) && schema["enum"].is_null();
        let value = if is_switch { "(\"True\" | \"False\")".into() } else { value(schema, tool) };
        format!("{} {value}", label(key, '='))
    });
    format!("{} {keywords} \")\"", literal(&format!("{}(", tool.name)))
}

fn gemma(lark: &mut Lark, tool: &Tool) -> String {
    let name = literal(&format!("call:{}", tool.name));
    format!("{name} {}", gemma_object(lark, &tool.parameters, tool))
}

/// Gemma writes keys in alphabetical order.
fn gemma_object(lark: &mut Lark, schema: &Value, tool: &Tool) -> String {
    let mut sorted = schema.clone();
    if let Some(Value::Object(properties)) = sorted.get_mut("properties") {
        properties.sort_keys();
    }
    let members = members(lark, &sorted, "\",\"", |lark, key, schema| {
        format!("{} {}", label(key, ':'), gemma_value(lark, schema, tool))
    });
    format!("\"{{\" {members} \"}}\"")
}

fn gemma_value(lark: &mut Lark, schema: &Value, tool: &Tool) -> String {
    let quote = lark.marker(GEMMA_QUOTE);
    if let Some(texts) = choices(schema) {
        return format!("{quote} {} {quote}", either(texts.into_iter().map(literal)));
    }
    match schema["type"].as_str().filter(|_| is_simple(schema) && schema["enum"].is_null()) {
        Some("string") => format!("{quote} {}", lark.until(ANY, GEMMA_QUOTE)),
        Some("object") if schema["properties"].is_object() => gemma_object(lark, schema, tool),
        Some("array") if schema["items"].is_object() => {
            let item = gemma_value(lark, &schema["items"], tool);
            let item = lark.rule(&item);
            format!("\"[\" ({item} (\",\" {item})*)? \"]\"")
        }
        _ => value(schema, tool),
    }
}

/// The properties of `schema` in order, with `comma` between them. Those that it does not require
/// may be left out.
fn members(
    lark: &mut Lark,
    schema: &Value,
    comma: &str,
    member: impl Fn(&mut Lark, &str, &Value) -> String,
) -> String {
    // Two rules for the properties from this one on: `first` if none has been written yet, and
    // `later` if one has, so that a comma is needed.
    let (mut first, mut later) = (String::from("\"\""), String::new());
    for (key, property) in schema["properties"].as_object().into_iter().flatten().rev() {
        let own = member(lark, key, property);
        let own = lark.rule(&own);
        let is_required =
            schema["required"].as_array().is_some_and(|all| all.contains(&json!(key)));
        let (or_not, mark) =
            if is_required { (String::new(), "") } else { (format!("| {first}"), "?") };
        first = lark.rule(&format!("{own} {later} {or_not}"));
        later = lark.rule(&format!("({comma} {own}){mark} {later}"));
    }
    first
}

/// A key and its `=` or `:`. The key is quoted if it would not parse as one word.
fn label(key: &str, sign: char) -> String {
    let is_word =
        !key.is_empty() && key.chars().all(|it| it.is_alphanumeric() || "_-.".contains(it));
    literal(&if is_word { format!("{key}{sign}") } else { format!("{}{sign}", json!(key)) })
}

/// The strings of an `enum` that has nothing else.
fn choices(schema: &Value) -> Option<Vec<&str>> {
    schema["enum"].as_array().filter(|all| !all.is_empty())?.iter().map(Value::as_str).collect()
}

fn is_simple(schema: &Value) -> bool {
    schema.as_object().is_some_and(|it| it.keys().all(|key| SIMPLE_KEYWORDS.contains(&&**key)))
}

/// A part of a tool's schema, as JSON.
fn value(schema: &Value, tool: &Tool) -> String {
    const PLACE: &str = "#/$defs/tool";
    let mut part = moved(schema, PLACE);
    if part != *schema {
        part["$defs"] = json!({"tool": moved(&tool.parameters, PLACE)});
    }
    lark::json(part)
}

/// The schema of a tool's arguments, with `additionalProperties` defaulting to false.
fn closed(tool: &Tool) -> Value {
    let mut schema = tool.parameters.as_object().cloned().unwrap_or_default();
    let is_composed = ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|&it| schema.contains_key(it));
    schema.entry("type").or_insert("object".into());
    if !is_composed {
        schema.entry("additionalProperties").or_insert(false.into());
    }
    schema.into()
}

/// `schema`, with each `$ref` adjusted for a root that has been moved to `place`.
fn moved(schema: &Value, place: &str) -> Value {
    let field = |(key, value): (&String, &Value)| {
        let path = value.as_str().and_then(|it| it.strip_prefix('#')).filter(|_| key == "$ref");
        (
            key.clone(),
            path.map_or_else(|| moved(value, place), |path| [place, path].concat().into()),
        )
    };
    match schema {
        Value::Object(fields) => fields.iter().map(field).collect(),
        Value::Array(items) => items.iter().map(|item| moved(item, place)).collect(),
        _ => schema.clone(),
    }
}
