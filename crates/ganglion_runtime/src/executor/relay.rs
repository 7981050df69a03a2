//! Handing a graph's nodes from thread to thread.
//!
//! A thread that finishes a node goes straight on to the next, so a chain stays on one core. Only
//! where the graph forks are nodes offered to other threads.

use std::{
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed},
    thread,
};

use super::{
    pool::Pool,
    sync::{AtomicBool, AtomicU32, AtomicU64},
};

/// One system. Sets of nodes are bit masks.
pub(super) struct Node {
    /// Its index in the schedule's systems.
    pub system: usize,
    /// How many nodes come directly before it.
    pub dependencies: u32,
    /// The nodes that come directly after it.
    pub dependents: u64,
}

/// Runs graphs of up to some number of nodes, without allocating.
pub(super) struct Relay {
    /// How many of each node's dependencies have yet to finish in this run.
    waiting: Box<[AtomicU32]>,
}

impl Relay {
    pub fn new(nodes: usize) -> Self {
        Self { waiting: (0..nodes).map(|_| AtomicU32::new(0)).collect() }
    }

    /// Calls `work` once for each node, after all those before it have returned. No call outlasts
    /// this one, even if another panics.
    pub fn run(&mut self, pool: &Pool, nodes: &[Node], work: impl Fn(&Node) + Sync) {
        let mut roots = 0;
        for (index, (node, waiting)) in nodes.iter().zip(&self.waiting).enumerate() {
            waiting.store(node.dependencies, Relaxed);
            roots |= u64::from(node.dependencies == 0) << index;
        }
        let run = Run {
            pool,
            nodes,
            waiting: &self.waiting,
            work,
            ends: AtomicU32::new(nodes.iter().filter(|node| node.dependents == 0).count() as u32),
            panicked: AtomicBool::new(false),
        };
        pool.share_systems(
            &|offers| run.follow(0, offers),
            |offers| _ = run.follow(roots, offers),
            || run.ends.load(Acquire) == 0 || run.panicked.load(Relaxed),
        );
    }
}

struct Run<'a, F> {
    pool: &'a Pool,
    nodes: &'a [Node],
    waiting: &'a [AtomicU32],
    work: F,
    /// How many nodes without dependents have yet to finish.
    ends: AtomicU32,
    panicked: AtomicBool,
}

impl<F: Fn(&Node)> Run<'_, F> {
    /// Runs nodes, starting from those that are `ready`, until none is left to claim.
    /// Says if it ran any.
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
        (self.work)(node);
    }
}
