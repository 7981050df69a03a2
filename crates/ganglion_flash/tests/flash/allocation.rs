//! The layer loop allocates nothing, so neither may the calls that it makes. What a slot
//! allocates is known to the budget.

#![expect(unsafe_code, reason = "allocations are counted by wrapping the allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ganglion_flash::{Arena, Flash, Options, Read};

use crate::support::{Fixture, KIB, MIB, simulated};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
thread_local!(static HEAP_BYTES: Cell<usize> = const { Cell::new(0) });

#[global_allocator]
static COUNTING: Counting = Counting;

struct Counting;

// SAFETY: Every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP_BYTES.set(HEAP_BYTES.get().wrapping_add(layout.size()));
        // SAFETY: The contract is the caller's own.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.set(HEAP_BYTES.get().wrapping_sub(layout.size()));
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

#[test]
fn a_slot_and_the_hole_beside_it_take_about_the_heap_that_is_declared() {
    let (arena, mut slots) = (Arena::default(), Vec::with_capacity(4000));
    let before = HEAP_BYTES.get();
    slots.extend((0..4000).map(|_| arena.slot(16 * KIB)));
    slots.iter_mut().step_by(2).for_each(|slot| *slot = None);
    let each = HEAP_BYTES.get().wrapping_sub(before) / 2000;
    assert!((Arena::SLOT_RECORD_BYTES / 2..=Arena::SLOT_RECORD_BYTES).contains(&each), "{each}");
}
