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

/// What `work` returns, and the most that it had of the heap.
pub fn with_peak<T>(work: impl FnOnce() -> T) -> (T, usize) {
    HEAP.set((0, 0));
    (work(), HEAP.get().1 as usize)
}

fn a_quarter_of_a_million_tokens() -> Files {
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
    files([("gguf_tokenizer.json", keys)])
}

#[test]
fn a_quarter_of_a_million_tokens_take_what_is_counted_for_them() {
    let files = a_quarter_of_a_million_tokens();
    HEAP.set((0, 0));
    let model = TextModel::from_files(&files).unwrap();
    let (held, peak) = HEAP.get();
    let counted = model.heap_bytes() as isize;
    assert_eq!(model.vocab_len(), 252_500);
    assert!((counted * 9 / 10..=counted).contains(&held), "{held} of {counted}");
    assert!(peak - held <= files["gguf_tokenizer.json"].len() as isize, "{peak} for {held}");
}

#[cfg(feature = "grammar")]
#[test]
fn an_index_of_them_takes_what_is_counted_for_it() {
    use ganglion_text::TokenIndex;

    let model = TextModel::from_files(&a_quarter_of_a_million_tokens()).unwrap();
    HEAP.set((0, 0));
    let index = TokenIndex::new(&model);
    let (counted, (held, peak)) = (index.heap_bytes() as isize, HEAP.get());
    assert!(peak <= TokenIndex::peak_bytes(&model) as isize, "{peak}");
    assert!((counted * 9 / 10..=counted).contains(&held), "{held} of {counted}");
}

#[cfg(feature = "grammar")]
#[test]
fn a_matcher_takes_no_more_than_is_counted_for_it_as_it_grows() {
    use ganglion_text::{Grammar, Matcher, TokenIndex};

    let model = gguf_model("gpt-2", &json!({}));
    let (index, field) = (TokenIndex::new(&model), |number| format!("field {number}"));
    let typed = (0..200).map(|number| (field(number), json!({"type": "string", "maxLength": 40})));
    let wide = json!({"properties": typed.collect::<serde_json::Map<_, _>>()});
    let cases = [
        (json!({}), "[".to_owned() + &r#"{"a": [1, null]}, "#.repeat(200)),
        (json!({"maxLength": 500}), format!("\"{}", "word ".repeat(60))),
        (json!({"format": "uri"}), r#""scheme:some/path?with=query"#.to_owned()),
        (wide, r#"{"field 3": "one", "field 150": "two", "other": 3"#.to_owned()),
    ];
    for (schema, reply) in cases {
        for length in [0, reply.len()] {
            let grammar = Grammar::json_schema(&schema).unwrap();
            let mut matcher = Matcher::new(&grammar, &model).unwrap();
            for token in model.encode_raw(&reply[..length]).unwrap() {
                matcher.allowed(&index, true).unwrap();
                matcher.advance(&model, token).unwrap();
            }
            let (counted, held) = (matcher.heap_bytes() as isize, size_of_dropped(matcher));
            assert!((counted / 10..=counted).contains(&held), "{held} of {counted}: {reply:.20}");
        }
    }
}

/// This also sees what another thread allocated.
#[cfg(feature = "grammar")]
fn size_of_dropped<T>(value: T) -> isize {
    HEAP.set((0, 0));
    drop(value);
    -HEAP.get().0
}
