//! Waiting for what is probably about to happen, without starving anyone if it is not.

use std::{sync::TryLockError, time::Duration};

use super::sync::{Instant, Mutex, MutexGuard, SPINS, sleep, spin_loop, yield_now};

/// Longer than the gap between two steps.
const YIELD_FOR: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(50);

/// The state of one wait.
#[derive(Default)]
pub(crate) struct Patience {
    spins: u32,
    yielding_since: Option<Instant>,
}

impl Patience {
    /// Pauses for a moment. Returns false once it would be better to block.
    pub fn wait(&mut self) -> bool {
        if self.spins < SPINS {
            self.spins += 1;
            spin_loop();
            return true;
        }
        yield_now();
        self.yielding_since.get_or_insert_with(Instant::now).elapsed() < YIELD_FOR
    }

    /// Pauses, for a wait that has nothing to block on.
    pub fn wait_or_nap(&mut self) {
        if !self.wait() {
            nap();
        }
    }
}

/// Gives up the core for a moment.
pub(crate) fn nap() {
    sleep(NAP);
}

/// Locks a mutex that is only ever held briefly, without going to sleep on it.
///
/// Poison is ignored: the panic behind it is on its way to the thread that steps the engine.
pub(crate) fn spin_lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let mut patience = Patience::default();
    loop {
        match mutex.try_lock() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => patience.wait_or_nap(),
        }
    }
}
