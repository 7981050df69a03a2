//! Replies that follow a JSON schema or a grammar, by `llguidance`.
//!
//! A [`Grammar`] is only source, and suits any model. A [`Matcher`] is that source compiled for one
//! reply: before each token it finds, in the model's [`TokenIndex`], those that may come next. What
//! a schema asks for and no grammar can enforce, the matcher checks on the finished value.
//!
//! Only `llguidance`'s parser is used. Its own matcher installs a panic hook for the whole process,
//! and its slicer keeps more than a dozen copies of the vocabulary.

#[cfg(not(feature = "grammar"))]
mod absent;
#[cfg(feature = "grammar")]
mod build;
#[cfg(feature = "grammar")]
mod checks;
#[cfg(feature = "grammar")]
mod compile;
#[cfg(feature = "grammar")]
mod index;
#[cfg(feature = "grammar")]
mod lark_cost;
#[cfg(feature = "grammar")]
mod matcher;
#[cfg(feature = "grammar")]
mod meter;
#[cfg(feature = "grammar")]
mod rewrite;
#[cfg(feature = "grammar")]
mod schema;

use std::{fmt::Display, sync::Arc};

#[cfg(not(feature = "grammar"))]
pub use absent::{Matcher, TokenIndex};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
#[cfg(feature = "grammar")]
pub use {index::TokenIndex, matcher::Matcher};

/// How deep a schema's objects and arrays may nest.
const MAX_DEPTH: usize = 64;

/// Why a grammar cannot be followed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GrammarError {
    /// It is malformed, unsupported, unsatisfiable or too large.
    #[error("the schema or grammar cannot be used: {0}")]
    Invalid(String),
    /// Matching went past its bounds on time or memory, in the middle of a reply.
    #[error("the schema or grammar cannot be followed any further ({0}): simplify it")]
    TooCostly(String),
    /// Compiling it would take more memory than was allowed for that.
    #[error(
        "the schema or grammar takes more than the {} MiB that there is to compile it in: simplify it{}",
        allowed >> 20,
        if *allowed < Grammar::MAX_COMPILER_BYTES { ", or allow more memory" } else { "" }
    )]
    NoRoom {
        /// In bytes.
        allowed: usize,
    },
    /// A finished value breaks a keyword that the grammar could not hold it to.
    #[error(
        "the reply does not fit its schema: {0}. State that rule in the prompt, or try another seed"
    )]
    Broken(String),
    /// The crate was built without the feature `grammar`.
    #[error("this build cannot follow a schema or grammar: turn on the feature `grammar`")]
    NotBuilt,
}

impl GrammarError {
    fn invalid(cause: impl Display) -> Self {
        Self::Invalid(cause.to_string().trim_end().to_owned())
    }

    #[cfg(feature = "grammar")]
    fn in_tool(self, name: &str) -> Self {
        match self {
            Self::Invalid(cause) => Self::Invalid(format!("in the tool `{name}`, {cause}")),
            other => other,
        }
    }
}

/// The source of a constraint: one grammar, and those that it is [`within`](Self::within).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Source>", into = "Vec<Source>")]
pub struct Grammar(Arc<[Source]>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Source {
    JsonSchema(Value),
    Lark(String),
    Regex(String),
}

impl Grammar {
    /// The most source that a grammar can have. A schema counts without its whitespace.
    pub const MAX_BYTES: usize = 256 << 10;
    /// The most memory that compiling a grammar is ever allowed.
    pub const MAX_COMPILER_BYTES: usize = 128 << 20;

    /// JSON that `schema` validates.
    ///
    /// # Errors
    ///
    /// If it is too long, or nested too deeply. Nothing is compiled yet.
    pub fn json_schema(schema: &Value) -> Result<Self, GrammarError> {
        // Before the clone, which recurses.
        check_depth(schema, MAX_DEPTH)?;
        vec![Source::JsonSchema(schema.clone())].try_into()
    }

    /// Any JSON object.
    pub fn json_object() -> Self {
        Self(Arc::new([Source::JsonSchema(json!({"type": "object"}))]))
    }

    /// What the rule `start` matches, in `llguidance`'s dialect of Lark.
    ///
    /// # Errors
    ///
    /// If it is too long. Nothing is compiled yet.
    pub fn lark(source: &str) -> Result<Self, GrammarError> {
        vec![Source::Lark(source.to_owned())].try_into()
    }

    /// Text that `pattern` matches from start to end.
    ///
    /// # Errors
    ///
    /// If it is too long. Nothing is compiled yet.
    pub fn regex(pattern: &str) -> Result<Self, GrammarError> {
        vec![Source::Regex(pattern.to_owned())].try_into()
    }

    /// A Lark grammar in which `@answer` stands for this one.
    ///
    /// # Errors
    ///
    /// If the two together are too long.
    pub fn within(&self, lark: &str) -> Result<Self, GrammarError> {
        [&*self.0, &[Source::Lark(lark.to_owned())]].concat().try_into()
    }

    /// Compiles it without a model, and so takes any token that it names on trust. That takes at
    /// most `bytes` of memory. Returns an estimate of what its [`Matcher`] holds to begin with.
    ///
    /// # Errors
    ///
    /// For whatever else [`Matcher::new`] would refuse.
    pub fn validate_within(&self, bytes: usize) -> Result<usize, GrammarError> {
        Matcher::compile(self, None, &[], bytes).map(|matcher| matcher.heap_bytes())
    }

    /// Calls `compile` with ever more bytes to compile in, up to `most`, until they are enough.
    ///
    /// # Errors
    ///
    /// As the last call.
    pub fn in_least_memory<T>(
        most: usize,
        mut compile: impl FnMut(usize) -> Result<T, GrammarError>,
    ) -> Result<T, GrammarError> {
        let most = most.min(Self::MAX_COMPILER_BYTES);
        let mut bytes = most.min(2 << 20);
        loop {
            match compile(bytes) {
                Err(GrammarError::NoRoom { .. }) if bytes < most => bytes = most.min(2 * bytes),
                outcome => return outcome,
            }
        }
    }
}

impl TryFrom<Vec<Source>> for Grammar {
    type Error = GrammarError;

    fn try_from(sources: Vec<Source>) -> Result<Self, GrammarError> {
        let length = |source: &Source| match source {
            Source::JsonSchema(schema) => {
                check_depth(schema, MAX_DEPTH).map(|()| schema.to_string().len())
            }
            Source::Lark(text) | Source::Regex(text) => Ok(text.len()),
        };
        match sources.iter().map(length).sum::<Result<usize, _>>()? {
            ..=Self::MAX_BYTES => Ok(Self(sources.into())),
            bytes => Err(GrammarError::invalid(format_args!(
                "it has {bytes} bytes, and the most is {}",
                Self::MAX_BYTES
            ))),
        }
    }
}

impl From<Grammar> for Vec<Source> {
    fn from(grammar: Grammar) -> Self {
        grammar.0.to_vec()
    }
}

fn check_depth(value: &Value, left: usize) -> Result<(), GrammarError> {
    let inner = |value| check_depth(value, left - 1);
    match value {
        Value::Array(_) | Value::Object(_) if left == 0 => {
            Err(GrammarError::invalid(format_args!("it is nested more than {MAX_DEPTH} deep")))
        }
        Value::Array(items) => items.iter().try_for_each(inner),
        Value::Object(fields) => fields.values().try_for_each(inner),
        _ => Ok(()),
    }
}
