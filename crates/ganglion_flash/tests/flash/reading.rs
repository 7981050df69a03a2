//! The right bytes arrive, or an error does.

use std::io::{ErrorKind, Seek, Write};
use std::time::Duration;

use ganglion_flash::{DirectReader, Flash, Options, Part, Read, measure, slot_bytes};

use crate::support::{Fixture, KIB, MIB, skip};

#[test]
fn reads_give_the_files_bytes_at_any_alignment_of_window_and_offset() {
    let fixture = Fixture::new(100_003);
    for options in fixture.every_way() {
        for start in [0, 4, 4095, 4096, 12_289] {
            let window = &fixture.bytes[start..];
            let (offset, len) = (start as u64, window.len() as u64);
            let mut flash = Flash::open(&fixture.file, offset, len, options.clone()).unwrap();
            let tail = [(window.len() - 1, 1), (window.len(), 0), (0, window.len())];
            for (offset, len) in
                [(0, 0), (0, 1), (0, 4096), (4095, 2), (8192, 9000)].into_iter().chain(tail)
            {
                let slot = fixture.fetch(&mut flash, offset, len);
                assert!(
                    slot.bytes() == &window[offset..][..len],
                    "{options:?} {start} {offset} {len}"
                );
            }
        }
    }
}

#[test]
fn a_read_too_long_for_one_call_lands_once_and_whole() {
    let fixture = Fixture::new(35 * MIB);
    for options in fixture.every_way() {
        let mut flash = fixture.open(options);
        flash.submit(fixture.read(&flash, 7, 34 * MIB)).unwrap();
        flash.flush();
        let landed = std::iter::repeat_with(|| flash.poll()).flatten().next().unwrap();
        assert!(landed.slot.bytes() == &fixture.bytes[7..][..34 * MIB]);
        assert!(flash.wait().is_none());
        assert_eq!(flash.bytes_read(), (34 * MIB + 4096) as u64);
    }
}

#[test]
fn a_gather_lands_once_with_each_part_in_its_place_or_with_the_first_error() {
    let fixture = Fixture::new(100_003);
    let part = |offset, len, at| Part { offset, len, at };
    let parts = [part(70_001, 9000, 0), part(3, 1, 20_480), part(99_000, 1000, 28_672)];
    // With a depth of one, the parts take turns.
    for (options, depth) in fixture.every_way().into_iter().zip([1, 2, 64].into_iter().cycle()) {
        let mut flash =
            Flash::open(&fixture.file, 3, 100_000, Options { depth, ..options }).unwrap();
        flash.gather(7, fixture.arena.slot(parts[2].room().end).unwrap(), parts.into_iter());
        let mut landed = flash.wait().unwrap();
        assert!(landed.id == 7 && landed.result.is_ok() && flash.wait().is_none());
        let memory = landed.slot.rewrite(0);
        for Part { offset, len, at } in parts {
            assert!(
                memory[at + flash.lead(offset)..][..len]
                    == fixture.bytes[3 + offset as usize..][..len]
            );
        }

        fixture.file.set_len(90_000).unwrap();
        flash.gather(8, landed.slot, parts.into_iter());
        assert_eq!(flash.wait().unwrap().result.unwrap_err().kind(), ErrorKind::UnexpectedEof);
        assert_eq!(flash.in_flight(), 0);
        (&fixture.file).rewind().and_then(|()| (&fixture.file).write_all(&fixture.bytes)).unwrap();
    }
}

#[test]
fn only_an_unaligned_window_needs_a_larger_slot() {
    let fixture = Fixture::new(MIB);
    let open = |start| Flash::open(&fixture.file, start, 4096, Options::default()).unwrap();
    assert_eq!(slot_bytes(832 * KIB), 832 * KIB);
    assert_eq!(open(8192).slot_bytes(832 * KIB), 832 * KIB);
    assert_eq!(open(4).slot_bytes(832 * KIB), 832 * KIB + ganglion_flash::page_size());
}

#[test]
fn a_window_past_the_end_of_the_file_is_refused_as_truncated() {
    let fixture = Fixture::new(5000);
    for (offset, len) in [(0, 5001), (5001, 0), (u64::MAX, u64::MAX)] {
        let error = Flash::open(&fixture.file, offset, len, Options::default()).unwrap_err();
        assert!(error.to_string().contains("truncated"), "{error}");
    }
}

#[test]
fn a_file_cut_short_after_opening_fails_that_read_and_not_the_next() {
    for options in Fixture::new(1).every_way() {
        for cut in [10_000, 8192, 100] {
            let fixture = Fixture::new(64 * KIB);
            let mut flash = fixture.open(options.clone());
            let slot = fixture.fetch(&mut flash, 4096, 16 * KIB);
            fixture.file.set_len(cut).unwrap();

            flash.submit(Read { id: 1, offset: 4096, len: 16 * KIB, slot }).unwrap();
            let landed = flash.wait().unwrap();
            let error = landed.result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
            assert!(error.to_string().contains("truncated"), "{error}");
            assert!(landed.slot.bytes().is_empty());
            assert_eq!(fixture.fetch(&mut flash, 0, 100).bytes(), &fixture.bytes[..100]);
        }
    }
}

#[test]
fn measuring_gives_a_rate_and_leaves_nothing_in_flight() {
    let fixture = Fixture::new(MIB + 1);
    for options in fixture.every_way() {
        let mut flash = fixture.open(Options { depth: 2, ..options });
        let rate = measure(&mut flash, 64 * KIB, 8, Duration::from_millis(2)).unwrap();
        assert!(rate.is_finite() && rate > 0.0);
        assert!(flash.bytes_read() >= 4 * 64 * KIB as u64);
        assert_eq!(flash.in_flight(), 0);
        assert!(measure(&mut flash, 2 * MIB, 1, Duration::ZERO).is_err());
    }
}

#[test]
fn a_direct_reader_gives_any_range_and_ends_with_the_file() {
    let (len, fixture) = (3 * MIB + 5, Fixture::new(3 * MIB + 5));
    if !fixture.has_direct_io() {
        return skip("direct I/O");
    }
    for range in [0..0, 0..44, 4095..4097, 7..2 * MIB + 9, MIB..len, len - 3..len + MIB] {
        let reader = DirectReader::new(&fixture.file, range.start as u64..range.end as u64);
        let mut bytes = Vec::new();
        std::io::copy(&mut reader.unwrap(), &mut bytes).unwrap();
        assert!(bytes == fixture.bytes[range.start..range.end.min(len)], "{range:?}");
    }
}

#[test]
fn a_file_that_cannot_be_opened_again_is_read() {
    // It has no name on Unix, and is not shared on Windows.
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(b"some bytes").unwrap();
    let mut flash = Flash::open(&file, 0, 10, Options::default()).unwrap();
    let slot = ganglion_flash::Arena::default().slot(flash.slot_bytes(10)).unwrap();
    flash.submit(ganglion_flash::Read { id: 0, offset: 5, len: 5, slot }).unwrap();
    flash.flush();
    let landed = flash.wait().unwrap();
    landed.result.unwrap();
    assert_eq!(landed.slot.bytes(), b"bytes");
}
