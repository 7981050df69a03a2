//! Who owns which memory, and for how long.

use ganglion_flash::{Arena, Flash, Lease, Options, Pages, Slot, page_size};

use crate::support::{Fixture, MIB};

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(Arena, Flash, Lease, Pages, Slot)>();
};

fn address(slot: &Slot) -> usize {
    slot.bytes().as_ptr().addr()
}

#[test]
fn released_ranges_join_and_serve_any_size() {
    let page = page_size();
    let arena = Arena::default();
    let (one, two) = (arena.slot(1).unwrap(), arena.slot(page + 1).unwrap());
    assert_eq!((one.capacity(), two.capacity()), (page, 2 * page));
    let base = address(&one);
    assert_eq!(address(&two), base + page);
    // Windows gets no huge pages to be aligned for.
    assert!(cfg!(windows) || base.is_multiple_of(2 * MIB));

    let (three, _last) = (arena.slot(page).unwrap(), arena.slot(page).unwrap());
    drop((one, three));
    let too_large = arena.slot(2 * page).unwrap();
    assert_eq!(address(&too_large), base + 5 * page);
    drop(two);
    let (most, rest) = (arena.slot(3 * page).unwrap(), arena.slot(page).unwrap());
    assert_eq!((address(&most), address(&rest)), (base, base + 3 * page));
    assert_eq!(arena.live_bytes(), 7 * page);
}

#[test]
fn impossible_sizes_are_errors() {
    for bytes in [usize::MAX, usize::MAX - 4 * MIB] {
        assert!(Pages::new(bytes).is_err());
        assert!(Arena::default().slot(bytes).is_none());
    }
}

#[test]
fn a_lease_keeps_its_bytes_after_the_slot_and_the_arena_are_gone() {
    let fixture = Fixture::new(10_000);
    let slot = fixture.fetch(&mut fixture.open(Options::default()), 5, 9000);
    assert!(!slot.is_leased());
    let lease = slot.lease();
    assert!(slot.is_leased());

    let capacity = slot.capacity();
    drop(slot);
    assert_eq!(fixture.arena.live_bytes(), capacity);
    drop(fixture.arena);
    assert_eq!(*lease, fixture.bytes[5..9005]);
}

#[test]
fn pages_start_as_aligned_zeros_and_populating_changes_nothing() {
    for len in [0, 1, 4096, 2 * MIB + 5] {
        let mut pages = Pages::new(len).unwrap();
        assert_eq!(pages.as_ptr().addr() % page_size(), 0);
        assert!(*pages == vec![0; len]);
        pages.fill(7);
        pages.pieces().for_each(|piece| pages.populate(piece));
        assert!(*pages == vec![7; len]);
    }
}
