//! Read requests and their outcomes. The caller gets the slot back whether a read succeeds, fails or is
//! rejected.

use std::io;

use thiserror::Error;

use crate::Slot;

/// A request to fill a slot, for [`Flash::submit`](crate::Flash::submit).
#[derive(Debug)]
pub struct Read {
    /// An identifier of the caller's choice, returned in [`Landed::id`].
    pub id: u64,
    /// Where the bytes start, counted from the start of the window.
    pub offset: u64,
    /// How many bytes are wanted.
    pub len: usize,
    /// The slot to read into.
    pub slot: Slot,
}

/// A completed read, successful or not.
#[derive(Debug)]
pub struct Landed {
    /// The number given in [`Read::id`].
    pub id: u64,
    /// The slot, which holds the bytes if the read succeeded and none if it failed.
    pub slot: Slot,
    /// Whether it succeeded.
    pub result: io::Result<()>,
}

/// A read that was not queued.
#[derive(Debug, Error)]
#[error("cannot read {} bytes at offset {}: {reason}", read.len, read.offset)]
pub struct Refused {
    /// The read as it was submitted, with its slot untouched.
    pub read: Read,
    /// Why it was rejected.
    pub reason: Refusal,
}

impl From<Refused> for io::Error {
    /// Keeps the message, and drops the slot.
    fn from(refused: Refused) -> Self {
        Self::new(io::ErrorKind::InvalidInput, refused.to_string())
    }
}

/// Why a read was not queued.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// As many reads are in flight as the depth allows. Submit the read again when one has completed.
    #[error("the queue is full")]
    QueueFull,
    /// Someone still holds a lease on the slot.
    #[error("its slot is leased")]
    Leased,
    /// The slot cannot hold the aligned blocks around the bytes.
    #[error("its slot is too small, and must hold {needed} bytes")]
    SlotTooSmall {
        /// The minimum capacity for this read, in bytes.
        needed: usize,
    },
    /// The bytes are not all inside the window.
    #[error("the range extends past the end of the data")]
    OutsideWindow,
}
