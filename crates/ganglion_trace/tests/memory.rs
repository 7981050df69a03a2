//! The recorder and the recording writer keep to their memory, and allocate nothing as they go.

#![expect(unsafe_code, reason = "counting allocations takes a global allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io;
use std::time::Duration;

use ganglion_trace::recording::*;
use ganglion_trace::*;

thread_local! {
    /// This thread's allocations, its bytes now, and its bytes at their peak.
    static HEAP: Cell<(usize, isize, isize)> = const { Cell::new((0, 0, 0)) };
}

struct Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = layout.size().cast_signed();
        HEAP.with(|heap| {
            heap.update(|(count, now, peak)| (count + 1, now + size, peak.max(now + size)));
        });
        // SAFETY: the caller keeps the contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let size = layout.size().cast_signed();
        HEAP.with(|heap| heap.update(|(count, now, peak)| (count, now - size, peak)));
        // SAFETY: the caller keeps the contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations(work: impl FnOnce()) -> usize {
    let before = HEAP.get().0;
    work();
    HEAP.get().0 - before
}

fn peak_bytes(work: impl FnOnce()) -> usize {
    HEAP.set((0, 0, 0));
    work();
    HEAP.get().2.cast_unsigned()
}

fn decode(recorder: &Recorder, tokens: usize) {
    for _ in 0..tokens {
        recorder.step(Phase::Decode, 1);
        for layer in 0..48 {
            let _queue = queue_span!(recorder, "dense", "dense compute", layer = layer);
            drop(stall!(recorder, "demand read"));
            let read = recorder.flash_span("read", recorder.now(), recorder.now(), []);
            (0..40).for_each(|_| drop(span!(recorder, "cluster", layer = layer).follows(read)));
            recorder.cluster_use(layer, layer, ClusterUse::Prefetched);
        }
        recorder.counter("hits", 0.5);
        recorder.token(0, " word", Duration::from_millis(9));
    }
}

#[test]
fn a_recorder_and_its_exports_keep_to_the_capacity() {
    for capacity in [256 << 10, 1 << 20, 4 << 20] {
        let peak = peak_bytes(|| {
            let recorder = Recorder::new(capacity);
            recorder.set_grid(48, 4096);
            (0..100).for_each(|key| recorder.describe(&key.to_string(), "x".repeat(1000)));
            decode(&recorder, 60);
            (0..40_000).for_each(|_| recorder.token(0, "a long token", Duration::ZERO));
            assert!(recorder.dropped() > 0);
            #[cfg(feature = "figures")]
            recorder.write_html(io::sink()).unwrap();
            recorder.write_chrome(io::sink()).unwrap();
        });
        assert!((capacity / 4 * 3..=capacity).contains(&peak), "{peak} of {capacity}");
    }
}

#[test]
fn recording_a_trace_allocates_nothing() {
    for recorder in [Recorder::off(), Recorder::new(1 << 20)] {
        recorder.set_grid(48, 48);
        decode(&recorder, 1);
        assert_eq!(allocations(|| decode(&recorder, 20)), 0);
    }
}

#[test]
fn a_recording_streams_without_allocating() {
    let folder = tempfile::tempdir().unwrap();
    let layers =
        vec![LayerShape { experts: 1, bundle_bytes: 2, gate_bytes: 1, ..Default::default() }];
    let clusters =
        vec![ClusterShape { bytes: 128, slot_bytes: 128, neurons: 64, ..Default::default() }];
    let (read_rates, inputs) = (vec![(4096, 1 << 30)], [0.5; 4096]);
    let geometry = Geometry { hidden: 4096, layers, clusters, read_rates, ..Geometry::default() };
    let (row, choice) =
        (Row { sequence: 0, position: 0, token: None }, Choice { row: 0, expert: 0, weight: 1.0 });
    let peak = peak_bytes(|| {
        let mut writer =
            RecordingWriter::create(folder.path().join("run"), &geometry, None).unwrap();
        let step = |_| {
            writer.begin_step(&[row], true, None, Some(0.5)).unwrap();
            writer.layer(&[choice], &[], &[], &inputs).unwrap();
            writer.neurons(&[3], &[1]).unwrap();
        };
        assert_eq!(allocations(|| (0..200).for_each(step)), 0);
        let _: &(dyn Send + Sync) = &writer;
        writer.finish().unwrap();
    });
    assert!(folder.path().join("run").metadata().unwrap().len() > 200 * 4 * 4096);
    // The rest is for the page cache.
    assert!(peak < RecordingWriter::MEMORY_BYTES / 4, "{peak}");
}
