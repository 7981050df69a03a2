//! Layers: the loop around the [`Layer`] schedule.

use std::sync::Arc;

use bevy_ecs::prelude::*;

use crate::{
    Cancel, Layer,
    executor::prepare,
    world::{Batch, Compute, CurrentLayer, Drafter, Fault, LayerId, Model},
};

/// Runs each layer in turn. If every sequence is cancelled on the way, it empties the batch.
pub(crate) fn run_layers(world: &mut World) -> Result {
    let layers = world
        .get::<Model>(world.resource::<Batch>().model)
        .ok_or("the batch has no model")?
        .layers
        .len();
    let pool = Arc::clone(&world.resource::<Compute>().pool);
    world.schedule_scope(Layer, |world, schedule| {
        if let Err(error) = prepare(schedule, world, &pool) {
            world.resource::<Fault>().raise(error);
        }
        for layer in (0..layers).map(LayerId) {
            let cancelled = |sequence| {
                let owner =
                    world.get::<Drafter>(sequence).map_or(sequence, |drafter| drafter.target);
                world.get::<Cancel>(owner).is_some_and(Cancel::is_cancelled)
            };
            if world.resource::<Batch>().runs.iter().all(|run| cancelled(run.sequence)) {
                return world.resource_mut::<Batch>().runs.clear();
            }
            if world.resource::<Fault>().is_raised() {
                return;
            }
            world.resource_mut::<CurrentLayer>().0 = layer;
            schedule.run(world);
        }
    });
    Ok(())
}
