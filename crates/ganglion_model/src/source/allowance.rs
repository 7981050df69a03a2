//! The memory that parsing a model's files may take.
//!
//! A budget is checked against a model's metadata, so the metadata must not break the budget first.
//! Each file is charged by its size before it is parsed.

use std::cell::Cell;

use crate::{Error, Result};

/// What a byte of JSON can become as a tree of values.
pub(crate) const TREE_FACTOR: u64 = 40;
/// The same as a list of tensors.
pub(crate) const LIST_FACTOR: u64 = 16;
/// The peak of loading a tokenizer, beyond what it keeps, for each byte of its files.
pub const TOKENIZER_FACTOR: u64 = 3;

/// This much may be taken in any budget. A process has set more aside for itself than it has touched
/// by then, and with it the refusal of a small model can give the least budget exactly.
const LEAST_ROOM: u64 = 12 << 20;

/// How much memory parsing may take, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct ParseLimit {
    /// The whole budget.
    pub budget: u64,
    /// The part of it that is set aside for other things.
    pub reserved: u64,
}

impl ParseLimit {
    /// No limit.
    pub const NONE: Self = Self { budget: u64::MAX, reserved: 0 };

    /// Fails with [`Error::OverBudget`] unless there is room for the `needed` bytes of `file`.
    pub fn check(self, file: &str, needed: u64) -> Result<()> {
        if needed > self.room() {
            return Err(Error::OverBudget { file: file.into(), needed, limit: self });
        }
        Ok(())
    }

    pub(crate) fn room(self) -> u64 {
        self.budget.saturating_sub(self.reserved).max(LEAST_ROOM)
    }
}

/// What is left of a [`ParseLimit`] during one reading of a model's files.
pub(crate) struct Allowance {
    limit: ParseLimit,
    spent: Cell<u64>,
}

impl Allowance {
    pub fn new(limit: ParseLimit) -> Self {
        Self { limit, spent: Cell::new(0) }
    }

    /// Takes `bytes` for something of `file` that is kept.
    pub fn spend(&self, file: &str, bytes: u64) -> Result<()> {
        self.check(file, bytes).map(|()| self.spent.update(|spent| spent + bytes))
    }

    /// Fails unless there is room for `bytes` that are soon freed.
    pub fn check(&self, file: &str, bytes: u64) -> Result<()> {
        self.limit.check(file, self.spent.get().saturating_add(bytes))
    }
}
