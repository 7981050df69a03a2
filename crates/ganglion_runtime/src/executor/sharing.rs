//! Several runtimes on one pool of workers.
//!
//! A [`Pool`] runs one schedule at a time, since two models computing at once would only compete for the same
//! cores. Each takes a [`Turn`] for its layers, first come first served.

use std::{
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant},
};

use bevy_ecs::prelude::*;
use ganglion_plan::Placement;
use ganglion_trace::Recorder;

use super::Pool;

/// How long a turn lasts while another runtime waits. A handover wakes a thread and flushes the CPU's caches,
/// which is too costly to do for every layer of a small model.
const TIME_SLICE: Duration = Duration::from_millis(10);

/// A thread pool that is shared by every runtime that is given a clone of this. The threads exit when the
/// last of those runtimes is dropped.
#[derive(Clone, Debug, Default, Resource)]
pub struct Workers(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    /// There is one, unless the runtimes' plans ask for different threads.
    pools: Mutex<Vec<(Placement, Weak<Pool>)>>,
    tickets: Mutex<Tickets>,
    turn_ended: Condvar,
}

/// A ticket lock, which is fair where a mutex would go straight back to its last holder.
#[derive(Debug, Default)]
struct Tickets {
    issued: u64,
    served: u64,
}

/// The sole right to run a schedule on the [`Workers`].
pub(crate) struct Turn {
    workers: Workers,
    since: Instant,
}

impl Workers {
    /// A pool for `placement`, of which the caller is the first thread. A pool writes to one trace,
    /// so a runtime that has a `recorder` gets its own.
    pub(crate) fn pool(&self, placement: &Placement, recorder: &Recorder) -> Arc<Pool> {
        let start = || {
            let mut pool = Pool::placed(placement);
            pool.recorder = recorder.clone();
            Arc::new(pool)
        };
        if recorder.is_on() {
            return start();
        }
        let mut pools = lock(&self.0.pools);
        pools.retain(|(_, pool)| pool.strong_count() > 0);
        let running =
            pools.iter().filter(|(own, _)| own == placement).find_map(|it| it.1.upgrade());
        running.inspect(|_| placement.seat(0)()).unwrap_or_else(|| {
            let pool = start();
            pools.push((placement.clone(), Arc::downgrade(&pool)));
            pool
        })
    }

    /// Blocks until all earlier callers have had their turns.
    pub(crate) fn take_turn(&self) -> Turn {
        let mut tickets = lock(&self.0.tickets);
        let own = tickets.issued;
        tickets.issued += 1;
        drop(self.0.turn_ended.wait_while(tickets, |tickets| tickets.served != own));
        Turn { workers: self.clone(), since: Instant::now() }
    }
}

impl Turn {
    /// Goes to the back of the line if its time slice is over.
    pub fn yield_if_due(self) -> Self {
        if self.since.elapsed() < TIME_SLICE {
            return self;
        }
        let workers = self.workers.clone();
        drop(self);
        workers.take_turn()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut tickets = lock(&self.workers.0.tickets);
        tickets.served += 1;
        if tickets.issued > tickets.served {
            self.workers.0.turn_ended.notify_all();
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
