//! The layer loop allocates nothing, so neither may the calls that it makes.

#![expect(unsafe_code, reason = "allocations are counted by wrapping the allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ganglion_flash::{Flash, Options, Read};

use crate::support::{Fixture, KIB, MIB, simulated};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

#[global_allocator]
static COUNTING: Counting = Counting;

struct Counting;

// SAFETY: Every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: The contract is the caller's own.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: The contract is the caller's own.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn submitting_polling_and_leasing_allocate_nothing() {
    let fixture = Fixture::new(MIB);
    for options in fixture.every_way().into_iter().chain([simulated(Options::default())]) {
        let windows = [(&fixture.file, 4, 10_000), (&fixture.file, 50_001, 100_000)];
        let mut flash = Flash::open_windows(windows, Options { depth: 8, ..options }).unwrap();
        let mut slots: Vec<_> = (0..8).map(|_| fixture.arena.slot(68 * KIB).unwrap()).collect();

        let before = ALLOCATIONS.get();
        for _ in 0..4 {
            for slot in slots.drain(..) {
                flash.submit(Read { id: 0, offset: 0, len: 64 * KIB, slot }).unwrap();
            }
            flash.flush();
            while flash.in_flight() > 0 {
                let Some(landed) = flash.poll() else { continue };
                assert_eq!(landed.slot.lease().len(), 64 * KIB);
                slots.push(landed.slot);
            }
        }
        assert_eq!(ALLOCATIONS.get(), before);
    }
}
