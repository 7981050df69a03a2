//! Handing a reply's tool calls to the app.

use std::collections::HashMap;

use bevy_ecs::prelude::*;

use super::ReplyState;
use crate::{ToolCall, ToolCalled};

/// The tools that are systems, by name.
#[derive(Resource, Default)]
pub struct ToolSystems(pub HashMap<String, ToolSystem>);

/// Runs a call and sends its result, or returns false if that conversation does not offer the tool.
type ToolSystem = Box<dyn FnMut(&mut World, Entity, &ToolCall) -> bool + Send + Sync>;

/// Runs each call that the app has not heard of, or else triggers [`ToolCalled`] for it.
///
/// Each call has had its full effect before the next. If one asks for a restore, the remaining calls
/// wait for its outcome, since they belong to a history that may be replaced.
pub fn announce_calls(world: &mut World, entity: Entity) {
    while let Some(mut state) = world.get_mut::<ReplyState>(entity)
        && state.restores.is_empty()
        && let Some(call) = state.bypass_change_detection().unannounced.pop_front()
    {
        let mut tool = world.resource_mut::<ToolSystems>().0.remove_entry(&call.name);
        let has_run = tool.as_mut().is_some_and(|(_, run)| run(world, entity, &call));
        world.resource_mut::<ToolSystems>().0.extend(tool);
        if !has_run {
            world.trigger(ToolCalled { entity, call });
        }
        world.flush();
    }
}
