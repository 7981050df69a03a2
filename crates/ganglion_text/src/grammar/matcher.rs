//! Tracks one reply's position in its grammar.

use std::{
    fmt::{self, Display},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use llguidance::{
    earley::Parser,
    toktrie::{Recognizer, SimpleVob, TokTrie},
};

use super::{
    Grammar, GrammarError, TokenIndex,
    build::{Built, LEXER_STATES, STEP_FUEL},
    checks::Checks,
    compile::compile,
};
use crate::{ReplyParser, TextModel, ToolCall, calls::Tool};

/// A reply fails when its matcher would hold more.
const MAX_BYTES: usize = 64 << 20;

// `llguidance` reports only its lexer's size. These estimate the rest, and allow for vectors that
// have just doubled.
const FIXED_BYTES: usize = 64 << 10;
const BYTES_PER_SYMBOL: usize = 512;
const BYTES_PER_ROW: usize = 320;
const BYTES_PER_ITEM: usize = 32;
const BYTES_PER_TEXT_BYTE: usize = 48;

/// A [`Grammar`] compiled for a model, with the parser state of one reply.
///
/// The allowed tokens depend only on the grammar and the tokens so far. Do not use a matcher after
/// it has returned an error.
pub struct Matcher {
    parser: Parser,
    checks: Arc<Checks>,
    allowed: SimpleVob,
    /// The size of the rules and of the record of what has been matched.
    parser_bytes: usize,
    /// The size of the automaton, which is built as it is walked.
    lexer_bytes: usize,
    /// Whether computing the last mask used more than half of any limit.
    is_strained: bool,
}

impl Matcher {
    /// Compiles `grammar` for a model. Compiling does not need a [`TokenIndex`].
    ///
    /// # Errors
    ///
    /// If the grammar is malformed, unsupported, unsatisfiable or too large, or names a token that
    /// the model lacks.
    pub fn new(grammar: &Grammar, text: &TextModel) -> Result<Self, GrammarError> {
        Self::compile(grammar, Some(text), &[], Grammar::MAX_COMPILER_BYTES)
    }

    /// Compiles the grammar of the reply that `parser` is to read, in at most `bytes` of memory,
    /// and prepares to [check the calls](Self::check_call) of its strict tools.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), and [`GrammarError::NoRoom`].
    pub fn for_reply(
        grammar: &Grammar,
        parser: &ReplyParser,
        text: &TextModel,
        bytes: usize,
    ) -> Result<Self, GrammarError> {
        Self::compile(grammar, Some(text), &parser.syntax.tools, bytes)
    }

    pub(super) fn compile(
        grammar: &Grammar,
        text: Option<&TextModel>,
        tools: &[Tool],
        bytes: usize,
    ) -> Result<Self, GrammarError> {
        let (Built { parser, symbols, .. }, checks) = compile(grammar, text, tools, bytes)?;
        let lexer_bytes = 2 * parser.lexer_stats().num_bytes;
        // The rules keep the lexer's first expressions, and the parser and this a mask each.
        let masks = text.map_or(0, |text| 3 * text.vocab_len() / 8);
        let parser_bytes =
            FIXED_BYTES + symbols * BYTES_PER_SYMBOL + lexer_bytes + masks + checks.heap_bytes();
        Ok(Self {
            parser,
            checks: checks.into(),
            allowed: SimpleVob::new(),
            parser_bytes,
            lexer_bytes,
            is_strained: false,
        })
    }

    /// Computes the mask of tokens that may come next: one bit per id, starting at the lowest bit
    /// of the first word.
    ///
    /// A control token is allowed only where the grammar names it. End tokens are allowed if the
    /// grammar is satisfied, and either `may_end` is set or no other token is allowed.
    ///
    /// # Errors
    ///
    /// [`GrammarError::TooCostly`], if a limit on work or memory is exceeded or no token is
    /// allowed.
    pub fn allowed(&mut self, index: &TokenIndex, may_end: bool) -> Result<&[u32], GrammarError> {
        let spent = self.parser.lexer_stats().total_fuel_spent;
        self.allowed = self.guarded(|parser| {
            let mut allowed = parser.compute_bias(index, &[]);
            allowed.sub(&index.unused);
            if (may_end || allowed.is_zero()) && parser.is_accepting() {
                index.ends.iter().for_each(|&end| allowed.allow_token(end));
            }
            Ok(allowed)
        })?;
        let lexer = self.parser.lexer_stats();
        self.is_strained = lexer.total_fuel_spent - spent > STEP_FUEL / 2
            || lexer.num_states > LEXER_STATES / 2
            || self.heap_bytes() > MAX_BYTES / 2;
        if self.allowed.is_zero() {
            return Err(too_costly("the grammar allows none of the model's tokens"));
        }
        Ok(self.allowed.as_slice())
    }

    /// Consumes an [allowed](Self::allowed) `token`, and returns whether the reply is complete.
    ///
    /// # Errors
    ///
    /// [`GrammarError::TooCostly`], if the token was not allowed or a limit on work or memory is
    /// exceeded. [`GrammarError::Broken`], if the token completes a value that violates its schema.
    pub fn advance(&mut self, text: &TextModel, token: u32) -> Result<bool, GrammarError> {
        let known = self.parser.captures().len();
        let (is_complete, grown) = self.guarded(|parser| {
            let mut bytes = Vec::new();
            if parser.validate_tokens(&[token]) == 1 {
                // The grammar names this token here, which takes priority over matching its text.
                bytes.push(TokTrie::SPECIAL_TOKEN_MARKER);
                bytes.extend(format!("[{token}]").bytes());
            } else if text.is_end(token) && parser.is_accepting() {
                return Ok((true, 0));
            } else {
                text.append_token_bytes(token, &mut bytes);
            }
            let before = parser.stats().clone();
            parser.apply_token(&bytes, token).map_err(too_costly)?;
            let added = parser.stats().delta(&before);
            let grown = added.rows * BYTES_PER_ROW
                + added.all_items * BYTES_PER_ITEM
                + bytes.len() * BYTES_PER_TEXT_BYTE;
            let is_last = text.is_end(token) || !parser.can_advance();
            Ok((is_last && parser.is_accepting(), grown))
        })?;
        if is_complete {
            // A number at the very end is not captured until its lexeme is known to be over.
            self.guarded(|parser| Ok(parser.scan_eos()))?;
        }
        let captures = self.parser.captures().get(known..).unwrap_or_default();
        self.parser_bytes += grown + captures.iter().map(|it| 2 * it.1.len()).sum::<usize>();
        self.checks.check_captures(captures)?;
        Ok(is_complete)
    }

    /// Whether the text of `tokens` could come next, without consuming them. Used to filter draft
    /// tokens.
    ///
    /// Tokens without text are skipped, so only [`allowed`](Self::allowed) is authoritative.
    /// Returns false if the matcher is near one of its limits, because the check counts towards
    /// them.
    pub fn may_follow(&mut self, text: &TextModel, tokens: impl Iterator<Item = u32>) -> bool {
        if self.is_strained {
            return false;
        }
        let mut bytes = Vec::new();
        tokens.for_each(|token| text.append_token_bytes(token, &mut bytes));
        let is_taken = self.guarded(|parser| {
            Ok(parser.with_recognizer(|parser| {
                parser.trie_started("draft");
                let is_taken = (bytes.iter()).all(|&byte| {
                    byte != TokTrie::SPECIAL_TOKEN_MARKER && parser.try_push_byte(byte)
                });
                parser.trie_finished();
                is_taken
            }))
        });
        is_taken.unwrap_or(false)
    }

    /// Validates a call of a `strict` tool against the tool's schema. Calls of other tools always
    /// pass.
    ///
    /// # Errors
    ///
    /// [`GrammarError::Broken`], if the arguments violate the schema.
    pub fn check_call(&self, call: &ToolCall) -> Result<(), GrammarError> {
        self.checks.check_call(call)
    }

    /// An upper estimate of the matcher's heap memory, in bytes. It grows with the reply.
    pub fn heap_bytes(&self) -> usize {
        self.parser_bytes + self.lexer_bytes
    }

    /// Runs `work` and checks every limit. A panic in the parser fails only this reply.
    fn guarded<T>(
        &mut self,
        work: impl FnOnce(&mut Parser) -> Result<T, GrammarError>,
    ) -> Result<T, GrammarError> {
        let result = catch_unwind(AssertUnwindSafe(|| work(&mut self.parser)))
            .map_err(|_| too_costly("the parser panicked"))?;
        if let Some(error) = self.parser.get_error() {
            return Err(too_costly(error.message()));
        }
        self.lexer_bytes = 2 * self.parser.lexer_stats().num_bytes;
        if self.heap_bytes() > MAX_BYTES {
            return Err(too_costly(format_args!("the matcher exceeds {} MiB", MAX_BYTES >> 20)));
        }
        result
    }
}

fn too_costly(cause: impl Display) -> GrammarError {
    GrammarError::TooCostly(cause.to_string())
}

impl Clone for Matcher {
    /// Makes a deep copy, so that one reply cannot use up another's lexer limits.
    fn clone(&self) -> Self {
        let (checks, allowed) = (Arc::clone(&self.checks), self.allowed.clone());
        Self { parser: self.parser.deep_clone(), checks, allowed, ..*self }
    }
}

impl fmt::Debug for Matcher {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Matcher").finish_non_exhaustive()
    }
}
