//! What runs a layer's systems, and the threads that it runs them on.
//!
//! Bevy's multi-threaded executor parks its threads between systems, which costs more than a small
//! model's whole layer. The default here keeps a private pool of workers spinning instead.

mod backoff;
mod balancing;
mod diagram;
mod graph;
mod graph_runner;
mod parallel;
mod pool;
mod shared_job;
mod sharing;
mod sync;
#[cfg(test)]
mod tests;
mod threads;

use std::sync::Arc;

pub(crate) use backoff::spin_lock;
use bevy_ecs::{
    prelude::*,
    schedule::{MultiThreadedExecutor, SingleThreadedExecutor},
};
pub(crate) use diagram::diagram;
use graph::DependencyPass;
pub(crate) use pool::Pool;
pub use sharing::Workers;

use crate::Error;

/// The executor of the [`Layer`](crate::Layer) schedule. Kernels use the engine's workers with all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Executor {
    /// The engine's own workers. A schedule with run conditions, commands, exclusive or non-send
    /// systems, or more than 64 systems is run one system at a time, and a notice says why.
    #[default]
    Pool,
    /// Bevy's single-threaded executor.
    SingleThreaded,
    /// Bevy's multi-threaded executor, which uses the global compute pool and sets it up if need be.
    MultiThreaded,
}

/// Whether some cluster, or some of the fixed weights, is not in memory.
#[derive(Default, Resource)]
pub(crate) struct Streaming(pub bool);

pub(crate) fn is_streaming(streaming: Res<Streaming>) -> bool {
    streaming.0
}

/// The systems that run only while [`Streaming`]. Without them, the layer graph has no fork.
///
/// This is the one run condition that the pool's executor can follow, since it knows what it means.
#[derive(Clone, Debug, Hash, PartialEq, Eq, SystemSet)]
pub(crate) struct WhileStreaming;

impl Executor {
    pub(crate) fn install(self, schedule: &mut Schedule, world: &mut World) {
        world.init_resource::<Streaming>();
        schedule.configure_sets(WhileStreaming.run_if(is_streaming));
        match self {
            Self::MultiThreaded => schedule.set_executor(MultiThreadedExecutor::new()),
            Self::Pool | Self::SingleThreaded => {
                schedule.set_executor(SingleThreadedExecutor::new())
            }
        };
        if self == Self::Pool {
            schedule.add_build_pass(world.get_resource_or_init::<DependencyPass>().clone());
        }
    }
}

/// Builds `schedule` if it has changed, and sets up an executor on `pool` for the new graph. If the pool
/// cannot run that graph, returns a notice that says why.
pub(crate) fn prepare(
    schedule: &mut Schedule,
    world: &mut World,
    pool: &Arc<Pool>,
) -> Result<Option<String>, Error> {
    if !schedule.is_changed() {
        return Ok(None);
    }
    build(schedule, world)?;
    let Some(pass) = world.get_resource::<DependencyPass>() else { return Ok(None) };
    let graphs = pass.graphs(schedule);
    let notice = graphs
        .as_ref()
        .err()
        .map(|cause| format!("the layer schedule runs one system at a time, because {cause}"));
    schedule
        .set_executor(parallel::PoolExecutor::new(Arc::clone(pool), graphs.unwrap_or_default()));
    // At once, so that the executor's first build is the one that its nodes came from.
    build(schedule, world).map(|()| notice)
}

/// Builds `schedule`, with an error where running it would panic.
pub(crate) fn build(schedule: &mut Schedule, world: &mut World) -> Result<(), Error> {
    let built = schedule.initialize(world);
    built.map(drop).map_err(|error| Error::Schedule(error.to_string(schedule.graph(), world)))
}
