//! Running a schedule's branches side by side on the [`Pool`].

#![expect(unsafe_code, reason = "systems with compatible access share the world")]

use std::{mem, sync::Arc};

use bevy_ecs::{
    error::{ErrorContext, ErrorHandler},
    prelude::*,
    schedule::{
        FixedBitSet, SingleThreadedExecutor, SystemExecutor, SystemSchedule, SystemWithAccess,
    },
    system::RunSystemError,
    world::unsafe_world_cell::UnsafeWorldCell,
};

use super::{
    Pool, Streaming,
    graph_runner::{Node, run_graph},
};

pub(super) struct PoolExecutor {
    pool: Arc<Pool>,
    /// The nodes while not [`Streaming`], and while so. Empty if the schedule must run serially,
    /// or is not the build that these were made from.
    graphs: [Vec<Node>; 2],
    initialized: bool,
    fallback: SingleThreadedExecutor,
}

impl PoolExecutor {
    /// An executor for the build that `graphs` came from, which must be the next one that it is given.
    pub fn new(pool: Arc<Pool>, graphs: [Vec<Node>; 2]) -> Self {
        Self { pool, graphs, initialized: false, fallback: SingleThreadedExecutor::new() }
    }
}

impl SystemExecutor for PoolExecutor {
    fn init(&mut self, schedule: &SystemSchedule) {
        if mem::replace(&mut self.initialized, true) {
            self.graphs = Default::default();
        }
        self.fallback.init(schedule);
    }

    fn run(
        &mut self,
        schedule: &mut SystemSchedule,
        world: &mut World,
        skip: Option<&FixedBitSet>,
        on_error: ErrorHandler,
    ) {
        let nodes = &self.graphs[usize::from(world.resource::<Streaming>().0)];
        if nodes.is_empty() || skip.is_some() {
            return self.fallback.run(schedule, world, skip, on_error);
        }
        // SAFETY: the systems are only run, never replaced.
        let systems = Systems(unsafe { schedule.systems_mut() }.as_mut_ptr());
        let world = world.as_unsafe_world_cell();
        run_graph(&self.pool, nodes, |node| {
            // SAFETY: `init` drops the graphs of any other build, so the node is one of these
            // systems. `run_graph` runs it once, and after every node with a path to it, and any two
            // that conflict have such a path. The schedule has initialized it on this world, which
            // is borrowed exclusively, and no graph is made if one is exclusive or not `Send`.
            unsafe { systems.run(node.system, world, on_error) };
        });
    }

    fn set_apply_final_deferred(&mut self, value: bool) {
        self.fallback.set_apply_final_deferred(value);
    }
}

struct Systems(*mut SystemWithAccess);

// SAFETY: systems are `Send`, and each is reached by the one thread that claimed its node.
unsafe impl Sync for Systems {}

impl Systems {
    /// # Safety
    ///
    /// There is a system at `index`, which was initialized on `world` and may run on this thread.
    /// Nothing else is using it, or any part of the world in a way that conflicts with it.
    unsafe fn run(&self, index: usize, world: UnsafeWorldCell, on_error: ErrorHandler) {
        // SAFETY: the caller vouches that the system exists, and is this thread's alone.
        let system = unsafe { &mut *self.0.add(index) };
        // SAFETY: the caller vouches for its access to the world.
        if let Err(RunSystemError::Failed(error)) = unsafe { system.run_unsafe((), world) } {
            on_error(
                error,
                ErrorContext::System { name: system.name(), last_run: system.get_last_run() },
            );
        }
    }
}
