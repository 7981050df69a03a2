//! Running a schedule's branches side by side on the [`Pool`].
//!
//! A thread that finishes a system goes straight on to the next, so a chain stays on one core.
//! Only where the graph forks are systems offered to other threads.

#![expect(unsafe_code, reason = "systems with compatible access share the world")]

use std::{
    mem,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU32, AtomicU64,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
    thread,
};

use bevy_ecs::{
    error::{ErrorContext, ErrorHandler},
    prelude::*,
    schedule::{
        FixedBitSet, SingleThreadedExecutor, SystemExecutor, SystemSchedule, SystemWithAccess,
    },
    system::RunSystemError,
    world::unsafe_world_cell::UnsafeWorldCell,
};

use super::{Pool, Streaming, graph::Node};

pub(super) struct PoolExecutor {
    pool: Arc<Pool>,
    /// The nodes while not [`Streaming`], and while so. Empty if the schedule is not the build that
    /// these were made from.
    graphs: [Vec<Node>; 2],
    /// How many of each node's dependencies have yet to finish in this run.
    waiting: Vec<AtomicU32>,
    initialized: bool,
    fallback: SingleThreadedExecutor,
}

impl PoolExecutor {
    /// An executor for the build that `graphs` came from, which must be the next one that it is given.
    pub fn new(pool: Arc<Pool>, graphs: [Vec<Node>; 2]) -> Self {
        let waiting = graphs[1].iter().map(|_| AtomicU32::new(0)).collect();
        Self { pool, graphs, waiting, initialized: false, fallback: SingleThreadedExecutor::new() }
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
        let mut roots = 0;
        for (index, (node, waiting)) in nodes.iter().zip(&mut self.waiting).enumerate() {
            *waiting.get_mut() = node.dependencies;
            roots |= u64::from(node.dependencies == 0) << index;
        }
        let run = Run {
            pool: &self.pool,
            nodes,
            waiting: &self.waiting,
            // SAFETY: the systems are only run, never replaced.
            systems: Systems(unsafe { schedule.systems_mut() }.as_mut_ptr()),
            world: world.as_unsafe_world_cell(),
            on_error,
            ends: AtomicU32::new(nodes.iter().filter(|node| node.dependents == 0).count() as u32),
            panicked: AtomicBool::new(false),
        };
        self.pool.share_systems(
            &|offers| run.follow(0, offers),
            |offers| _ = run.follow(roots, offers),
            || run.ends.load(Acquire) == 0 || run.panicked.load(Relaxed),
        );
    }

    fn set_apply_final_deferred(&mut self, value: bool) {
        self.fallback.set_apply_final_deferred(value);
    }
}

struct Systems(*mut SystemWithAccess);

// SAFETY: systems are `Send`, and each is reached by the one thread that claimed its node.
unsafe impl Sync for Systems {}

struct Run<'a> {
    pool: &'a Pool,
    nodes: &'a [Node],
    waiting: &'a [AtomicU32],
    systems: Systems,
    world: UnsafeWorldCell<'a>,
    on_error: ErrorHandler,
    /// How many nodes without dependents have yet to finish.
    ends: AtomicU32,
    panicked: AtomicBool,
}

impl Run<'_> {
    /// Runs systems, starting from the `ready` nodes, until none is left to claim. Says if it ran any.
    fn follow(&self, mut ready: u64, offers: &AtomicU64) -> bool {
        let mut worked = false;
        while let Some(index) = self.claim(ready, offers) {
            let node = &self.nodes[index];
            self.run(node);
            (worked, ready) = (true, 0);
            let mut dependents = node.dependents;
            if dependents == 0 {
                self.ends.fetch_sub(1, AcqRel);
            }
            while dependents != 0 {
                let next = dependents.trailing_zeros() as usize;
                dependents &= dependents - 1;
                let only = self.nodes[next].dependencies == 1;
                ready |= u64::from(only || self.waiting[next].fetch_sub(1, AcqRel) == 1) << next;
            }
        }
        worked
    }

    /// Takes the most urgent of the nodes on offer and those that are `ready`, and offers the rest.
    fn claim(&self, ready: u64, offers: &AtomicU64) -> Option<usize> {
        let keep = ready != 0 && ready.trailing_zeros() < offers.load(Relaxed).trailing_zeros();
        let rest = if keep { ready & (ready - 1) } else { ready };
        if rest != 0 {
            self.pool.offer(offers, rest);
        }
        let take_first = |offers: u64| (offers != 0).then(|| offers & (offers - 1));
        let from =
            if keep { ready } else { offers.fetch_update(AcqRel, Acquire, take_first).ok()? };
        Some(from.trailing_zeros() as usize)
    }

    fn run(&self, node: &Node) {
        struct Alarm<'a>(&'a AtomicBool);

        impl Drop for Alarm<'_> {
            fn drop(&mut self) {
                if thread::panicking() {
                    self.0.store(true, Relaxed);
                }
            }
        }

        let _alarm = Alarm(&self.panicked);
        // SAFETY: the nodes index this build's systems, and each is claimed once in a run.
        let system = unsafe { &mut *self.systems.0.add(node.system) };
        // SAFETY: the system is `Send` and not exclusive. Any other that conflicts with it is joined
        // to it by a path, so has finished or cannot yet start. The schedule has initialized it on
        // this world, which the run borrows exclusively.
        if let Err(RunSystemError::Failed(error)) = unsafe { system.run_unsafe((), self.world) } {
            (self.on_error)(
                error,
                ErrorContext::System { name: system.name(), last_run: system.get_last_run() },
            );
        }
    }
}
