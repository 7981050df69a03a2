//! Layers: the loop around the [`Layer`] schedule.

use std::sync::Arc;

use bevy_ecs::prelude::*;

use super::{Admitted, Drafter, Reply, Sequence, admit::end_requests};
use crate::{
    LiveStats,
    compute::Compute,
    error::Error,
    executor::{Workers, prepare},
    kv::KvCache,
    notices::Notices,
    request::Cancel,
    schedule::Layer,
    step::{Batch, Fault, Interrupt},
    weights::Model,
};

/// Runs each layer in turn. Between two, it ends the requests that were cancelled, and it empties
/// the batch if the step has been interrupted or is no longer worth finishing.
pub(crate) fn run_layers(
    world: &mut World,
    flags: &mut QueryState<&Cancel>,
    served: &mut QueryState<(&Sequence, &KvCache), With<Admitted>>,
) -> Result {
    let model = world.get::<Model>(world.resource::<Batch>().model);
    let layers = model.ok_or("the batch has no model")?.layers.len();
    let unread = |(sequence, kv): (&Sequence, &KvCache)| sequence.prompt.saturating_sub(kv.len());
    let runs = world.resource::<Batch>().runs.iter();
    let rows =
        runs.map(|run| served.get(world, run.sequence).map_or(0, unread).min(run.rows.len()));
    let rows: usize = rows.sum();
    let (unread, stats) =
        (served.iter(world).map(unread).sum::<usize>(), world.resource::<LiveStats>().clone());
    world.schedule_scope(Layer, |world, schedule| {
        prepare_layers(world, schedule)
            .unwrap_or_else(|error| world.resource::<Fault>().raise(error));
        let mut turn = world.resource::<Workers>().take_turn();
        for layer in world.resource::<Batch>().layer..layers {
            turn = turn.yield_if_due();
            let mut abandon = world.resource::<Interrupt>().is_raised();
            if flags.iter(world).any(Cancel::is_cancelled) {
                world.run_system_cached::<(), _, _>(end_requests)?;
                // Cancelled rows stay in the batch, unless restarting the step without them is faster.
                let (live, rows) = (live_rows(world), world.resource::<Batch>().rows());
                abandon |= (rows - live) * (layers - layer) > live * layer;
            }
            if abandon {
                world.resource_mut::<Batch>().runs.clear();
            }
            if abandon || world.resource::<Fault>().is_raised() {
                break;
            }
            world.resource_mut::<Batch>().layer = layer;
            schedule.run(world);
            stats.set_unread_tokens(unread - rows * (layer + 1) / layers);
            // An accelerator that fails abandons the step.
            if world.resource::<Batch>().runs.is_empty() {
                break;
            }
        }
        Ok(())
    })
}

/// Builds the [`Layer`] schedule if it has changed, and tells the user if it has to run serially.
pub(crate) fn prepare_layers(world: &mut World, schedule: &mut Schedule) -> Result<(), Error> {
    let pool = Arc::clone(&world.resource::<Compute>().pool);
    let notice = prepare(schedule, world, &pool)?;
    notice.into_iter().for_each(|line| world.resource::<Notices>().say(line));
    Ok(())
}

/// How many of the batch's rows are for a request that has not ended.
fn live_rows(world: &World) -> usize {
    let is_live = |sequence| {
        let request = world.get::<Drafter>(sequence).map_or(sequence, |drafter| drafter.target);
        world.get::<Reply>(request).is_some()
    };
    let runs = world.resource::<Batch>().runs.iter();
    runs.filter(|run| is_live(run.sequence)).map(|run| run.rows.len()).sum()
}
