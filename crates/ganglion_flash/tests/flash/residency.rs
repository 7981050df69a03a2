//! What is resident, by the kernel's own account.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ganglion_flash::{Arena, Options, Pages, Slot, page_size};

use crate::support::{Fixture, KIB, MIB, skip};

const SLOT: usize = 832 * KIB;
const REGION: usize = 64 * MIB;

fn resident_bytes(start: *const u8, len: usize) -> usize {
    let mut entries = vec![0; len.div_ceil(page_size()) * 8];
    let first = start.addr() / page_size() * 8;
    File::open("/proc/self/pagemap").unwrap().read_exact_at(&mut entries, first as u64).unwrap();
    // A page that the kernel is moving shows as swapped, in the second bit.
    let present = |entry: &&[u8; 8]| u64::from_ne_bytes(**entry) >> 62 != 0;
    entries.as_chunks().0.iter().filter(present).count() * page_size()
}

/// Whether a fault or `khugepaged` may put a huge page at `address`.
fn may_be_huge(address: *const u8) -> bool {
    let holds_address = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let bound = |hex| usize::from_str_radix(hex, 16).ok();
        Some((bound(start)?..bound(end)?).contains(&address.addr()))
    };
    let areas = fs::read_to_string("/proc/self/smaps").unwrap();
    let mut area = areas.lines().skip_while(|line| holds_address(line) != Some(true));
    let flags = area.find(|line| line.starts_with("VmFlags:")).unwrap();
    assert_ne!(flags.contains(" hg"), flags.contains(" nh"), "left to the system: {flags}");
    flags.contains(" hg")
}

fn has_huge_pages() -> bool {
    Path::new("/sys/kernel/mm/transparent_hugepage").exists()
}

#[test]
fn resident_memory_follows_the_live_slots() {
    let fixture = Fixture::new(SLOT);
    let mut flash = fixture.open(Options::default());
    let mut slots: Vec<Slot> = (0..20).map(|_| fixture.fetch(&mut flash, 0, SLOT)).collect();
    let base = slots[0].bytes().as_ptr();
    let check = |slots: &[Slot]| {
        let (live, resident) = (slots.len() * SLOT, resident_bytes(base, REGION));
        assert!((live..=live + Arena::SLACK_BYTES).contains(&resident), "{resident} for {live}");
        assert!(slots.iter().all(|slot| slot.bytes() == fixture.bytes));
    };
    check(&slots);

    slots = slots.into_iter().step_by(3).collect();
    check(&slots);
    // The first keeps the region mapped.
    slots.truncate(1);
    check(&slots);
    for _ in 0..6 {
        slots.push(fixture.fetch(&mut flash, 0, SLOT));
        check(&slots);
    }
}

#[test]
fn a_closing_arena_keeps_the_pages_of_dropped_slots_for_their_region_to_return() {
    let arena = Arena::default();
    let new = || arena.slot(SLOT).unwrap().into_memory().unwrap();
    let (mut first, mut last) = (new(), new());
    first.fill(1);
    last.fill(2);
    let start = first.as_ptr();
    arena.close();
    drop(first);
    assert_eq!(resident_bytes(start, SLOT), SLOT);
    assert!(last.iter().all(|&byte| byte == 2));
    drop(last);
    assert_eq!(arena.live_bytes(), 0);
}

#[test]
fn mixed_sizes_come_and_go_within_the_slack_and_never_overlap() {
    let arena = Arena::default();
    let first = arena.slot(1).unwrap();
    let mut buffers = Vec::new();
    for step in 0..400_usize {
        // At most 8 of under 4 MiB, which one region holds wherever they lie.
        let bytes = [48 * KIB, 3 * MIB + 64 * KIB, SLOT, 2 * MIB, 1200 * KIB][step * step / 7 % 5];
        let mut buffer = arena.slot(bytes).unwrap().into_memory().unwrap();
        buffer.iter_mut().step_by(page_size()).for_each(|byte| *byte = step as u8);
        buffers.push((buffer, step as u8));
        while buffers.len() > 7 - step % 11 / 10 * 5 {
            let (buffer, value) = buffers.swap_remove(step * 5 / 3 % buffers.len());
            assert!(buffer.iter().step_by(page_size()).all(|&byte| byte == value));
        }
        let resident = resident_bytes(first.bytes().as_ptr(), REGION);
        assert!(resident <= arena.live_bytes() + Arena::SLACK_BYTES, "in step {step}");
    }
}

#[test]
fn only_the_newest_region_has_slack() {
    let (arena, len) = (Arena::default(), 15 * MIB + 64 * KIB);
    let take = || arena.slot(len).unwrap().into_memory().unwrap();
    let mut buffers = [(); 4].map(|()| take());
    buffers[3][len - 1] = 1;
    let end = buffers[3].as_ptr_range().end;
    let _in_another_region = take();
    assert_eq!(resident_bytes(end, REGION - 4 * len), 0);
    assert!(!has_huge_pages() || !may_be_huge(end));
}

#[test]
fn a_slot_costs_nothing_until_it_is_read_into() {
    let slot = Arena::default().slot(SLOT).unwrap();
    assert_eq!(resident_bytes(slot.bytes().as_ptr(), SLOT), 0);
}

#[test]
fn a_block_may_be_huge_only_while_it_has_no_hole() {
    if !has_huge_pages() {
        return skip("transparent huge pages");
    }
    let arena = Arena::default();
    let mut slots: Vec<Slot> = (0..7).map(|_| arena.slot(SLOT).unwrap()).collect();
    let base = slots[0].bytes().as_ptr();
    let blocks = || [0, 1, 2, 3].map(|block| may_be_huge(base.wrapping_add(block * 2 * MIB)));
    assert_eq!(blocks(), [true, true, true, false]);

    // The third slot straddles the first two blocks.
    slots.drain(1..3);
    assert_eq!(blocks(), [false, false, true, false]);
    slots.extend(arena.slot(SLOT));
    assert_eq!(blocks(), [false, false, true, false]);
    slots.extend(arena.slot(SLOT));
    assert_eq!(blocks(), [true, true, true, false]);
}

#[test]
fn a_slot_with_its_own_mapping_is_huge_only_where_that_fits() {
    if !has_huge_pages() {
        return skip("transparent huge pages");
    }
    let buffer = Arena::default().slot(71 * MIB).unwrap().into_memory().unwrap();
    assert!(may_be_huge(&buffer[69 * MIB]) && !may_be_huge(&buffer[70 * MIB]));
}

#[test]
fn pages_are_resident_once_populated_and_huge_only_where_that_fits() {
    let len = 2 * MIB + page_size();
    let pages = Pages::new(len).unwrap();
    assert_eq!(resident_bytes(pages.as_ptr(), len), 0);
    pages.pieces().for_each(|piece| pages.populate(piece));
    assert_eq!(resident_bytes(pages.as_ptr(), len), len);
    if !has_huge_pages() {
        return skip("transparent huge pages");
    }
    assert!(may_be_huge(&pages[0]) && !may_be_huge(&pages[2 * MIB]));
}
