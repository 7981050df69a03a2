//! XPU queues: one entity per processor, with its pending work.
//!
//! The CPU's work is in two components, hits and arrivals from flash, so that two systems can compute them in
//! parallel. An accelerator's queue exists only while the plan has an accelerator.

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
    /// The processor's speed on resident weights, and on streamed weights. They are measured only while there
    /// is another processor to share the work with.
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

    /// The total time spent computing on this processor's dense or sparse queue. The CPU's two queues run in
    /// parallel. An accelerator has only a dense queue.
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

/// What the current layer needs that has not been given to the CPU yet.
#[derive(Component, Default)]
pub(crate) struct Awaited {
    pub clusters: Vec<Entity>,
    /// Whether any single neurons are awaited.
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

    /// Its gate, up or down matrix, if they are stored as panels.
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
