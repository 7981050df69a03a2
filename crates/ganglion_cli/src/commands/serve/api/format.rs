//! Constrained decoding: reads the schema or grammar from whichever field an API uses for it.

use bevy_ganglion::Grammar;
use serde::Deserialize;
use serde_json::Value;

use super::fields::Fields;
use crate::commands::serve::error::{ApiError, Result};

/// A completion may have one of these.
pub const FIELDS: &[&str] = &[
    "response_format",
    "json_schema",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
];

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum ResponseFormat {
    Text,
    JsonObject { schema: Option<Value> },
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `schema`")]
struct NamedSchema {
    schema: Option<Value>,
}

/// As vLLM's `structured_outputs` spells it.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Constraint {
    Json(Value),
    JsonObject(bool),
    Regex(String),
    Choice(Vec<String>),
}

/// As the Responses and Messages APIs spell it.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
enum FlatFormat {
    Text,
    JsonObject,
    JsonSchema { schema: Value },
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a `format`")]
struct HasFormat {
    format: Option<FlatFormat>,
}

impl FlatFormat {
    fn constraint(self) -> Option<Constraint> {
        match self {
            Self::Text => None,
            Self::JsonObject => Some(Constraint::JsonObject(true)),
            Self::JsonSchema { schema } => Some(Constraint::Json(schema)),
        }
    }
}

/// Reads whichever field of these `names` was sent.
pub fn read_grammar(fields: &Fields, names: &[&str]) -> Result<Option<Grammar>> {
    fields.refuse("grammar", "GBNF is not supported: send a schema in `response_format`")?;
    let mut chosen = None;
    for &name in names {
        let Some(constraint) = read(fields, name)? else { continue };
        if let Some((other, _)) = chosen.replace((name, constraint)) {
            return Err(ApiError::invalid(name, format!("it cannot go with `{other}`")));
        }
    }
    let Some((name, constraint)) = chosen else { return Ok(None) };
    fields.count_as_grammar(name)?;
    let grammar = match constraint {
        Constraint::JsonObject(false) => return Ok(None),
        Constraint::JsonObject(true) => Ok(Grammar::json_object()),
        // vLLM also takes a schema as a string.
        Constraint::Json(Value::String(text)) => {
            Grammar::json_schema(&fields.schema_in_string(name, &text)?)
        }
        Constraint::Json(schema) => Grammar::json_schema(&schema),
        Constraint::Regex(pattern) => Grammar::regex(&pattern),
        Constraint::Choice(choices) if choices.is_empty() => {
            return Err(ApiError::invalid(name, "there must be at least one choice"));
        }
        Constraint::Choice(choices) => {
            let literals = choices.into_iter().map(|choice| Value::from(choice).to_string());
            Grammar::lark(&format!("start: {}", literals.collect::<Vec<_>>().join(" | ")))
        }
    };
    // The engine would refuse it too, but could not say which field it came from.
    let grammar = grammar.and_then(|grammar| {
        grammar.validate_within(fields.compiler_memory()).map(|()| Some(grammar))
    });
    grammar.map_err(|error| ApiError::invalid(name, error))
}

fn read(fields: &Fields, name: &str) -> Result<Option<Constraint>> {
    let any_object = || Constraint::JsonObject(true);
    Ok(match name {
        "response_format" => match fields.get(name)? {
            None | Some(ResponseFormat::Text) => None,
            Some(
                ResponseFormat::JsonObject { schema }
                | ResponseFormat::JsonSchema { json_schema: NamedSchema { schema } },
            ) => Some(schema.map_or_else(any_object, Constraint::Json)),
        },
        "structured_outputs" => {
            // vLLM's clients send the options that they do not use as null or false.
            let mut options: serde_json::Map<_, _> = fields.get(name)?.unwrap_or_default();
            options.retain(|_, value| !value.is_null() && *value != false);
            let parsed = (!options.is_empty()).then(|| serde_json::from_value(options.into()));
            parsed.transpose().map_err(|_| {
                let problem =
                    "it must have just one of `json`, `json_object`, `regex` and `choice`";
                ApiError::invalid(name, problem)
            })?
        }
        "text" | "output_config" => {
            fields.get::<HasFormat>(name)?.and_then(|it| it.format?.constraint())
        }
        "output_format" => fields.get(name)?.and_then(FlatFormat::constraint),
        "guided_regex" => fields.get(name)?.map(Constraint::Regex),
        "guided_choice" => fields.get(name)?.map(Constraint::Choice),
        _ => fields.get(name)?.map(Constraint::Json),
    })
}
