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

use super::{WhileStreaming, relay::Node, wait::spin_lock};

/// A build pass that keeps the edges of the last build, if that had no run conditions but the
/// one on [`WhileStreaming`].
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
        let known = graph.system_sets.get_key(WhileStreaming.intern());
        let conditional = graph.systems.iter().any(|(.., conditions)| !conditions.is_empty())
            || graph
                .system_sets
                .iter()
                .any(|(set, _, conditions)| conditions.len() > usize::from(Some(set) == known));
        *spin_lock(&self.0) = (!conditional).then(|| dependencies.all_edges().collect());
        Ok(())
    }
}

/// Orders the systems of a built schedule, most urgent first. Those in [`WhileStreaming`] are left
/// out unless `streaming`.
///
/// Any two whose access conflicts are joined by a path. Returns `None` if the schedule needs what
/// only Bevy's executors can do: run conditions, commands, exclusive or non-send systems.
pub(super) fn nodes(schedule: &Schedule, edges: &Edges, streaming: bool) -> Option<Vec<Node>> {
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
    let dormant =
        schedule.graph().systems_in_set(WhileStreaming.intern()).ok().filter(|_| !streaming);
    let runs =
        |system: &usize| dormant.is_none_or(|dormant| !dormant.contains(&systems[*system].0));
    let mut order: Vec<usize> = (0..count).filter(runs).collect();

    // What comes after each system, by any path.
    let mut after = vec![0_u64; count];
    for (from, (key, system)) in systems.iter().enumerate().rev() {
        for (to, (later_key, later)) in systems.iter().enumerate().skip(from + 1) {
            if edges.contains(&(*key, *later_key)) || !system.access().is_compatible(later.access())
            {
                after[from] |= 1 << to | after[to];
            }
        }
    }
    // The fewest edges that keep that order among the systems that run.
    let (mut next, mut heights) = (vec![0_u64; count], vec![0; count]);
    for &from in order.iter().rev() {
        let mut left = after[from];
        for &to in &order {
            if left & 1 << to != 0 {
                next[from] |= 1 << to;
                left &= !after[to];
                heights[from] = heights[from].max(heights[to] + 1);
            }
        }
    }

    // The longest chain goes first, which starts the reads. Of equals, the one that waited for least.
    let before =
        |masks: &[u64], system: usize| masks.iter().filter(|&mask| mask & 1 << system != 0).count();
    order.sort_by_key(|&system| (Reverse(heights[system]), before(&after, system)));
    let node = |&system: &usize| Node {
        system,
        dependencies: before(&next, system) as u32,
        dependents: order
            .iter()
            .enumerate()
            .map(|(node, other)| (next[system] >> other & 1) << node)
            .sum(),
    };
    Some(order.iter().map(node).collect())
}
