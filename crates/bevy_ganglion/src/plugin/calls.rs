//! Telling the app of tool calls.

use bevy_ecs::prelude::*;

use super::{ReplyState, ToolCalled};

/// Triggers [`ToolCalled`] for each call that the app has not heard of.
///
/// Each call's observers have had their full effect before the next. If one asks for a restore, the
/// remaining calls wait for its outcome, since they belong to a history that may be replaced.
pub(super) fn announce_calls(world: &mut World, entity: Entity) {
    while let Some(mut state) = world.get_mut::<ReplyState>(entity)
        && state.restores.is_empty()
        && let Some(call) = state.bypass_change_detection().unannounced.pop_front()
    {
        world.trigger(ToolCalled { entity, call });
        world.flush();
    }
}
