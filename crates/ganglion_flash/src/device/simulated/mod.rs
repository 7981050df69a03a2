//! A device that is as slow as a [`FlashModel`] says.
//!
//! The real device reads the bytes at once. Each transfer is then held until the model's single queue
//! would have delivered it. The simulation cannot speed a read up: if the caller asks for a transfer
//! that is due and the real device has not finished it, it completes late and is counted.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Device, Transfer};
use crate::FlashModel;

/// A monotonic clock that can also sleep. Tests substitute a fake one.
pub(super) trait Clock: Send + Sync {
    fn now(&self) -> Duration;

    fn sleep(&self, duration: Duration);
}

impl Clock for Instant {
    fn now(&self) -> Duration {
        self.elapsed()
    }

    /// The system oversleeps by about as long as a small read takes, so the last 125 µs are spent
    /// yielding.
    fn sleep(&self, duration: Duration) {
        spin_sleep::sleep(duration);
    }
}

/// A transfer's place in the queue.
struct Turn {
    bytes: u64,
    /// When the read completes according to the model. Set by `flush`.
    due: Duration,
    /// The transfer, once the real device has finished it.
    finished: Option<Transfer>,
    late: bool,
}

pub(super) struct Simulated<C> {
    inner: Box<dyn Device>,
    model: FlashModel,
    clock: C,
    /// In order of submission. The first `started` have been flushed.
    turns: VecDeque<Turn>,
    started: usize,
    /// The ticket of the first turn.
    first_ticket: u64,
    /// When the model's queue will have served every flushed transfer.
    idle_at: Duration,
    late_reads: u64,
}

impl<C: Clock> Simulated<C> {
    pub fn new(inner: Box<dyn Device>, depth: usize, model: FlashModel, clock: C) -> Self {
        let (turns, idle_at) = (VecDeque::with_capacity(depth), Duration::ZERO);
        Self { inner, model, clock, turns, started: 0, first_ticket: 0, idle_at, late_reads: 0 }
    }

    fn hold(&mut self, transfer: Transfer) {
        let place = (transfer.ticket - self.first_ticket) as usize;
        self.turns[place].finished = Some(transfer);
    }

    fn release(&mut self) -> Option<Transfer> {
        let turn = self.turns.pop_front()?;
        self.started -= 1;
        self.first_ticket += 1;
        self.late_reads += u64::from(turn.late);
        turn.finished
    }
}

impl<C: Clock> Device for Simulated<C> {
    fn submit(&mut self, mut transfer: Transfer) {
        transfer.ticket = self.first_ticket + self.turns.len() as u64;
        let bytes = transfer.padded_len();
        self.turns.push_back(Turn { bytes, due: Duration::MAX, finished: None, late: false });
        self.inner.submit(transfer);
    }

    fn flush(&mut self) {
        if self.started < self.turns.len() {
            self.idle_at = self.idle_at.max(self.clock.now());
            for turn in self.turns.range_mut(self.started..) {
                self.idle_at = self.idle_at.saturating_add(self.model.service_time(turn.bytes));
                turn.due = self.idle_at.saturating_add(self.model.latency());
            }
            self.started = self.turns.len();
        }
        self.inner.flush();
    }

    fn poll(&mut self) -> Option<Transfer> {
        // Read the clock before polling, so that a transfer still unfinished after the poll really is late.
        let is_due = self.turns.front()?.due <= self.clock.now();
        while let Some(transfer) = self.inner.poll() {
            self.hold(transfer);
        }
        let first = self.turns.front_mut().filter(|_| is_due)?;
        if first.finished.is_none() {
            first.late = true;
            return None;
        }
        self.release()
    }

    fn wait(&mut self) -> Option<Transfer> {
        if let Some(transfer) = self.poll() {
            return Some(transfer);
        }
        while self.turns.front()?.finished.is_none() {
            let transfer = self.inner.wait()?;
            self.hold(transfer);
            self.turns[0].late = self.turns[0].due < self.clock.now();
        }
        self.clock.sleep(self.turns[0].due.saturating_sub(self.clock.now()));
        self.release()
    }

    fn late_reads(&self) -> u64 {
        self.late_reads
    }
}
