//! Handing a reply's tool calls to the app.

use std::{collections::HashMap, sync::Arc};

use bevy_ecs::prelude::*;

use super::ReplyState;
use crate::{Prompt, ToolCall, ToolCalled};

/// The tools that are systems, by name. Each gives the prompt with a call's result, unless that
/// conversation does not offer the tool.
#[derive(Resource, Default)]
pub struct ToolSystems(pub HashMap<String, ToolSystem>);

type ToolSystem = Arc<dyn Fn(&mut World, Entity, &ToolCall) -> Option<Prompt> + Send + Sync>;

/// Runs each call that the app has not heard of, or else triggers [`ToolCalled`] for it.
///
/// Each call has had its full effect before the next. If one asks for a restore, the remaining calls
/// wait for its outcome, since they belong to a history that may be replaced.
pub fn announce_calls(world: &mut World, entity: Entity) {
    while let Some(mut state) = world.get_mut::<ReplyState>(entity)
        && !state.files.is_restoring()
        && let Some(call) = state.bypass_change_detection().unannounced.pop_front()
    {
        let system = world.resource::<ToolSystems>().0.get(&call.name).cloned();
        match system.and_then(|run| run(world, entity, &call)) {
            Some(result) => world.trigger(result),
            None => world.trigger(ToolCalled { entity, call }),
        }
        world.flush();
    }
}
