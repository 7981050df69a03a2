//! Constrained decoding to a JSON schema or a grammar, built on `llguidance`.
//!
//! A [`Grammar`] is source text, and works with any model. A [`Matcher`] is that source compiled
//! for one reply. Before each token, it computes the mask of allowed tokens from the model's
//! [`TokenIndex`]. Schema keywords that a grammar cannot enforce are validated on the finished
//! value.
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

/// An error from compiling or matching a [`Grammar`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GrammarError {
    /// The grammar is malformed, unsupported, unsatisfiable or too large.
    #[error("the schema or grammar cannot be used: {0}")]
    Invalid(String),
    /// Matching exceeded a limit on work or memory in the middle of a reply.
    #[error("constrained decoding cannot continue ({0}): simplify the schema or grammar")]
    TooCostly(String),
    /// Compiling the grammar would exceed the compiler's memory limit.
    #[error(
        "the schema or grammar needs more than the {} MiB available to compile it: simplify it{}",
        allowed >> 20,
        if *allowed < Grammar::MAX_COMPILER_BYTES { ", or allow more memory" } else { "" }
    )]
    NoRoom {
        /// The limit, in bytes.
        allowed: usize,
    },
    /// A finished value violates a schema keyword that could not be enforced during decoding.
    #[error(
        "the reply does not fit its schema: {0}. State that rule in the prompt, or try another seed"
    )]
    Broken(String),
    /// The crate was built without the feature `grammar`.
    #[error("this build has no constrained decoding: enable the Cargo feature `grammar`")]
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

/// The uncompiled source of a constraint: a JSON schema, a Lark grammar or a regular expression,
/// optionally nested [`within`](Self::within) Lark grammars.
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
    /// The maximum size of a grammar's source, in bytes. A schema's whitespace is not counted.
    pub const MAX_BYTES: usize = 256 << 10;
    /// The maximum memory for compiling a grammar, in bytes, whatever limit the caller gives.
    pub const MAX_COMPILER_BYTES: usize = 128 << 20;

    /// Constrains a reply to JSON that is valid for `schema`.
    ///
    /// # Errors
    ///
    /// If the schema exceeds [`MAX_BYTES`](Self::MAX_BYTES) or is nested more than 64 deep. Other
    /// errors are reported when it is compiled.
    pub fn json_schema(schema: &Value) -> Result<Self, GrammarError> {
        // Before the clone, which recurses.
        check_depth(schema, MAX_DEPTH)?;
        vec![Source::JsonSchema(schema.clone())].try_into()
    }

    /// Constrains a reply to any JSON object.
    pub fn json_object() -> Self {
        Self(Arc::new([Source::JsonSchema(json!({"type": "object"}))]))
    }

    /// Constrains a reply to the rule `start` of a grammar in `llguidance`'s dialect of Lark.
    ///
    /// # Errors
    ///
    /// If the source exceeds [`MAX_BYTES`](Self::MAX_BYTES). Other errors are reported when it is
    /// compiled.
    pub fn lark(source: &str) -> Result<Self, GrammarError> {
        vec![Source::Lark(source.to_owned())].try_into()
    }

    /// Constrains a reply to a full match of the regular expression `pattern`.
    ///
    /// # Errors
    ///
    /// If the source exceeds [`MAX_BYTES`](Self::MAX_BYTES). Other errors are reported when it is
    /// compiled.
    pub fn regex(pattern: &str) -> Result<Self, GrammarError> {
        vec![Source::Regex(pattern.to_owned())].try_into()
    }

    /// Embeds this grammar in a Lark grammar, which refers to it as `@answer`.
    ///
    /// # Errors
    ///
    /// If the two sources together exceed [`MAX_BYTES`](Self::MAX_BYTES).
    pub fn within(&self, lark: &str) -> Result<Self, GrammarError> {
        [&*self.0, &[Source::Lark(lark.to_owned())]].concat().try_into()
    }

    /// Compiles the grammar without a model, using at most `bytes` of memory. Token names are not
    /// checked. Returns the estimated initial size of its [`Matcher`], in bytes.
    ///
    /// # Errors
    ///
    /// As [`Matcher::new`], except for unknown tokens. [`GrammarError::NoRoom`], if `bytes` is too
    /// little.
    pub fn validate_within(&self, bytes: usize) -> Result<usize, GrammarError> {
        Matcher::compile(self, None, &[], bytes).map(|matcher| matcher.heap_bytes())
    }

    /// Calls `compile` with a memory limit that starts at 2 MiB and doubles, up to `most`, for as
    /// long as it returns [`GrammarError::NoRoom`].
    ///
    /// # Errors
    ///
    /// The error from the last call of `compile`.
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
                "it has {bytes} bytes, and the maximum is {}",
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
