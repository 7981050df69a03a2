//! The memory that parsing a model's files may take.
//!
//! A budget is checked against a model's metadata, so the metadata must not break the budget first.
//! Each file is charged by its size before it is parsed.

use std::cell::Cell;

use crate::{Error, Result};

/// The bytes of memory that one byte of JSON can need when parsed into a tree of values.
pub(crate) const TREE_FACTOR: u64 = 40;
/// The bytes of memory that one byte of JSON can need when parsed into a list of tensors.
pub(crate) const LIST_FACTOR: u64 = 16;
/// The temporary memory needed to load a tokenizer, in bytes per byte of its files.
pub const TOKENIZER_FACTOR: u64 = 3;

/// Parsing may use this much under any budget, because the process has not yet touched all the memory
/// reserved for it. It lets a small model be parsed far enough for the error to state its exact minimum
/// budget.
const MIN_ROOM: u64 = 12 << 20;

/// How much memory parsing may take, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct ParseLimit {
    /// The whole budget.
    pub budget: u64,
    /// The part of the budget that is reserved for other uses.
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
        self.budget.saturating_sub(self.reserved).max(MIN_ROOM)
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
