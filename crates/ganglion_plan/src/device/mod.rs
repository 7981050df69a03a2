//! Device profiles: how fast a machine's flash and memory are, as a file that can travel.

mod file;
mod measure;

use std::{fmt, fs::File, io::Read, path::Path};

use ganglion_flash::FlashModel;
use serde::{Deserialize, Serialize};

/// Far more than a profile takes, and far less than a model that was named in its place.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The speeds of one machine. `docs/devices.md` describes the file.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceProfile {
    /// What to call the machine.
    pub name: String,
    /// Where the figures come from.
    pub origin: Origin,
    /// The timing of its storage.
    pub flash: FlashModel,
    /// The rate at which decoding consumes weights that are in memory, in bytes a second.
    pub memory_bandwidth: f64,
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
    /// The version of the file format that this crate reads and writes.
    pub const VERSION: u32 = 1;

    /// A profile of these figures.
    pub fn new(
        name: impl Into<String>,
        origin: Origin,
        flash: FlashModel,
        memory_bandwidth: f64,
    ) -> Self {
        Self { name: name.into(), origin, flash, memory_bandwidth }
    }

    /// Reads the profile at `path`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read, and as [`from_ron`](Self::from_ron).
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ProfileError> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let read = File::open(path).and_then(|it| it.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
        let profile = match read {
            Err(cause) => Err(ProfileError::new(format_args!("{cause}. Check the path"))),
            Ok(len) if len as u64 == MAX_FILE_BYTES => {
                Err(ProfileError::new("it is too large to be one. Give a .ron file"))
            }
            Ok(_) => Self::from_ron(&bytes),
        };
        profile.map_err(|error| ProfileError { file: Some(path.display().to_string()), ..error })
    }

    /// Reads a profile from RON in UTF-8, or in UTF-16 with a byte-order mark.
    ///
    /// # Errors
    ///
    /// For another version, an unknown or missing key, or a figure that no device has.
    pub fn from_ron(bytes: impl AsRef<[u8]>) -> Result<Self, ProfileError> {
        file::parse(&ganglion_text::decode_text_file(bytes.as_ref()).map_err(ProfileError::new)?)
    }

    /// The profile as a file holds it.
    pub fn to_ron(&self) -> String {
        file::print(self)
    }
}

impl ProfileError {
    fn new(problem: impl fmt::Display) -> Self {
        Self { file: None, line: None, problem: problem.to_string() }
    }
}

impl fmt::Display for ProfileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cannot read the device profile")?;
        self.file.iter().try_for_each(|file| write!(f, " {file}"))?;
        self.line.iter().try_for_each(|line| write!(f, ", line {line}"))?;
        write!(f, ": {}", self.problem)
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
