//! XPU queues: an entity for each processor, with the work that is waiting for it.
//!
//! The CPU's work is in two components, so that two systems can compute side by side: the hits, and
//! what arrives from flash. An accelerator's queue exists only while a plan has one.

mod accelerator;
mod bundles;
mod busy;
pub(crate) mod cpu;
mod dispatch;
mod feed_forward;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
pub(crate) mod neurons;
pub(crate) mod npu;
mod rates;
mod split;

use std::{mem, time::Duration};

pub use accelerator::{DenseOptions, DenseStatus, Timing, WorkKind};
use bevy_app::App;
use bevy_ecs::prelude::*;
use busy::BusyTime;
pub(crate) use feed_forward::{Accumulators, FeedForward, LayerInputs};
use ganglion_flash::Lease;
use ganglion_kernels::Matrix;
use ganglion_model::{Cluster, Tensor};
use ganglion_plan::Widths;
use ganglion_trace::ReadId;
use rates::{BySize, Rate};

use crate::{
    compute::Allocator,
    executor::WhileStreaming,
    schedule::{Layer, LayerSet, Stage},
    weights::{Placement, Weights, neurons::Located},
};

/// A processor that computes clusters: the CPU, or an accelerator.
#[derive(Component)]
pub struct XpuQueue {
    name: &'static str,
    busy: BusyTime,
    /// On the weights that it has, and on those that are on their way to it. They are measured only
    /// while there is another processor to share the work with.
    rates: [BySize<Rate>; 2],
}

impl XpuQueue {
    fn new(name: &'static str) -> Self {
        Self { name, busy: BusyTime::default(), rates: Default::default() }
    }

    /// `CPU`, `NPU` or `GPU`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// How long it has spent computing in all, on its dense or its sparse queue. The CPU's two work
    /// side by side. An accelerator has only the dense one.
    pub fn busy(&self, queue: Placement) -> Duration {
        self.busy.of(queue)
    }

    /// Counts some `time` as an accelerator's work.
    pub(crate) fn add_busy(&self, time: Duration) {
        self.busy.add(Placement::Dense, time);
    }
}

/// The CPU's hits.
#[derive(Component)]
pub(crate) struct DenseWork {
    pub work: WorkList,
}

/// The CPU's clusters that have arrived, and the hits that a policy places with them.
#[derive(Component)]
pub(crate) struct SparseWork {
    pub work: WorkList,
    /// The neurons that were found in the cold segment.
    pub cold_hits: Vec<Located>,
}

/// What the current layer needs, and the CPU has yet to be given.
#[derive(Component, Default)]
pub(crate) struct Awaited {
    pub clusters: Vec<Entity>,
    /// Whether any single neurons are.
    pub neurons: bool,
    /// Whether this layer's work has been handed out at all.
    pub dispatched: bool,
}

pub(crate) struct WorkList {
    pub clusters: Vec<Work>,
    /// Scratch for their needed neurons, if they are bundles.
    neurons: Vec<Located>,
}

/// A cluster that is ready to be computed.
pub(crate) struct Work {
    /// Keeps the slot from being reused.
    pub weights: Lease,
    pub shape: Cluster,
    /// The read that it has been waiting for, if any.
    pub read: ReadId,
}

impl Work {
    /// `None` unless the `weights` have landed.
    pub fn new(shape: Cluster, weights: &mut Weights) -> Option<Self> {
        let Weights::Ready(slot, read) = weights else { return None };
        Some(Self { weights: slot.lease(), shape, read: mem::replace(read, ReadId::NONE) })
    }

    /// One of its three, if they are in panels.
    fn matrix(&self, tensor: Tensor) -> Matrix<'_> {
        Matrix::new(tensor.format, tensor.cols, &self.weights[tensor.range()])
    }
}

/// The components of the CPU's queue.
pub(crate) fn declare_cpu(alloc: &mut Allocator, widths: &Widths) -> impl Bundle + use<> {
    let mut list = || WorkList { clusters: Vec::new(), neurons: alloc.list(widths.listed) };
    let (dense, work) = (DenseWork { work: list() }, list());
    let sparse = SparseWork { work, cold_hits: alloc.list(widths.listed) };
    (XpuQueue::new("CPU"), dense, sparse, Awaited::default())
}

/// Spawns the CPU's queue, from what [`declare_cpu`] gave.
pub(crate) fn spawn_cpu(world: &mut World, components: impl Bundle) {
    let busy = world.spawn(components).get::<XpuQueue>().map(|queue| queue.busy.clone());
    world.insert_resource(busy.unwrap_or_default());
}

/// Adds the systems that hand a layer's clusters to the CPU, and compute them.
pub(crate) fn plugin(app: &mut App) {
    use LayerSet::*;

    let sparse = (cpu::compute_hits, cpu::compute_arrivals.after(Prefetch)).chain();
    let systems = (
        dispatch::dispatch.in_set(Dispatch).after(Stage::Placement),
        dispatch::fetch.in_set(Fetch),
        cpu::compute_hot.in_set(DenseCompute),
        sparse.in_set(SparseCompute).in_set(WhileStreaming),
    );
    app.add_systems(Layer, systems);
}
