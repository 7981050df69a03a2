//! A schedule's edges, which Bevy shows to a build pass but not to an executor.

use std::{
    cmp::Reverse,
    collections::HashSet,
    iter,
    sync::{Arc, Mutex},
};

use bevy_ecs::{
    prelude::*,
    schedule::{
        FlattenedDependencies, NodeId, ScheduleBuildError, ScheduleBuildPass, ScheduleGraph,
        SystemKey, SystemSetKey, SystemWithAccess, graph::DiGraph,
    },
};
use bevy_platform::hash::FixedHasher;
use indexmap::IndexSet;

use super::wait::spin_lock;

/// A build pass that keeps the edges of the last build, if that had no run conditions.
#[derive(Clone, Debug, Default)]
pub(super) struct Edges(Arc<Mutex<Option<HashSet<(SystemKey, SystemKey)>>>>);

impl ScheduleBuildPass for Edges {
    type EdgeOptions = Self;

    fn add_dependency(&mut self, _: NodeId, _: NodeId, _: Option<&Self>) {}

    fn collapse_set(
        &mut self,
        _: SystemSetKey,
        _: &IndexSet<SystemKey, FixedHasher>,
        _: &DiGraph<NodeId>,
    ) -> impl Iterator<Item = (NodeId, NodeId)> {
        iter::empty()
    }

    fn build(
        &mut self,
        _: &mut World,
        graph: &mut ScheduleGraph,
        dependencies: FlattenedDependencies,
    ) -> Result<(), ScheduleBuildError> {
        let conditional = graph.systems.iter().any(|(.., conditions)| !conditions.is_empty())
            || graph.system_sets.iter().any(|(.., conditions)| !conditions.is_empty());
        *spin_lock(&self.0) = (!conditional).then(|| dependencies.all_edges().collect());
        Ok(())
    }
}

/// One system. Sets of nodes are bit masks.
pub(super) struct Node {
    /// Its index in the schedule's systems.
    pub system: usize,
    /// How many nodes come directly before it.
    pub dependencies: u32,
    /// The nodes that come directly after it.
    pub dependents: u64,
}

/// Orders the systems of a built schedule, most urgent first.
///
/// Any two whose access conflicts are joined by a path. Returns `None` if the schedule needs what
/// only Bevy's executors can do: run conditions, commands, exclusive or non-send systems.
pub(super) fn nodes(schedule: &Schedule, edges: &Edges) -> Option<Vec<Node>> {
    let edges = spin_lock(&edges.0).clone()?;
    // In topological order.
    let systems: Vec<(SystemKey, &SystemWithAccess)> =
        schedule.systems_with_access().ok()?.collect();
    let plain = |system: &SystemWithAccess| {
        system.is_send() && !system.has_deferred() && !system.access().is_exclusive()
    };
    let count = systems.len();
    if count > u64::BITS as usize || !systems.iter().all(|(_, system)| plain(system)) {
        return None;
    }

    let (mut direct, mut reachable, mut heights) =
        (vec![0_u64; count], vec![0_u64; count], vec![0; count]);
    for (from, (key, system)) in systems.iter().enumerate().rev() {
        for (to, (later_key, later)) in systems.iter().enumerate().skip(from + 1) {
            let ordered = edges.contains(&(*key, *later_key))
                || !system.access().is_compatible(later.access());
            if ordered && reachable[from] & 1 << to == 0 {
                direct[from] |= 1 << to;
                reachable[from] |= 1 << to | reachable[to];
                heights[from] = heights[from].max(heights[to] + 1);
            }
        }
    }

    // The longest chain goes first, which starts the reads. Of equals, the one that waited for least.
    let before =
        |masks: &[u64], system: usize| masks.iter().filter(|&mask| mask & 1 << system != 0).count();
    let mut order: Vec<usize> = (0..count).collect();
    order.sort_by_key(|&system| (Reverse(heights[system]), before(&reachable, system)));
    let node = |&system: &usize| Node {
        system,
        dependencies: before(&direct, system) as u32,
        dependents: order
            .iter()
            .enumerate()
            .map(|(node, other)| (direct[system] >> other & 1) << node)
            .sum(),
    };
    Some(order.iter().map(node).collect())
}
