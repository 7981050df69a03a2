//! The options for constrained decoding.

use std::path::PathBuf;

use bevy_ganglion::{Bytes, EngineBuilder, Grammar};
use clap::Args;

use crate::{
    failure::{Failure, Result},
    input::TextInput,
    process,
};

/// The memory for each JSON value in a schema, for its parsed form and the grammar's copy.
const BYTES_PER_VALUE: usize = 512;
/// The memory allowed for the trial compilation that measures a grammar's needs, however small the
/// budget is.
const MIN_TRIAL_BYTES: u64 = 8 << 20;
/// The memory for compiling the rules that wrap the grammar, which let the model reason first.
const FRAME_BYTES: u64 = 1 << 20;
/// Each reply's matcher may grow by this much plus its initial size.
const GROWTH_BYTES: u64 = 2 << 20;

#[derive(Args)]
pub struct GrammarOptions {
    /// Constrain the reply to the JSON schema in this file. The model does not see the schema, so
    /// ask for JSON in the prompt too
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Constrain the reply to the Lark grammar in this file
    #[arg(long, value_name = "FILE", conflicts_with = "json_schema")]
    grammar: Option<PathBuf>,
}

impl GrammarOptions {
    /// Reads and compiles the file, so that a mistake is found before a model is downloaded. Also
    /// reserves room in the `budget` for compiling it again, and for this many concurrent
    /// `replies`.
    pub fn apply(
        &self,
        builder: EngineBuilder,
        budget: Option<Bytes>,
        replies: usize,
    ) -> Result<(EngineBuilder, Option<Grammar>)> {
        let (path, parse): (_, fn(&str) -> _) = match (&self.json_schema, &self.grammar) {
            (Some(path), _) => (path, parse_schema),
            (None, Some(path)) => (path, parse_lark),
            (None, None) => return Ok((builder, None)),
        };
        let input = TextInput::open(path)?;
        let in_file = |problem: String| Failure::in_file(input.name(), problem);
        if !input.is_whole() {
            let most = Grammar::MAX_BYTES;
            return Err(in_file(format!(
                "it is too long: a schema or grammar may have at most {most} bytes"
            )));
        }
        let source = input.prose()?;
        let values =
            if self.json_schema.is_some() { source.matches([',', '[', '{']).count() } else { 0 };
        let parsed = Bytes::from(3 * source.len() + values * BYTES_PER_VALUE);
        let own = process::own_memory_with([process::GRAMMAR_CODE, parsed]);

        // A budget that cannot be worked out is refused when the engine is built.
        let budget = budget.unwrap_or_default().0;
        if budget < own.0 && parsed.0 > MIN_TRIAL_BYTES {
            return Err(in_file(format!(
                "the memory budget is too small to read it: set --memory above {own}"
            )));
        }
        let grammar = parse(&source).map_err(in_file)?;
        let room = Bytes(budget.saturating_sub(own.0).max(MIN_TRIAL_BYTES));
        let needs = grammar.needs(room).map_err(|error| in_file(error.to_string()))?;
        process::release_heap();
        // If the needs could not be measured, assume the maximum. The engine then rejects the
        // budget, and names one that is certain to be enough.
        let most = Grammar::MAX_COMPILER_MEMORY;
        let (compiler, matcher) = needs.unwrap_or((most, Bytes(most.0 / 4)));

        let matchers = Bytes(replies as u64 * (2 * matcher.0 + GROWTH_BYTES));
        let builder = builder.host_memory(own).grammar_memory(matchers);
        Ok((builder.compiler_memory(Bytes(compiler.0 + FRAME_BYTES)), Some(grammar)))
    }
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
