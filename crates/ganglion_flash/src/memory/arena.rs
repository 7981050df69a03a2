//! One stretch of address space, carved into slots whose pages come and go with them.
//!
//! Huge pages make reads cheaper to submit and weights cheaper to walk, but the kernel will round
//! any touched page up to one, and `khugepaged` will fill a hole back in to make one. So the arena
//! is seen as blocks of 2 MiB, and a block may be huge only while no released range lies in it.
//! Advice is given for whole blocks, so the kernel keeps one memory area per block at worst.

#![expect(unsafe_code, reason = "the arena knows when a range's pages can be discarded")]

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::PoisonError;
use std::{fmt, io};

use super::HUGE_PAGE;
use super::mapping::{Mapping, page_size};
use super::slot::Slot;
use super::sync::{Arc, Mutex, MutexGuard};

/// The source of [`Slot`]s. Clones share one arena, which lives as long as any of its slots.
///
/// It never has more memory resident than [`live_bytes`](Self::live_bytes) plus
/// [`SLACK_BYTES`](Self::SLACK_BYTES).
#[derive(Clone)]
pub struct Arena {
    shared: Arc<Shared>,
}

impl Arena {
    /// The most that is resident outside live slots: the rest of the huge page at the frontier.
    pub const SLACK_BYTES: usize = HUGE_PAGE;

    /// Reserves `virtual_bytes` of address space, which costs no memory.
    ///
    /// A released range is reused only for a slot of the same size, so allow for every size at its
    /// own peak.
    pub fn new(virtual_bytes: usize) -> io::Result<Self> {
        let whole = |unit| virtual_bytes.checked_next_multiple_of(unit);
        let (len, mapped) =
            whole(page_size()).zip(whole(HUGE_PAGE)).ok_or(io::ErrorKind::OutOfMemory)?;
        let shared = Shared { mapping: Mapping::new(mapped)?, len, ledger: Mutex::default() };
        Ok(Self { shared: Arc::new(shared) })
    }

    /// An empty slot of `bytes` rounded up to whole pages, or `None` if address space has run out,
    /// or on Windows the memory that can be committed.
    pub fn slot(&self, bytes: usize) -> Option<Slot> {
        let len = bytes.max(1).checked_next_multiple_of(page_size())?;
        let start = self.shared.claim(len)?;
        let claim = Claim { arena: self.shared.clone(), range: start..start + len };
        self.shared.mapping.commit(claim.range.clone()).ok()?;
        Some(Slot::new(claim))
    }

    /// The summed capacity of the slots that exist, counting those that only a lease keeps alive.
    pub fn live_bytes(&self) -> usize {
        self.shared.ledger().live_bytes
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena")
            .field("virtual_bytes", &self.shared.len)
            .field("live_bytes", &self.live_bytes())
            .finish()
    }
}

/// The sole right to a range of the arena. Dropping it releases the range.
pub(super) struct Claim {
    arena: Arc<Shared>,
    range: Range<usize>,
}

impl Claim {
    pub fn as_ptr(&self) -> *mut u8 {
        self.arena.mapping.at(self.range.start)
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Self { arena, range } = self;
        let mut ledger = arena.ledger();
        for block in blocks(range) {
            ledger.holes[block] += 1;
            if ledger.holes[block] == 1 {
                arena.advise_block(block, false);
            }
        }
        // SAFETY: Claims are disjoint runs of whole pages, and whatever refers to this one's bytes
        // borrows from it. The range is offered again only after this.
        unsafe { arena.mapping.discard(range.clone()) };
        ledger.released.insert((range.len(), range.start));
        ledger.live_bytes -= range.len();
    }
}

struct Shared {
    mapping: Mapping,
    len: usize,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// Where the space that was never handed out begins.
    frontier: usize,
    /// Length and start of each released range. The lowest is reused first, to close up blocks.
    released: BTreeSet<(usize, usize)>,
    /// For each block that the frontier has reached, how many released ranges lie in it.
    holes: Vec<u16>,
    live_bytes: usize,
}

impl Shared {
    fn claim(&self, len: usize) -> Option<usize> {
        let mut ledger = self.ledger();
        let start = self.reuse(&mut ledger, len).or_else(|| self.bump(&mut ledger, len))?;
        ledger.live_bytes += len;
        Some(start)
    }

    fn reuse(&self, ledger: &mut Ledger, len: usize) -> Option<usize> {
        let &(_, start) = ledger.released.range((len, 0)..=(len, usize::MAX)).next()?;
        ledger.released.remove(&(len, start));
        for block in blocks(&(start..start + len)) {
            ledger.holes[block] -= 1;
            if ledger.holes[block] == 0 {
                self.advise_block(block, true);
            }
        }
        Some(start)
    }

    fn bump(&self, ledger: &mut Ledger, len: usize) -> Option<usize> {
        let start = ledger.frontier;
        ledger.frontier = start.checked_add(len).filter(|&end| end <= self.len)?;
        let fresh = ledger.holes.len()..ledger.frontier.div_ceil(HUGE_PAGE);
        if !fresh.is_empty() {
            ledger.holes.resize(fresh.end, 0);
            self.mapping.advise_huge(fresh.start * HUGE_PAGE..fresh.end * HUGE_PAGE, true);
        }
        Some(start)
    }

    fn advise_block(&self, block: usize, huge: bool) {
        self.mapping.advise_huge(block * HUGE_PAGE..(block + 1) * HUGE_PAGE, huge);
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The blocks that `range` overlaps.
fn blocks(range: &Range<usize>) -> Range<usize> {
    range.start / HUGE_PAGE..range.end.div_ceil(HUGE_PAGE)
}
