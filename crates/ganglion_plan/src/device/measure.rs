//! Measuring this machine's storage to build a [`FlashModel`].

use std::{fs::File, io, time::Duration};

use ganglion_flash::{ALIGN, Flash, FlashModel, Options, measure};

use super::{DeviceProfile, Origin};

const READ_KIB: [usize; 7] = [4, 16, 64, 256, 512, 1024, 4096];
/// The maximum memory for reads in flight. It is enough to keep any drive busy.
const IN_FLIGHT_BYTES: usize = 64 << 20;

impl DeviceProfile {
    /// Measures the storage under `file` with random reads. Each read size from 4 KiB to 4 MiB, and
    /// then the latency, is timed for `each`. `command` is recorded in the profile as what was run.
    ///
    /// The file should have no holes and be larger than the drive's own cache, as a pack is.
    /// `memory_bandwidth` is in bytes per second.
    ///
    /// # Errors
    ///
    /// If the file is under 4 MiB, or a read fails.
    pub fn measure(
        file: &File,
        name: impl Into<String>,
        command: impl Into<String>,
        memory_bandwidth: f64,
        each: Duration,
    ) -> io::Result<Self> {
        let mut flash = Flash::open(file, 0, file.metadata()?.len(), Options::default())?;
        let flash = flash_model(&mut flash, &READ_KIB, IN_FLIGHT_BYTES, each)?;
        Ok(Self::new(name, Origin::Measured { command: command.into() }, flash, memory_bandwidth))
    }
}

/// Times a full queue of each of the `sizes`, in ascending KiB, within `in_flight` bytes.
pub(super) fn flash_model(
    flash: &mut Flash,
    sizes: &[usize],
    in_flight: usize,
    each: Duration,
) -> io::Result<FlashModel> {
    let mut table = Vec::new();
    // The largest go first, so that a file that is too small is refused at once.
    for bytes in sizes.iter().rev().map(|kib| kib << 10) {
        let rate = measure(flash, bytes, in_flight / bytes, each)?;
        table.push((bytes as u64, (rate / 1e5).ceil() as u64 * 100_000));
    }
    let queue = FlashModel::new(Duration::ZERO, table.clone()).map_err(io::Error::other)?;

    let alone = Duration::from_secs_f64(ALIGN as f64 / measure(flash, ALIGN, 1, each)?);
    let latency = alone.saturating_sub(queue.service_time(ALIGN as u64));
    FlashModel::new(Duration::from_micros(latency.as_micros() as u64), table)
        .map_err(io::Error::other)
}
