//! The arena's address space, by the kernel's own account. That is of the whole process, so this
//! test has one to itself.

#![cfg(target_os = "linux")]

use std::fs;

use ganglion_flash::{Arena, Slot, page_size};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const BUDGET: usize = 1 << 30;

fn mapped_bytes() -> usize {
    let pages = fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').next().unwrap().parse::<usize>().unwrap() * page_size()
}

#[test]
fn address_space_stays_near_the_peak_of_live_bytes_while_sizes_replace_one_another() {
    let (arena, before) = (Arena::default(), mapped_bytes());
    // Knuth's linear congruential generator, from MMIX.
    let mut state = 1_u64;
    let mut below = |bound: usize| {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound
    };
    let sizes: Vec<_> = (0..36).map(|it| ((32 * KIB) << (it % 7)) + it / 7 * 16 * KIB).collect();

    // It starts with the sizes mixed, so that dropping one leaves holes between the others.
    let mut slots: Vec<Slot> = Vec::new();
    while arena.live_bytes() + 3 * MIB < BUDGET {
        slots.push(arena.slot(sizes[below(sizes.len())]).unwrap());
    }
    let mut peak = 0;
    for _ in 0..120 {
        let (dropped, size) = (slots[below(slots.len())].capacity(), sizes[below(sizes.len())]);
        slots.retain(|slot| slot.capacity() != dropped);
        while arena.live_bytes() + size <= BUDGET {
            slots.push(arena.slot(size).unwrap());
        }
        peak = peak.max(mapped_bytes() - before);
    }
    // Slots never move, so a hole that is too small for the new size waits for a smaller one.
    assert!((BUDGET..BUDGET * 4 / 3).contains(&peak), "{} MiB", peak / MIB);

    // The allowances are for this test's own heap, and for aligning a mapping.
    slots.clear();
    assert!(mapped_bytes() < before + 8 * MIB);
    let large = arena.slot(100 * MIB).unwrap();
    assert!((100 * MIB..110 * MIB).contains(&(mapped_bytes() - before)));
    drop(large);
    assert!(mapped_bytes() < before + 8 * MIB);

    // What is expected comes in one piece, and anything more as it is asked for.
    let arena = Arena::expecting(200 * MIB);
    slots.push(arena.slot(MIB).unwrap());
    assert!((200 * MIB..210 * MIB).contains(&(mapped_bytes() - before)));
    slots.extend((0..200).map(|_| arena.slot(MIB).unwrap()));
    assert!((264 * MIB..276 * MIB).contains(&(mapped_bytes() - before)));
    slots.clear();
    assert!(mapped_bytes() < before + 8 * MIB);
}
