//! A model's files are listed, for the check of an output's path, in little memory.

#![expect(unsafe_code, reason = "measuring the heap takes a global allocator")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    fs,
};

use ganglion_model::{Output, ParseLimit, Source};

thread_local! {
    /// This thread's bytes now, and at their peak.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (now, peak) = HEAP.get();
        let now = now + layout.size().cast_signed();
        HEAP.set((now, peak.max(now)));
        // SAFETY: the caller keeps the contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let (now, peak) = HEAP.get();
        HEAP.set((now - layout.size().cast_signed(), peak));
        // SAFETY: the caller keeps the contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn an_index_that_is_too_large_for_the_budget_still_protects_its_shards_and_is_not_held() {
    let folder = tempfile::tempdir().unwrap();
    let tensors: String = (0..50_000).map(|it| format!(r#""tensor.{it}": "first", "#)).collect();
    let long = "x".repeat(2 << 20);
    let index = format!(r#"{{"weight_map": {{{tensors}"{long}": "{long}", "z": "last"}}}}"#);
    fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    // Nothing in its name or its content shows that this is a model's.
    let shard = folder.path().join("last");
    fs::write(&shard, "text").unwrap();

    for limit in [ParseLimit::NONE, ParseLimit { budget: 0, reserved: 0 }] {
        HEAP.set((0, 0));
        let source = Source::open(folder.path()).unwrap().parse_within(limit);
        let refusal = source.check_output(Output::Text, &shard).unwrap_err().to_string();
        assert!(refusal.contains("also in use here"), "{refusal}");
        source.check_output(Output::Text, &folder.path().join("other")).unwrap();
        assert!(HEAP.get().1 < 1 << 20, "{} bytes", HEAP.get().1);
    }
}
