//! Backoff for waits that are usually short: spin, then yield, then sleep.

use std::{sync::TryLockError, time::Duration};

use super::sync::{Instant, Mutex, MutexGuard, SPINS, sleep, spin_loop, yield_now};

/// Longer than the gap between two steps.
const YIELD_FOR: Duration = Duration::from_millis(2);
const BRIEF_SLEEP: Duration = Duration::from_micros(50);

/// One wait, which spins at first, then yields its core, and at last sleeps.
#[derive(Default)]
pub(super) struct Backoff {
    spins: u32,
    yielding_since: Option<Instant>,
}

impl Backoff {
    /// Pauses for a moment. Returns false once it would be better to block.
    pub fn snooze(&mut self) -> bool {
        if self.spins < SPINS {
            self.spins += 1;
            spin_loop();
            return true;
        }
        yield_now();
        self.yielding_since.get_or_insert_with(Instant::now).elapsed() < YIELD_FOR
    }

    /// Pauses, for a wait that has nothing to block on.
    pub fn snooze_or_sleep(&mut self) {
        if !self.snooze() {
            sleep_briefly();
        }
    }
}

pub(super) fn sleep_briefly() {
    sleep(BRIEF_SLEEP);
}

/// Locks a mutex that is only ever held briefly, without going to sleep on it.
///
/// Poison is ignored: the panic behind it is on its way to the thread that steps the engine.
pub(crate) fn spin_lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let mut backoff = Backoff::default();
    loop {
        match mutex.try_lock() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => backoff.snooze_or_sleep(),
        }
    }
}
