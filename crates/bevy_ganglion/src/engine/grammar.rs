//! Grammars for constrained decoding.

use ganglion_text::GrammarError;
use serde_json::Value;

use crate::{Bytes, Error, Result};

/// A JSON schema, a Lark grammar or a regular expression that a reply must follow (constrained decoding).
///
/// ```
/// # use bevy_ganglion::prelude::*;
/// let order = Grammar::json_schema(&serde_json::json!({
///     "type": "object",
///     "properties": {"item": {"enum": ["sword", "shield"]}, "price": {"type": "integer"}},
///     "required": ["item", "price"],
///     "additionalProperties": false,
/// }))?;
/// let request = Request::user("Make me an offer, in JSON.").grammar(order);
/// # Ok::<(), bevy_ganglion::Error>(())
/// ```
///
/// Creating a grammar only checks its size, so it is cheap enough for a frame. It is compiled for each
/// request by [`Engine::generate`](crate::Engine::generate) or [`check`](crate::Engine::check), which
/// report any mistake in it. Compiling requires the cargo feature `grammar`. Clones share one copy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grammar(pub(crate) ganglion_text::Grammar);

impl Grammar {
    /// The maximum size of a grammar's source. A schema is measured without its whitespace.
    pub const MAX_BYTES: usize = ganglion_text::Grammar::MAX_BYTES;
    /// The upper limit on the memory used to compile one grammar.
    pub const MAX_COMPILER_MEMORY: Bytes = Bytes(ganglion_text::Grammar::MAX_COMPILER_BYTES as u64);

    /// JSON that is valid against `schema`. Constraints that cannot be enforced token by token are
    /// checked on the finished value, and a reply that violates one fails.
    ///
    /// # Errors
    ///
    /// If it is longer than [`MAX_BYTES`](Self::MAX_BYTES), or nested more than 64 deep.
    pub fn json_schema(schema: &Value) -> Result<Self> {
        ganglion_text::Grammar::json_schema(schema).map(Self).map_err(Error::grammar)
    }

    /// Any JSON object.
    pub fn json_object() -> Self {
        Self(ganglion_text::Grammar::json_object())
    }

    /// What the rule `start` matches, in `llguidance`'s dialect of Lark. A rule can hold a schema as
    /// `%json {...}`, and one of the model's tokens as `<think>` or `<[151667]>`.
    ///
    /// # Errors
    ///
    /// If it is longer than [`MAX_BYTES`](Self::MAX_BYTES).
    pub fn lark(source: &str) -> Result<Self> {
        ganglion_text::Grammar::lark(source).map(Self).map_err(Error::grammar)
    }

    /// Text that `pattern` matches from start to end, in the syntax of the `regex` crate.
    ///
    /// # Errors
    ///
    /// If it is longer than [`MAX_BYTES`](Self::MAX_BYTES).
    pub fn regex(pattern: &str) -> Result<Self> {
        ganglion_text::Grammar::regex(pattern).map(Self).map_err(Error::grammar)
    }

    /// A [Lark](Self::lark) grammar in which `@answer` stands for this one, as in
    /// `start: "Answer: " @answer`.
    ///
    /// # Errors
    ///
    /// If the two together are longer than [`MAX_BYTES`](Self::MAX_BYTES).
    pub fn within(&self, lark: &str) -> Result<Self> {
        self.0.within(lark).map(Self).map_err(Error::grammar)
    }

    /// Checks the grammar by compiling it without a model. Any model tokens that it names are not checked.
    ///
    /// # Errors
    ///
    /// If it is malformed, unsupported, unsatisfiable or too large.
    pub fn validate(&self) -> Result<()> {
        self.validate_within(Self::MAX_COMPILER_MEMORY)
    }

    /// As [`validate`](Self::validate), in at most this much `memory`.
    ///
    /// # Errors
    ///
    /// As [`validate`](Self::validate), or if `memory` is too little.
    pub fn validate_within(&self, memory: Bytes) -> Result<()> {
        self.0.validate_within(memory.to_usize()).map(drop).map_err(Error::grammar)
    }

    /// Measures the memory that this grammar needs, using at most `memory` to do so.
    ///
    /// Returns a [`compiler_memory`] that is enough to compile it, and roughly how much of the [`grammar_memory`] a
    /// reply that follows it takes at the start. Returns `None` if `memory` is too little to tell.
    ///
    /// [`compiler_memory`]: crate::EngineBuilder::compiler_memory
    /// [`grammar_memory`]: crate::EngineBuilder::grammar_memory
    ///
    /// # Errors
    ///
    /// As [`validate`](Self::validate).
    pub fn needs(&self, memory: Bytes) -> Result<Option<(Bytes, Bytes)>> {
        let measure = |bytes: usize| Ok((bytes.into(), self.0.validate_within(bytes)?.into()));
        match ganglion_text::Grammar::in_least_memory(memory.to_usize(), measure) {
            Err(GrammarError::NoRoom { .. }) if memory < Self::MAX_COMPILER_MEMORY => Ok(None),
            outcome => outcome.map(Some).map_err(Error::grammar),
        }
    }
}
