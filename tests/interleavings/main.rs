//! The executor's and the arena's own source files, compiled over [`loom`].
//!
//! Each test is run once for every way in which its threads can interleave, up to a number of
//! preemptions, and for every stale value that an ordering lets a load see. It fails on a data
//! race, a deadlock or a wrong result. `LOOM_MAX_PREEMPTIONS` sets that number for all of them.

mod executor;
mod memory;

use loom::{cell::UnsafeCell, model::Builder};

fn explore(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(test);
}

/// Plain memory that threads share. It panics on a write that is not ordered with every other access.
#[derive(Default)]
struct Plain {
    accesses: UnsafeCell<()>,
    /// The checker does not see this, so it orders nothing.
    writes: std::sync::Mutex<usize>,
}

// SAFETY: The cell holds no bytes, and only records who touched it.
#[expect(unsafe_code, reason = "the checker finds the races that the compiler would have")]
unsafe impl Sync for Plain {}

impl Plain {
    fn write(&self) {
        self.accesses.with_mut(|_| *self.writes.lock().unwrap() += 1);
    }

    /// How often it has been written.
    fn read(&self) -> usize {
        self.accesses.with(|_| *self.writes.lock().unwrap())
    }
}
