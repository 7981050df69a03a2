//! Device profiles, for simulating another machine's storage on this one.

use std::{fmt, path::Path, time::Duration};

use ganglion_flash::FlashModel;
use ganglion_plan::{DeviceProfile, Origin};

use crate::{Error, Result};

/// A device profile: its flash latency and bandwidth, and its memory bandwidth.
///
/// It displays as its name and where its figures come from.
#[derive(Clone, Debug)]
pub struct Device(pub(crate) DeviceProfile);

impl Device {
    /// Reads a profile in RON, such as those in the repository's `plans/`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read or is not a valid profile. The error gives the line number.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        DeviceProfile::load(path).map(Self).map_err(Error::invalid)
    }

    /// As [`load`](Self::load), from a file's contents.
    ///
    /// # Errors
    ///
    /// If `contents` is not a valid profile.
    pub fn from_ron(contents: impl AsRef<[u8]>) -> Result<Self> {
        DeviceProfile::from_ron(contents).map(Self).map_err(Error::invalid)
    }

    /// The profile as RON text.
    pub fn to_ron(&self) -> String {
        self.0.to_ron()
    }
}

impl Default for Device {
    /// A hypothetical device: flash of 4 GB/s with 100 µs of latency, and memory of 40 GB/s.
    fn default() -> Self {
        let flash = FlashModel::new(Duration::from_micros(100), [(4096, 4_000_000_000)]);
        let flash = flash.expect("these figures are in range");
        Self(DeviceProfile::new("flash of 4 GB/s, memory of 40", Origin::Assumed, flash, 40e9))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.0.name, self.0.origin)
    }
}
