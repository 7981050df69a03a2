//! Several windows read as one.

use ganglion_flash::{ALIGN, Flash, Options, Read, slot_bytes};

use crate::support::{Fixture, KIB, MIB};

/// Reads each range through a slot that has `margin` to spare, and compares it with the files.
fn check(cuts: &[(usize, usize)], reads: &[(usize, usize)], margin: usize) {
    let fixtures = [Fixture::new(4 * MIB), Fixture::new(4 * MIB + 1)];
    let windows = || cuts.iter().zip(fixtures.iter().cycle());
    let joined = windows().map(|(&(at, len), fixture)| &fixture.bytes[at..][..len]);
    let joined = joined.collect::<Vec<_>>().concat();
    for options in fixtures[0].every_way() {
        let files = windows().map(|(&(at, len), fixture)| (&fixture.file, at as u64, len as u64));
        let mut flash = Flash::open_windows(files, options.clone()).unwrap();
        assert_eq!(flash.window_len(), joined.len() as u64);
        assert_eq!(flash.is_direct(), fixtures[0].open(options.clone()).is_direct());
        for batch in reads.chunks(flash.depth()) {
            for (id, &(offset, len)) in (0..).zip(batch) {
                let slot = fixtures[0].arena.slot(slot_bytes(len + margin)).unwrap();
                flash.submit(Read { id, offset: offset as u64, len, slot }).unwrap();
            }
            while let Some(landed) = flash.wait() {
                landed.result.unwrap();
                let (offset, len) = batch[landed.id as usize];
                let right = landed.slot.bytes() == &joined[offset..][..len];
                assert!(right, "{len} bytes at {offset} of {cuts:?} with {options:?}");
            }
        }
    }
}

/// Every range between two of `points`.
fn ranges(points: &[usize]) -> Vec<(usize, usize)> {
    let from = |&start: &usize| {
        points.iter().filter_map(move |end| Some((start, end.checked_sub(start)?)))
    };
    points.iter().flat_map(from).collect()
}

#[test]
fn aligned_windows_need_no_larger_slot_for_a_read_that_spans_them() {
    let cuts = [(40 * KIB, 8 * KIB), (4 * KIB, 4 * KIB), (100 * KIB, 9001)];
    let blocks = [0, 4 * KIB, 8 * KIB, 12 * KIB, 16 * KIB, 12 * KIB + 9001];
    let reads = ranges(&blocks).into_iter().filter(|(offset, _)| offset % ALIGN == 0);
    check(&cuts, &reads.collect::<Vec<_>>(), 0);
    check(&cuts, &ranges(&[1, 8191, 8193, 12_289, 21_000]), ALIGN);
}

#[test]
fn a_block_to_spare_is_enough_for_any_read_over_any_windows() {
    let points = [0, 1, 4095, 4096, 8191, 8192, 8193, 12_288, 12_289, 16_384, 20_479, 20_480];
    for cuts in [
        [(4, 8192), (20_479, 4096), (40_961, 8192)],
        [(4095, 8192), (16_384, 4096), (45_055, 8192)],
        [(0, 8193), (16_384, 0), (40_960, 12_287)],
        [(4095, 1), (20_479, 2), (40_963, 20_477)],
    ] {
        check(&cuts, &ranges(&points), ALIGN);
    }
}

#[test]
fn a_read_of_many_pieces_spans_skewed_windows() {
    let cuts = [(13, MIB + 8192), (MIB + 4092, 2 * MIB + 4096), (3 * MIB - 4, MIB)];
    check(&cuts, &[(0, 4 * MIB + 12_288), (4096, 4 * MIB)], ALIGN);
}

#[test]
fn a_slot_of_the_size_asked_for_suits_every_window() {
    let fixture = Fixture::new(MIB);
    let slot = |second| {
        let windows = [(&fixture.file, 0, 1 << 18), (&fixture.file, second, 1 << 18)];
        Flash::open_windows(windows, Options::default()).unwrap().slot_bytes(64 * KIB)
    };
    assert_eq!([slot(8192), slot(4)], [64 * KIB, 64 * KIB + ganglion_flash::page_size()]);
}

#[test]
fn a_window_that_its_file_lacks_is_named() {
    let (first, second) = (Fixture::new(8192), Fixture::new(8192));
    let open = || {
        Flash::open_windows([(&first.file, 0, 8192), (&second.file, 0, 8192)], Options::default())
    };
    let mut flash = open().unwrap();
    second.file.set_len(5000).unwrap();
    flash.submit(first.read(&flash, 0, 16_384)).unwrap();
    for error in [flash.wait().unwrap().result.unwrap_err(), open().unwrap_err()] {
        assert!(error.to_string().contains("part 2 is truncated"), "{error}");
    }
    assert!(Flash::open_windows([], Options::default()).is_err());
}
