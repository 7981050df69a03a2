//! How long a processor has worked.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bevy_ecs::prelude::*;

use crate::weights::Placement;

/// Nanoseconds, for each [`Placement`]. Clones share them, so systems that run side by side can add
/// to them. The resource is the CPU's.
#[derive(Clone, Debug, Default, Resource)]
pub(crate) struct BusyTime(Arc<[AtomicU64; 2]>);

impl BusyTime {
    pub fn of(&self, queue: Placement) -> Duration {
        Duration::from_nanos(self.0[queue as usize].load(Relaxed))
    }

    pub fn add(&self, queue: Placement, time: Duration) {
        self.0[queue as usize].fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// Does some `work`, and adds its time.
    pub fn time(&self, queue: Placement, work: impl FnOnce()) {
        let started = Instant::now();
        work();
        self.add(queue, started.elapsed());
    }
}
