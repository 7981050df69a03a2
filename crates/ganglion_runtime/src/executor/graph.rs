//! Turns a built schedule into the graph that the pool runs, or says why it cannot.
//!
//! Systems are numbered in the schedule's topological order, and a set of them is a bit mask.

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

use super::{
    WhileStreaming,
    graph_runner::{MAX_NODES, Node, members},
    spin_lock,
};

type Systems<'a> = [(SystemKey, &'a SystemWithAccess)];

/// Captures the dependency graph, which Bevy shows to a build pass but not to an executor. It is a resource
/// only when the layer schedule is to run on the pool.
#[derive(Clone, Debug, Default, Resource)]
pub(super) struct DependencyPass(Arc<Mutex<LastBuild>>);

#[derive(Debug, Default)]
struct LastBuild {
    edges: HashSet<(SystemKey, SystemKey)>,
    /// A system or set with a run condition, other than the one on [`WhileStreaming`].
    conditional: Option<String>,
}

impl ScheduleBuildPass for DependencyPass {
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
        let edges = dependencies.all_edges().collect();
        *spin_lock(&self.0) = LastBuild { edges, conditional: find_conditional(graph) };
        Ok(())
    }
}

fn find_conditional(graph: &ScheduleGraph) -> Option<String> {
    if let Some((_, system, _)) = graph.systems.iter().find(|(.., it)| !it.is_empty()) {
        return Some(format!("the system `{}`", system.name()));
    }
    let known = graph.system_sets.get_key(WhileStreaming.intern());
    let mut sets = graph.system_sets.iter();
    let (set, ..) = sets.find(|(set, _, it)| it.len() > usize::from(Some(*set) == known))?;
    Some(format!("the set `{}`", graph.get_node_name(&NodeId::Set(set))))
}

impl DependencyPass {
    /// The graphs of a built `schedule`, without [`WhileStreaming`] and with it. Any two systems
    /// whose access conflicts are joined by a path. The error is a clause that says what only Bevy's
    /// executors can run.
    pub fn graphs(&self, schedule: &Schedule) -> Result<[Vec<Node>; 2], String> {
        let LastBuild { edges, conditional } = &*spin_lock(&self.0);
        if let Some(name) = conditional {
            return Err(format!("{name} has a run condition"));
        }
        let systems: Vec<_> =
            schedule.systems_with_access().map_err(|error| error.to_string())?.collect();
        check_can_run_in_parallel(&systems)?;
        let descendants = transitive_closure(&systems, edges);
        let streaming_only = schedule.graph().systems_in_set(WhileStreaming.intern()).ok();
        Ok([streaming_only, None].map(|skipped| {
            let running = mask(&systems, |(key, _)| skipped.is_none_or(|it| !it.contains(key)));
            let children = transitive_reduction(&descendants, running);
            nodes(&by_urgency(&children, &descendants, running), &children)
        }))
    }
}

/// A system with commands comes before the sync point that Bevy adds for it, and so is the one named.
fn check_can_run_in_parallel(systems: &Systems) -> Result<(), String> {
    for (_, system) in systems {
        let cause = match system {
            _ if system.access().is_exclusive() => "is exclusive",
            _ if system.has_deferred() => "has commands or other deferred buffers",
            _ if !system.is_send() => "is non-send",
            _ => continue,
        };
        return Err(format!("the system `{}` {cause}", system.name()));
    }
    match systems.len() {
        ..=MAX_NODES => Ok(()),
        count => Err(format!("it has {count} systems, which is more than {MAX_NODES}")),
    }
}

/// For each system, every system that must run after it, through any path of edges and access conflicts.
fn transitive_closure(systems: &Systems, edges: &HashSet<(SystemKey, SystemKey)>) -> Vec<u64> {
    let mut descendants = vec![0; systems.len()];
    for (from, (key, system)) in systems.iter().enumerate().rev() {
        for (to, (later_key, later)) in systems.iter().enumerate().skip(from + 1) {
            let conflicts = !system.access().is_compatible(later.access());
            if conflicts || edges.contains(&(*key, *later_key)) {
                descendants[from] |= 1 << to | descendants[to];
            }
        }
    }
    descendants
}

/// For each `running` system, the fewest edges that keep it before its `running` descendants.
fn transitive_reduction(descendants: &[u64], running: u64) -> Vec<u64> {
    let mut children = vec![0; descendants.len()];
    for system in members(running) {
        let all = descendants[system] & running;
        let indirect = members(all).fold(0, |union, it| union | descendants[it]);
        children[system] = all & !indirect;
    }
    children
}

/// The `running` systems, with the head of the longest chain first, since that starts the reads. Ties go to
/// the system with the fewest ancestors.
fn by_urgency(children: &[u64], descendants: &[u64], running: u64) -> Vec<usize> {
    let mut chain = vec![0; children.len()];
    for system in (0..children.len()).rev() {
        chain[system] = members(children[system]).map(|it| chain[it] + 1).max().unwrap_or(0);
    }
    let mut order: Vec<_> = members(running).collect();
    order.sort_by_key(|&system| (Reverse(chain[system]), in_degree(descendants, system)));
    order
}

/// A node for each system of `order`, with its edges renumbered by place in that order.
fn nodes(order: &[usize], children: &[u64]) -> Vec<Node> {
    let node = |&system: &usize| Node {
        system,
        dependencies: in_degree(children, system),
        dependents: mask(order, |other| children[system] & 1 << other != 0),
    };
    order.iter().map(node).collect()
}

/// How many of the `sets` have `system`.
fn in_degree(sets: &[u64], system: usize) -> u32 {
    mask(sets, |set| set & 1 << system != 0).count_ones()
}

/// The indices of the `items` that pass `test`.
fn mask<T>(items: &[T], test: impl Fn(&T) -> bool) -> u64 {
    items.iter().enumerate().map(|(index, item)| u64::from(test(item)) << index).sum()
}
