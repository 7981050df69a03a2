//! Device profiles: how fast a machine's flash and memory are, in a file that can be used on another machine.

mod file;
mod kernels;
mod measure;
mod rates;
mod survey;

use std::{fmt, path::Path};

use ganglion_flash::FlashModel;
pub use rates::{BatchRate, ComputeRates, CoreRates, DenseRates, DepthRate, FormatCost, ReadCost};
use serde::{Deserialize, Serialize};
pub use survey::Survey;

use crate::document::{self, Fault};

/// The speeds of one machine. `docs/planning.md` describes the file.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceProfile {
    /// What to call the machine.
    pub name: String,
    /// Where the figures come from.
    pub origin: Origin,
    /// The timing of its storage.
    pub flash: FlashModel,
    /// The rate at which decoding consumes weights that are in memory, in bytes per second.
    pub memory_bandwidth: f64,
    /// Its storage's bandwidth at low queue depths. If this is empty, that is derived from the latency.
    pub by_depth: Vec<DepthRate>,
    /// The speed of its cores, if that is known.
    pub compute: Option<ComputeRates>,
    /// The speeds of its dense back ends, as far as they are known.
    pub dense: Vec<DenseRates>,
}

/// Where a profile's figures come from. It displays as a phrase to follow the profile's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub enum Origin {
    /// They were measured on the machine.
    Measured {
        /// What was run.
        command: String,
    },
    /// They were taken from a paper.
    Paper {
        /// Which one.
        citation: String,
    },
    /// They were made up, to see what would happen.
    Assumed,
}

/// Why a profile could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct ProfileError {
    /// The file's path, if it was read from one.
    pub file: Option<String>,
    /// The line at fault, counting from 1.
    pub line: Option<usize>,
    /// What is wrong, and what to do about it.
    pub problem: String,
}

impl DeviceProfile {
    /// The latest version of the file format. The earlier ones are read too.
    pub const VERSION: u32 = 3;

    /// A profile of these figures.
    pub fn new(
        name: impl Into<String>,
        origin: Origin,
        flash: FlashModel,
        memory_bandwidth: f64,
    ) -> Self {
        let (by_depth, compute, dense) = Default::default();
        Self { name: name.into(), origin, flash, memory_bandwidth, by_depth, compute, dense }
    }

    /// Reads the profile at `path`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, and as [`from_ron`](Self::from_ron).
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ProfileError> {
        let profile = document::read(path.as_ref()).and_then(|bytes| file::parse(&bytes));
        profile.map_err(|fault| ProfileError::new(Some(path.as_ref()), fault))
    }

    /// Reads a profile from RON in UTF-8, or in UTF-16 with a byte-order mark.
    ///
    /// # Errors
    ///
    /// For an unsupported version, an unknown or missing key, or a value out of range.
    pub fn from_ron(bytes: impl AsRef<[u8]>) -> Result<Self, ProfileError> {
        file::parse(bytes.as_ref()).map_err(|fault| ProfileError::new(None, fault))
    }

    /// The profile as RON text.
    pub fn to_ron(&self) -> String {
        file::print(self)
    }
}

impl ProfileError {
    fn new(path: Option<&Path>, Fault { line, problem }: Fault) -> Self {
        Self { file: path.map(|path| path.display().to_string()), line, problem }
    }
}

impl fmt::Display for ProfileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = (self.file.as_deref(), self.line);
        document::describe(f, "read the device profile", place, &self.problem)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Measured { command } => write!(f, "measured by `{command}`"),
            Self::Paper { citation } => write!(f, "taken from {citation}"),
            Self::Assumed => f.write_str("assumed"),
        }
    }
}
