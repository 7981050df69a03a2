//! Amounts of memory.

use std::fmt;

/// An amount of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

impl Bytes {
    /// This many mebibytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// The amount as a length in memory, or the longest that there can be.
    pub fn to_usize(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

impl From<usize> for Bytes {
    fn from(bytes: usize) -> Self {
        Self(bytes as u64)
    }
}

impl fmt::Display for Bytes {
    /// Writes mebibytes as `--memory` takes them, with a decimal only if there is a fraction.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let decimals = usize::from(!self.0.is_multiple_of(1 << 20));
        f.pad(&format!("{:.decimals$}MiB", self.0 as f64 / f64::from(1 << 20)))
    }
}
