//! A picture of a schedule, as the pool's executor runs it.

use std::fmt::Write;

use bevy_ecs::prelude::*;

use super::{graph::DependencyPass, graph_runner::members};

/// A Mermaid flowchart of a built `schedule`, with an arrow wherever one system waits for another.
/// The rounded systems are skipped while the whole model is in memory.
pub(crate) fn diagram(schedule: &Schedule, world: &World) -> Option<String> {
    let [resident, all] = world.get_resource::<DependencyPass>()?.graphs(schedule).ok()?;
    let name = |name: String| name.rsplit("::").next().unwrap_or_default().to_owned();
    let names: Vec<_> =
        schedule.systems().ok()?.map(|(_, system)| name(system.name().to_string())).collect();
    let mut text = String::from("flowchart TD\n");
    for node in &all {
        let name = &names[node.system];
        if resident.iter().all(|other| other.system != node.system) {
            _ = writeln!(text, "    {name}([{name}])");
        }
        for next in members(node.dependents) {
            _ = writeln!(text, "    {name} --> {}", names[all[next].system]);
        }
    }
    Some(text)
}
