//! The slot allocator, which maps and releases memory as slots are created and dropped.

#![expect(unsafe_code, reason = "a claim owns a range of a raw mapping")]

use std::fmt;
use std::sync::PoisonError;

use super::free_list::FreeList;
use super::mapping::{Mapping, page_size};
use super::regions::Regions;
use super::slot::Slot;
use super::sync::{Arc, Mutex, MutexGuard};
use super::{HUGE_PAGE, REGION};

/// A larger slot gets a mapping of its own, since it could leave much of a region unused.
const LARGEST_IN_REGION: usize = REGION / 4;

/// The allocator of [`Slot`]s. Clones share one arena, which lives as long as any of its slots.
///
/// Its resident memory never exceeds [`live_bytes`](Self::live_bytes) plus
/// [`SLACK_BYTES`](Self::SLACK_BYTES). It maps address space on demand, in regions of 64 MiB unless it
/// is [expecting](Self::expecting) more, and unmaps each region once it is empty. Freed space can be
/// reused for slots of any size.
#[derive(Clone, Default)]
pub struct Arena {
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    regions: Regions,
    live_bytes: usize,
}

impl Arena {
    /// The maximum resident memory outside live slots: the rest of the huge page that is being filled.
    pub const SLACK_BYTES: usize = HUGE_PAGE;

    /// The maximum heap overhead of one live slot: its record, with the two counts of an `Arc`, and the
    /// record of the free range that may follow it.
    pub const SLOT_RECORD_BYTES: usize = size_of::<([usize; 2], Claim)>() + FreeList::RANGE_BYTES;

    /// An arena that expects to hold this many `bytes`, and so maps a few large regions, of up to 1 GiB each.
    ///
    /// Fewer regions make reads faster. The end of each region gets small pages, and a read into those
    /// uses one of the device's scatter-gather segments per page, so a few such slots can fill the
    /// device's queue.
    pub fn expecting(bytes: usize) -> Self {
        let arena = Self::default();
        arena.lock().regions.expected_bytes = bytes;
        arena
    }

    /// Allocates an empty slot of `bytes`, rounded up to whole pages. Returns `None` if address space
    /// has run out or, on Windows, if no more memory can be committed.
    pub fn slot(&self, bytes: usize) -> Option<Slot> {
        let len = bytes.max(1).checked_next_multiple_of(page_size())?;
        let mut state = self.lock();
        let (start, place) = if len <= LARGEST_IN_REGION {
            let range = state.regions.take(len)?;
            let (mapping, within) = state.regions.locate(range.clone());
            if mapping.commit(within.clone()).is_err() {
                // SAFETY: It was just taken, and nobody has its address.
                unsafe { state.regions.release(range) };
                return None;
            }
            (mapping.at(within.start), Place::Region { offset: range.start })
        } else {
            let mapping = Mapping::new(len).ok()?;
            mapping.commit(0..len).ok()?;
            mapping.advise_huge(0..len - len % HUGE_PAGE, true);
            (mapping.at(0), Place::Own(mapping))
        };
        state.live_bytes += len;
        drop(state);
        Some(Slot::new(Claim { arena: self.clone(), start, len, place }))
    }

    /// Tells the arena that all its slots are about to be dropped. Their memory is then released a
    /// region at a time, which is much quicker than splitting huge pages for each slot.
    pub fn close(&self) {
        self.lock().regions.is_closing = true;
    }

    /// The summed capacity of the slots that exist, counting those that only a lease keeps alive.
    pub fn live_bytes(&self) -> usize {
        self.lock().live_bytes
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena").field("live_bytes", &self.live_bytes()).finish_non_exhaustive()
    }
}

/// Exclusive ownership of a range of the arena's memory. Dropping it releases the range.
pub(super) struct Claim {
    arena: Arena,
    start: *mut u8,
    len: usize,
    place: Place,
}

enum Place {
    Region { offset: usize },
    Own(Mapping),
}

// SAFETY: The address is of bytes that stay mapped while the claim exists, for any thread.
unsafe impl Send for Claim {}
// SAFETY: A claim only gives out its address. Slots and leases decide who may use the bytes.
unsafe impl Sync for Claim {}

impl Claim {
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut state = self.arena.lock();
        // SAFETY: These are the claim's own pages, and whatever refers to them borrows from it.
        unsafe {
            match self.place {
                Place::Region { offset } => state.regions.release(offset..offset + self.len),
                // It is unmapped only after this, and must not be resident once it is not live.
                Place::Own(ref mapping) => mapping.discard(0..self.len),
            }
        }
        state.live_bytes -= self.len;
    }
}
