//! Measures storage bandwidth through the same read path that weights take.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::{Duration, Instant};

use crate::random::Random;
use crate::{ALIGN, Arena, Flash, Read, Slot};

/// Keeps `depth` random reads of `read_bytes` in flight for about `duration`, and returns the bandwidth
/// in bytes per second.
///
/// `flash` must be idle, and is idle again afterwards. `depth` is capped at [`Flash::depth`]. Each read
/// in flight takes one slot of memory.
pub fn measure(
    flash: &mut Flash,
    read_bytes: usize,
    depth: usize,
    duration: Duration,
) -> io::Result<f64> {
    let invalid = |message| io::Error::new(io::ErrorKind::InvalidInput, message);
    if flash.in_flight() > 0 {
        return Err(invalid("cannot measure while other reads are in flight"));
    }
    let Some(last_offset) = flash.window_len().checked_sub(read_bytes as u64) else {
        return Err(invalid("cannot measure reads that are larger than the file"));
    };

    // Seed each call differently, or a second call would find the first one's blocks in the drive's cache.
    let mut random = Random(RandomState::new().hash_one(0));
    let mut read_into = |slot| {
        let offset = random.below(last_offset / ALIGN as u64 + 1) * ALIGN as u64;
        Read { id: 0, offset, len: read_bytes, slot }
    };

    let depth = depth.clamp(1, flash.depth());
    let slot_bytes = flash.slot_bytes(read_bytes.max(1));
    let arena = Arena::default();
    let slots: Option<Vec<Slot>> = (0..depth).map(|_| arena.slot(slot_bytes)).collect();
    let mut slots = slots.ok_or(io::ErrorKind::OutOfMemory)?;

    let rate = run(flash, &mut slots, &mut read_into, Duration::ZERO)
        .and_then(|_page_faults_included| run(flash, &mut slots, &mut read_into, duration));
    while flash.wait().is_some() {}
    rate
}

/// Reads into every slot once, and again for as long as `duration` has not passed.
fn run(
    flash: &mut Flash,
    slots: &mut Vec<Slot>,
    read_into: &mut impl FnMut(Slot) -> Read,
    duration: Duration,
) -> io::Result<f64> {
    let start = Instant::now();
    let mut bytes = 0;
    for slot in slots.drain(..) {
        flash.submit(read_into(slot))?;
    }
    while let Some(landed) = flash.wait() {
        landed.result?;
        bytes += landed.slot.bytes().len() as u64;
        if start.elapsed() < duration {
            flash.submit(read_into(landed.slot))?;
        } else {
            slots.push(landed.slot);
        }
    }
    Ok(bytes as f64 / start.elapsed().as_secs_f64())
}
