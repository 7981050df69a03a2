//! Memory budgets, and the parsing of sizes such as `384MiB`.
//!
//! `MiB` and a lone `M` are powers of 1024, and `MB` is a power of 1000, as for `dd`. A user who writes
//! `MB` and means `MiB` gets a slightly smaller budget, which errs on the safe side.

use std::{io, str::FromStr};

use thiserror::Error;

use crate::{Bytes, MachineMemory};

/// A number without a unit is accepted as bytes from this value up. A smaller one probably lacks its unit.
const MIN_BARE_BYTES: f64 = (1 << 20) as f64;

/// How much memory the engine may use.
///
/// ```
/// # use ganglion_plan::{Budget, Bytes};
/// assert_eq!("384MiB".parse(), Ok(Budget::Exactly(Bytes::mib(384))));
/// assert_eq!("1.5GB".parse(), Ok(Budget::Exactly(Bytes(1_500_000_000))));
/// assert_eq!("50%".parse(), Ok(Budget::Percent(50.0)));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Budget {
    /// Three quarters of the memory that is free when the engine starts. If the machine later runs
    /// short, the engine releases cached weights.
    #[default]
    Auto,
    /// This amount, or the limit of the process's cgroup if that is lower.
    Exactly(Bytes),
    /// This percentage of the machine's memory, or of the cgroup's limit if that is lower.
    Percent(f64),
}

impl Budget {
    /// The budget in bytes, given the machine's current memory and cgroup limit.
    ///
    /// # Errors
    ///
    /// If it depends on the machine's memory, and the system does not say how much there is.
    pub fn resolve(self) -> io::Result<Bytes> {
        Ok(match self {
            Self::Exactly(bytes) => self.lower_limit().unwrap_or(bytes),
            Self::Auto => MachineMemory::now()?.safe_share(),
            Self::Percent(percent) => {
                Bytes((MachineMemory::now()?.total.0 as f64 * percent / 100.0) as u64)
            }
        })
    }

    /// A one-line notice for the user, if a cgroup limit lowers the budget below the amount requested.
    pub fn notice(self) -> Option<String> {
        let limit = self.lower_limit()?;
        Some(format!("the memory budget is lowered to {limit}, the limit of this process's cgroup"))
    }

    /// The cgroup's limit, if the requested amount exceeds it. The kernel kills a process that passes
    /// the limit.
    fn lower_limit(self) -> Option<Bytes> {
        let Self::Exactly(bytes) = self else { return None };
        MachineMemory::now().ok()?.limit.filter(|&limit| limit < bytes)
    }
}

impl From<Bytes> for Budget {
    fn from(bytes: Bytes) -> Self {
        Self::Exactly(bytes)
    }
}

/// The error for text that cannot be parsed as a size or a budget.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("{problem}; write a size such as 384MiB, 384M, 384MB, 1.5GB or \"2 GiB\"{or_else}")]
pub struct ParseSizeError {
    problem: &'static str,
    or_else: &'static str,
}

impl FromStr for Budget {
    type Err = ParseSizeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || match split(text)? {
            (percent, "%") if percent <= 100.0 => Ok(Self::Percent(percent)),
            (_, "%") => Err("a share cannot be over 100%"),
            (number, unit) => scale(number, unit).map(Self::Exactly),
        };
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        parse().map_err(|problem| ParseSizeError { problem, or_else: ", or a share such as 50%" })
    }
}

impl FromStr for Bytes {
    type Err = ParseSizeError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        split(text)
            .and_then(|(number, unit)| scale(number, unit))
            .map_err(|problem| ParseSizeError { problem, or_else: "" })
    }
}

fn split(text: &str) -> Result<(f64, &str), &'static str> {
    if text.contains(',') {
        return Err("a comma is ambiguous, since it could mark decimals or thousands");
    }
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number = text[..text.len() - unit.len()].parse().map_err(|_| "it is not a number")?;
    Ok((number, unit.trim_start()))
}

fn scale(number: f64, unit: &str) -> Result<Bytes, &'static str> {
    const UNKNOWN: &str = "the unit is unknown";
    let factor = match unit.to_ascii_lowercase().as_bytes() {
        b"" if number < MIN_BARE_BYTES => return Err("the unit is missing"),
        b"" | b"b" => 1,
        [prefix, rest @ ..] => {
            let power = b"kmgt".iter().position(|known| known == prefix).ok_or(UNKNOWN)? as u32 + 1;
            match rest {
                b"" | b"i" | b"ib" => 1024_u64.pow(power),
                b"b" => 1000_u64.pow(power),
                _ => return Err(UNKNOWN),
            }
        }
    };
    let bytes = (number * factor as f64).round();
    if bytes >= i64::MAX as f64 { Err("it is too large") } else { Ok(Bytes(bytes as u64)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_understood() {
        for (text, bytes) in [
            ("384MiB", 402_653_184),
            ("384M", 402_653_184),
            ("384Mi", 402_653_184),
            ("384mb", 384_000_000),
            ("1.5GB", 1_500_000_000),
            (" 2 GiB ", 2_147_483_648),
            ("2\u{a0}g", 2_147_483_648),
            ("64k", 65_536),
            ("384B", 384),
            ("402653184", 402_653_184),
        ] {
            assert_eq!(text.parse(), Ok(Budget::Exactly(Bytes(bytes))), "{text}");
        }
        assert_eq!("12.5 %".parse(), Ok(Budget::Percent(12.5)));
        assert_eq!("auto".parse(), Ok(Budget::Auto));
    }

    #[test]
    fn anything_doubtful_is_refused_with_the_spellings() {
        for text in
            ["384", "1,5GB", "", "MiB", "-1G", "1.2.3M", "1e3M", "3 Mbit", "101%", "9999999T"]
        {
            let message = text.parse::<Budget>().unwrap_err().to_string();
            assert!(message.contains("384MiB") && message.contains("50%"), "{text}: {message}");
        }
    }
}
