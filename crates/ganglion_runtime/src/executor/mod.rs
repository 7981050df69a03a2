//! What runs a layer's systems, and the threads that it runs them on.
//!
//! Bevy's multi-threaded executor parks its threads between systems, which costs more than a small
//! model's whole layer. The default here keeps a private pool of workers close at hand instead.

mod board;
mod diagram;
mod graph;
mod parallel;
mod pool;
mod relay;
mod sharing;
mod sync;
#[cfg(test)]
mod tests;
mod threads;
mod wait;

use std::sync::Arc;

use bevy_ecs::{
    prelude::*,
    schedule::{MultiThreadedExecutor, SingleThreadedExecutor},
};
pub(crate) use diagram::diagram;
pub(crate) use pool::Pool;
pub(crate) use wait::spin_lock;

use crate::Error;

/// What runs the [`Layer`](crate::Layer) schedule. Kernels use the engine's workers under each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Executor {
    /// The engine's own workers. A schedule with run conditions, commands, or exclusive or
    /// non-send systems is still run correctly, but one system at a time.
    #[default]
    Pool,
    /// Bevy's single-threaded executor.
    SingleThreaded,
    /// Bevy's multi-threaded executor, which uses the global compute pool and sets it up if need be.
    MultiThreaded,
}

/// Whether some cluster is outside the hot segments.
#[derive(Default, Resource)]
pub(crate) struct Streaming(pub bool);

/// The systems that run only while [`Streaming`]. A model in memory then has no fork in its layers.
///
/// This is the one run condition that the pool's executor can follow, since it knows what it means.
#[derive(Clone, Debug, Hash, PartialEq, Eq, SystemSet)]
pub(crate) struct WhileStreaming;

/// Present when the layer schedule is to run on the pool.
#[derive(Resource)]
struct PoolEdges(graph::Edges);

impl Executor {
    pub(crate) fn install(self, schedule: &mut Schedule, world: &mut World) {
        world.init_resource::<Streaming>();
        schedule.configure_sets(WhileStreaming.run_if(|streaming: Res<Streaming>| streaming.0));
        match self {
            Self::MultiThreaded => schedule.set_executor(MultiThreadedExecutor::new()),
            Self::Pool | Self::SingleThreaded => {
                schedule.set_executor(SingleThreadedExecutor::new())
            }
        };
        if self == Self::Pool {
            let edges = graph::Edges::default();
            schedule.add_build_pass(edges.clone());
            world.insert_resource(PoolEdges(edges));
        }
    }
}

/// Builds `schedule` if it has changed, and fits an executor on `pool` to the new graph.
pub(crate) fn prepare(
    schedule: &mut Schedule,
    world: &mut World,
    pool: &Arc<Pool>,
) -> Result<(), Error> {
    if !schedule.is_changed() {
        return Ok(());
    }
    build(schedule, world)?;
    if let Some(PoolEdges(edges)) = world.get_resource() {
        let graphs = [false, true]
            .map(|streaming| graph::nodes(schedule, edges, streaming).unwrap_or_default());
        schedule.set_executor(parallel::PoolExecutor::new(Arc::clone(pool), graphs));
        // At once, so that the executor's first build is the one that its nodes came from.
        build(schedule, world)?;
    }
    Ok(())
}

/// Builds `schedule`, with an error where running it would panic.
pub(crate) fn build(schedule: &mut Schedule, world: &mut World) -> Result<(), Error> {
    let built = schedule.initialize(world);
    built.map(drop).map_err(|error| Error::Schedule(error.to_string(schedule.graph(), world)))
}
