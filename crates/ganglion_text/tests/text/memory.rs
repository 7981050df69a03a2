//! A budget counts what a tokenizer says that it holds, and a multiple of its files while it loads.

#![expect(unsafe_code, reason = "the heap is measured by wrapping the allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ganglion_text::TextModel;
use serde_json::json;

use crate::fixtures::*;

thread_local! {
    /// The bytes that this thread has taken, and the most that it has had.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

#[global_allocator]
static MEASURED: Measured = Measured;

struct Measured;

fn count(change: isize) {
    let (held, peak) = HEAP.get();
    HEAP.set((held + change, peak.max(held + change)));
}

// SAFETY: The system's allocator does the work.
unsafe impl GlobalAlloc for Measured {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: The caller has met the same conditions.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: The caller has met the same conditions.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn a_quarter_of_a_million_tokens_take_what_is_counted_for_them() {
    let letters: Vec<_> = ('一'..).take(500).map(String::from).collect();
    let pairs = letters.iter().flat_map(|left| letters.iter().map(move |right| [left, right]));
    let merges: Vec<_> = pairs.map(|[left, right]| format!("{left} {right}")).collect();
    let controls = (0..2000).map(|number| format!("<reserved {number}>"));
    let merged = letters.iter().cloned().chain(merges.iter().map(|merge| merge.replace(' ', "")));
    let (tokens, types): (Vec<_>, Vec<_>) =
        controls.map(|text| (text, 3)).chain(merged.map(|text| (text, 1))).unzip();
    let keys = json!({
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": merges,
    });
    let files = files([("gguf_tokenizer.json", keys)]);

    HEAP.set((0, 0));
    let model = TextModel::from_files(&files).unwrap();
    let (held, peak) = HEAP.get();
    let counted = model.heap_bytes() as isize;
    assert_eq!(model.vocab_len(), 252_500);
    assert!((counted * 9 / 10..=counted).contains(&held), "{held} of {counted}");
    assert!(peak - held <= files["gguf_tokenizer.json"].len() as isize, "{peak} for {held}");
}
