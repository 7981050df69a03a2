//! The arena, its slots and their leases.

#[path = "../../../crates/ganglion_flash/src/memory/arena.rs"]
#[expect(dead_code, reason = "nothing here is resident")]
mod arena;
#[path = "../../../crates/ganglion_flash/src/memory/free_list.rs"]
mod free_list;
#[path = "../../../crates/ganglion_flash/src/memory/regions.rs"]
mod regions;
#[path = "../../../crates/ganglion_flash/src/memory/slot.rs"]
#[expect(dead_code, reason = "nothing here is used as plain memory")]
mod slot;

mod mapping;

use arena::Arena;
use loom::{sync, thread};
use mapping::{PAGES, page};
use slot::Slot;

use crate::explore;

const HUGE_PAGE: usize = 2;
const REGION: usize = PAGES;

/// Writes `value` to a slot as a read from flash would, unless it is leased.
fn fill(slot: Slot, value: u8) -> Result<Slot, Slot> {
    let mut buffer = slot.into_buffer()?;
    page(&buffer).write();
    buffer.fill(value);
    Ok(buffer.into_slot(0..1))
}

fn filled(arena: &Arena, value: u8) -> Slot {
    fill(arena.slot(1).unwrap(), value).unwrap()
}

fn assert_holds(bytes: &[u8], value: u8) {
    page(bytes).read();
    assert_eq!(bytes, [value]);
}

/// Has another thread read a lease of `slot`, and drop it.
fn lend(slot: &Slot, value: u8) -> thread::JoinHandle<()> {
    let lease = slot.lease();
    thread::spawn(move || assert_holds(&lease, value))
}

#[test]
fn a_slot_is_written_only_after_every_lease_has_been_read() {
    explore(4, || {
        let slot = filled(&Arena::default(), 1);
        let readers = [lend(&slot, 1), lend(&slot, 1)];
        thread::yield_now();
        let outcome = fill(slot, 2);
        readers.into_iter().for_each(|reader| reader.join().unwrap());
        assert_holds(outcome.or_else(|slot| fill(slot, 2)).unwrap().bytes(), 2);
    });
}

#[test]
fn a_range_is_discarded_and_reused_only_after_its_last_reader() {
    explore(4, || {
        let arena = Arena::default();
        let slot = filled(&arena, 1);
        let readers = [lend(&slot, 1), lend(&slot, 1)];
        drop(slot);
        let next = filled(&arena, 2);
        readers.into_iter().for_each(|reader| reader.join().unwrap());
        assert_holds(next.bytes(), 2);
        assert_eq!(arena.live_bytes(), 1);
    });
}

#[test]
fn threads_that_take_and_release_slots_never_share_one() {
    explore(3, || {
        let arena = Arena::default();
        let threads = [1, 2].map(|value| {
            let arena = arena.clone();
            thread::spawn(move || {
                (0..2).for_each(|_| assert_holds(filled(&arena, value).bytes(), value));
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(arena.live_bytes(), 0);
    });
}
