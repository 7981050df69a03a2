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

    /// The amount as a `usize`, saturating at `usize::MAX`.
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
    /// Writes the amount in MiB, in a form that `--memory` accepts, or in a smaller unit below 1 MiB.
    /// One decimal is shown only if there is a fraction.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (unit, name) = match self.0 {
            1..0x400 => (1, "B"),
            0x400..0x10_0000 => (1 << 10, "KiB"),
            _ => (1 << 20, "MiB"),
        };
        let decimals = usize::from(!self.0.is_multiple_of(unit));
        f.pad(&format!("{:.decimals$}{name}", self.0 as f64 / unit as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nothing_is_written_as_nothing() {
        for (bytes, text) in
            [(0, "0MiB"), (12, "12B"), (1536, "1.5KiB"), (1 << 20, "1MiB"), (5 << 19, "2.5MiB")]
        {
            assert_eq!(Bytes(bytes).to_string(), text);
            assert_eq!(text.parse::<Bytes>().unwrap(), Bytes(bytes));
        }
    }
}
