//! The options that give a reply a form.

use std::path::{Path, PathBuf};

use bevy_ganglion::{EngineBuilder, Grammar};
use clap::Args;

use crate::{
    failure::{Failure, Result},
    input::TextInput,
    process,
};

/// What the compiler takes for each byte of source, as measured on a schema of many short fields.
const SCRATCH_FACTOR: usize = 400;
/// The least that is kept for the reply's matcher, which also has as much as the compiler took.
const MATCHER_BYTES: usize = 2 << 20;

#[derive(Args)]
pub struct Constraining {
    /// Reply in JSON that the schema in this file validates. Ask for JSON in the prompt too
    #[arg(long, value_name = "F")]
    json_schema: Option<PathBuf>,
    /// Reply in text that the Lark grammar in this file matches
    #[arg(long, value_name = "F", conflicts_with = "json_schema")]
    grammar: Option<PathBuf>,
}

impl Constraining {
    /// Reads the file and compiles it, so that a mistake is found before a model is fetched, and
    /// makes room for it in the budget.
    pub fn apply(&self, builder: EngineBuilder) -> Result<(EngineBuilder, Option<Grammar>)> {
        let (grammar, source_bytes) = match (&self.json_schema, &self.grammar) {
            (Some(path), _) => read(path, parse_schema)?,
            (None, Some(path)) => read(path, parse_lark)?,
            (None, None) => return Ok((builder, None)),
        };
        let scratch = SCRATCH_FACTOR * source_bytes;
        let own = process::own_memory_with([process::GRAMMAR_CODE, scratch.into()]);
        let builder = builder.host_memory(own).grammar_memory((MATCHER_BYTES + scratch).into());
        Ok((builder, Some(grammar)))
    }
}

/// A grammar, and the length of its source without the white space.
fn read(path: &Path, parse: fn(&str) -> Result<Grammar, String>) -> Result<(Grammar, usize)> {
    let input = TextInput::open(path)?;
    let in_file = |problem: String| Failure::in_file(input.name(), problem);
    if !input.is_whole() {
        let most = Grammar::MAX_BYTES;
        return Err(in_file(format!("it is too long: a schema or grammar may have {most} bytes")));
    }
    let source = input.prose()?;
    let grammar = parse(&source).map_err(in_file)?;
    grammar.validate().map_err(|error| in_file(error.to_string()))?;
    Ok((grammar, source.split_whitespace().map(str::len).sum()))
}

fn parse_schema(text: &str) -> Result<Grammar, String> {
    let schema: serde_json::Value =
        serde_json::from_str(text).map_err(|cause| format!("it is not JSON: {cause}"))?;
    // As a schema this has no keyword, and would let any JSON through.
    if schema["schema"].is_object() && schema.get("type").is_none() {
        return Err("it wraps a schema, as OpenAI's API does: save what is under \"schema\"".into());
    }
    Grammar::json_schema(&schema).map_err(|error| error.to_string())
}

fn parse_lark(text: &str) -> Result<Grammar, String> {
    Grammar::lark(text).map_err(|error| error.to_string())
}
