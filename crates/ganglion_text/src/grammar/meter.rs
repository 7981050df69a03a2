//! Accounts for the grammar compiler's memory before it is allocated.
//!
//! `llguidance` limits a grammar's symbols and lexer fuel, but not its earlier stages, and a
//! library cannot hook the global allocator. Each stage is therefore charged an upper estimate
//! based on the size of its input, and does not run if the estimate exceeds what is left.

use serde_json::Value;

use super::GrammarError;

/// A symbol with its rules and names, in the three copies that optimising a grammar makes.
pub(super) const BYTES_PER_SYMBOL: usize = 1536;
/// The expressions and cached derivatives that a unit of the lexer's fuel can leave behind.
pub(super) const BYTES_PER_FUEL: usize = 48;
/// The stack for one level of rules, references or brackets.
const STACK_PER_LEVEL: usize = if cfg!(debug_assertions) { 12 << 10 } else { 6 << 10 };

/// A character of a regular expression, in its syntax trees and as expressions.
const BYTES_PER_REGEX_BYTE: usize = 512;
/// A class such as `\p{L}` has hundreds of ranges, and a trie of their encodings.
const BYTES_PER_UNICODE_CLASS: usize = 96 << 10;

#[derive(Debug)]
pub(super) struct Meter {
    most: usize,
    held: usize,
    /// The largest of the buffers that are needed one at a time.
    scratch: usize,
    /// The deepest that any stage recurses.
    levels: usize,
}

impl Meter {
    pub fn new(most: usize) -> Self {
        Self { most, held: 0, scratch: 0, levels: 0 }
    }

    pub fn left(&self) -> usize {
        self.most.saturating_sub(self.held.saturating_add(self.scratch))
    }

    /// Checks that there is room for `bytes` that are freed before anything else is charged.
    pub fn afford(&self, bytes: usize) -> Result<(), GrammarError> {
        if self.held.saturating_add(bytes) > self.most { Err(self.exhausted()) } else { Ok(()) }
    }

    /// Charges for `bytes` that stay until the compiler has finished, or they are released.
    pub fn hold(&mut self, bytes: usize) -> Result<(), GrammarError> {
        self.held = self.held.saturating_add(bytes);
        self.afford(self.scratch)
    }

    /// Takes back the charge for `bytes` that were held, and have been freed.
    pub fn release(&mut self, bytes: usize) {
        self.held -= bytes;
    }

    /// Charges for `bytes` that a later stage takes for a moment.
    pub fn keep_scratch(&mut self, bytes: usize) -> Result<(), GrammarError> {
        self.scratch = self.scratch.max(bytes);
        self.afford(self.scratch)
    }

    /// Charges for the stack that this many `levels` of recursion take.
    pub fn keep_stack(&mut self, levels: usize) -> Result<(), GrammarError> {
        let more = levels.saturating_sub(self.levels);
        self.levels += more;
        self.hold(more * STACK_PER_LEVEL)
    }

    pub fn exhausted(&self) -> GrammarError {
        GrammarError::NoRoom { allowed: self.most }
    }
}

/// What a copy of `value` takes.
pub(super) fn value_bytes(value: &Value) -> usize {
    let field = |(key, value): (&String, &Value)| 64 + key.len() + value_bytes(value);
    size_of::<Value>()
        + match value {
            Value::String(text) => 16 + text.len(),
            // A list that was collected may have room for twice its items.
            Value::Array(items) => {
                16 + items.iter().map(|it| size_of_val(it) + value_bytes(it)).sum::<usize>()
            }
            Value::Object(fields) => 256 + fields.iter().map(field).sum::<usize>(),
            _ => 0,
        }
}

/// What parsing `pattern` takes. No fuel is counted until that is done.
pub(super) fn regex_bytes(pattern: &str) -> usize {
    let count = |marks: &[&str]| marks.iter().map(|mark| pattern.matches(mark).count()).sum();
    let classes: usize = count(&[r"\p", r"\P", r"\w", r"\W"]);
    let small_classes: usize = count(&[r"\d", r"\D"]);
    // Where case is ignored, a range takes in every letter that folds into it.
    let has_flags = pattern.split("(?").skip(1).any(|it| it.starts_with(char::is_lowercase));
    let ranges = if has_flags { count(&["-"]) } else { 0 };
    let unicode = classes + (small_classes + ranges).div_ceil(8);
    (pattern.len().saturating_mul(BYTES_PER_REGEX_BYTE))
        .saturating_add(unicode.saturating_mul(BYTES_PER_UNICODE_CLASS))
        .saturating_add(optional_bytes(optionals(pattern)))
}

/// How many parts of `pattern` can match nothing.
pub(super) fn optionals(pattern: &str) -> usize {
    let marks = ["?", "*", "{0", "{,", "|)", "(|", "||"];
    let marked: usize = marks.iter().map(|mark| pattern.matches(mark).count()).sum();
    marked - pattern.matches("(?").count()
}

/// In a row of optional parts any may come first, so the lexer's first state has the rest of the
/// row after each of them. No fuel is counted for that state.
pub(super) fn optional_bytes(count: usize) -> usize {
    count.saturating_mul(count).saturating_mul(4)
}

/// The symbols that a rule takes to repeat something up to `most` times. `llguidance` counts in
/// base four.
pub(super) fn repetition_symbols(most: u64) -> usize {
    most.min(16) as usize + 16 * most.max(1).ilog(4) as usize
}
