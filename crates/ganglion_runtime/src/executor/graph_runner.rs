//! Runs a graph's nodes on the pool, each once its dependencies have finished.
//!
//! A thread that finishes a node goes straight on to the next, so a chain stays on one core. Only
//! where the graph forks are nodes offered to other threads.

use std::{
    array, iter,
    panic::{self, AssertUnwindSafe},
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed},
};

use super::{
    pool::Pool,
    sync::{AtomicBool, AtomicU32, AtomicU64},
};

/// A set of nodes is a bit mask, in which the lowest is the most urgent.
pub(super) const MAX_NODES: usize = u64::BITS as usize;

/// One system.
pub(super) struct Node {
    /// Its index in the schedule's systems.
    pub system: usize,
    /// How many nodes come directly before it.
    pub dependencies: u32,
    /// The nodes that come directly after it.
    pub dependents: u64,
}

/// The indices in a `set`, lowest first.
pub(super) fn members(mut set: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let first = set.trailing_zeros() as usize;
        set = without_first(set)?;
        Some(first)
    })
}

fn without_first(set: u64) -> Option<u64> {
    (set != 0).then(|| set & (set - 1))
}

/// Calls `work` once for each node, after all those before it have returned, and without allocating.
/// No call outlasts this one, even if another panics.
pub(super) fn run_graph(pool: &Pool, nodes: &[Node], work: impl Fn(&Node) + Sync) {
    let roots = (0..).zip(nodes).map(|(at, node)| u64::from(node.dependencies == 0) << at).sum();
    let run = Run {
        pool,
        nodes,
        work,
        waiting: &array::from_fn(|at| {
            AtomicU32::new(nodes.get(at).map_or(0, |it| it.dependencies))
        }),
        leaves: AtomicU32::new(nodes.iter().filter(|node| node.dependents == 0).count() as u32),
        panicked: AtomicBool::new(false),
    };
    pool.share_systems(
        &|offers| run.run_ready(0, offers),
        |offers| _ = run.run_ready(roots, offers),
        || run.leaves.load(Acquire) == 0 || run.panicked.load(Relaxed),
    );
}

struct Run<'a, F> {
    pool: &'a Pool,
    nodes: &'a [Node],
    work: F,
    /// How many of each node's dependencies have yet to finish.
    waiting: &'a [AtomicU32; MAX_NODES],
    /// How many nodes without dependents have yet to finish.
    leaves: AtomicU32,
    panicked: AtomicBool,
}

impl<F: Fn(&Node)> Run<'_, F> {
    /// Runs nodes, starting from those that are `ready`, until none is left to claim.
    /// Says if it ran any.
    fn run_ready(&self, mut ready: u64, offers: &AtomicU64) -> bool {
        let mut worked = false;
        while let Some(index) = self.claim(ready, offers) {
            let node = &self.nodes[index];
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| (self.work)(node))) {
                self.panicked.store(true, Relaxed);
                panic::resume_unwind(payload);
            }
            (worked, ready) = (true, self.finish(node));
        }
        worked
    }

    /// Takes the most urgent of the nodes on offer and those that are `ready`, and offers the rest.
    fn claim(&self, ready: u64, offers: &AtomicU64) -> Option<usize> {
        let keep = ready != 0 && ready.trailing_zeros() < offers.load(Relaxed).trailing_zeros();
        let rest = if keep { without_first(ready)? } else { ready };
        if rest != 0 {
            self.pool.offer(offers, rest);
        }
        let from =
            if keep { ready } else { offers.fetch_update(AcqRel, Acquire, without_first).ok()? };
        members(from).next()
    }

    /// Counts `node` as finished, and returns the nodes that were waiting for it alone.
    fn finish(&self, node: &Node) -> u64 {
        if node.dependents == 0 {
            self.leaves.fetch_sub(1, AcqRel);
        }
        let is_ready = |&next: &usize| {
            self.nodes[next].dependencies == 1 || self.waiting[next].fetch_sub(1, AcqRel) == 1
        };
        members(node.dependents).filter(is_ready).map(|next| 1 << next).sum()
    }
}
