//! The compiler of grammars keeps to the memory that it is allowed. It runs on a thread of its own,
//! so these tests count the whole process's heap, and take turns.

mod costly;
#[path = "../text/fixtures.rs"]
#[expect(dead_code, reason = "one model is enough here")]
mod fixtures;
mod generated;

use std::sync::{Mutex, MutexGuard, PoisonError};

use ganglion_text::{Grammar, GrammarError};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Compiles `grammar` in ever more memory up to `most`, and checks that each try keeps to its own.
fn compile_measured(name: &str, grammar: &Grammar, most: usize) -> Result<usize, GrammarError> {
    Grammar::in_least_memory(most, |allowed| {
        let before = HEAP.current_usage();
        HEAP.reset_peak_usage();
        let outcome = grammar.validate_within(allowed);
        let peak = HEAP.peak_usage().saturating_sub(before);
        assert!(peak <= allowed, "{name} took {peak} bytes of {allowed}");
        outcome
    })
}
