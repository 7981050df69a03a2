//! Another machine's speeds, for trying its storage on this one.

use std::{fmt, path::Path, time::Duration};

use ganglion_flash::FlashModel;
use ganglion_plan::{DeviceProfile, Origin};

use crate::{Error, Result};

/// A device profile: how long flash takes over a read, and how fast memory is.
///
/// It displays as its name and where its figures come from.
#[derive(Clone, Debug)]
pub struct Device(pub(crate) DeviceProfile);

impl Device {
    /// Reads a profile in RON, such as those in the repository's `plans/`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read or is not a profile, with the line at fault.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        DeviceProfile::load(path).map(Self).map_err(Error::invalid)
    }

    /// As [`load`](Self::load), from a file's contents.
    ///
    /// # Errors
    ///
    /// If they are not a profile.
    pub fn from_ron(contents: impl AsRef<[u8]>) -> Result<Self> {
        DeviceProfile::from_ron(contents).map(Self).map_err(Error::invalid)
    }

    /// The profile as a file holds it.
    pub fn to_ron(&self) -> String {
        self.0.to_ron()
    }
}

impl Default for Device {
    /// A made-up device: flash of 4 GB/s after 100 µs, and memory of 40 GB/s.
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
