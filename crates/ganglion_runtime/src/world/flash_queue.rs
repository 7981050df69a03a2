//! A model's way to flash.

use std::{io, sync::Arc};

use bevy_ecs::prelude::*;
use ganglion_flash::{Arena, Flash, Read, Slot};
use ganglion_model::{Extent, checksum};

use crate::{Error, Verify};

/// A model's pack, and the memory that it is read into.
#[derive(Component)]
pub(crate) struct FlashQueue {
    /// What to call the pack in an error.
    pub pack: String,
    pub flash: Flash,
    pub arena: Arena,
    pub verify: Verify,
    /// The [`IoRequest`](super::IoRequest) entities that are not in flight.
    pub idle: Vec<Entity>,
    /// How many reads have been submitted.
    pub submitted: u64,
    /// The latest of those, counting from 1, that has landed.
    pub latest_landed: u64,
    /// How much of what it has read is in the model's counters.
    pub counted_bytes: u64,
}

impl FlashQueue {
    pub fn read_error(&self, cause: io::Error) -> Error {
        Error::Read { pack: self.pack.clone(), cause: Arc::new(cause) }
    }

    pub fn damage_at(&self, offset: u64) -> Error {
        Error::Damaged { pack: self.pack.clone(), offset }
    }

    /// The [generation](Flash::look_for_writes) of the pack's bytes in `extent`, whose read has just
    /// landed. It is `None` if an earlier check of them is not to be relied on.
    pub fn generation_of(&mut self, Extent { offset, len }: Extent) -> Option<u64> {
        match self.verify {
            Verify::FirstRead => self.flash.look_for_writes(offset, len),
            Verify::EveryRead | Verify::Never => None,
        }
    }

    /// Checks the outcome of reading `extent`, and its checksum.
    pub fn check(
        &self,
        outcome: io::Result<&[u8]>,
        extent: Extent,
        expected: u32,
    ) -> Result<(), Error> {
        let bytes = outcome.map_err(|cause| self.read_error(cause))?;
        self.compare(extent, checksum(bytes), expected)
    }

    pub fn compare(&self, extent: Extent, checksum: u32, expected: u32) -> Result<(), Error> {
        if checksum == expected { Ok(()) } else { Err(self.damage_at(extent.offset)) }
    }
}

/// Reads `len` bytes at `offset` from an idle device and waits for them. They go into `buffer`,
/// which is given a slot of `slot_bytes` if it has none.
pub(crate) fn read_now<'a>(
    flash: &mut Flash,
    arena: &Arena,
    (buffer, slot_bytes): (&'a mut Option<Slot>, usize),
    (offset, len): (u64, usize),
) -> io::Result<&'a [u8]> {
    let slot =
        buffer.take().or_else(|| arena.slot(slot_bytes)).ok_or(io::ErrorKind::OutOfMemory)?;
    flash.submit(Read { id: 0, offset, len, slot })?;
    let landed = flash.wait().ok_or(io::ErrorKind::Interrupted)?;
    landed.result.map(|()| buffer.insert(landed.slot).bytes())
}
