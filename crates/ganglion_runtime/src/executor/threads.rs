//! The threads behind a [`Pool`], each on the cores that were chosen for it.

use bevy_tasks::TaskPoolBuilder;
use ganglion_plan::Placement;

use super::Pool;

impl Pool {
    /// A pool that makes `threads` in all, the caller included.
    #[cfg(test)]
    pub fn new(threads: usize) -> Self {
        Self::placed(&Placement::anywhere(threads))
    }

    /// A pool with a thread for each of the placement's. The caller is the first, and stays on its
    /// cores for good.
    pub fn placed(placement: &Placement) -> Self {
        let speeds: Vec<_> = placement.threads().iter().map(|class| class.speed).collect();
        let pool = Self::start(&speeds, |workers| {
            if workers.is_empty() {
                return None;
            }
            let threads = TaskPoolBuilder::new()
                .num_threads(workers.len())
                .thread_name("ganglion worker".into())
                .build();
            for worker in workers {
                let pin_to_cores = placement.seat(worker.index);
                let task = async move {
                    pin_to_cores();
                    worker.serve();
                };
                threads.spawn(task).detach();
            }
            Some(threads)
        });
        // Last, since a worker that cannot be pinned would keep the cores that it was spawned on.
        placement.seat(0)();
        pool
    }
}
