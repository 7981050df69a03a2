//! A GPU's queue: what it holds, and its share of each layer's clusters.
//!
//! The weights that every token needs and the hottest clusters are resident. In a prefill the others
//! can stream through a window, and otherwise the CPU computes them as they land. The rest of the
//! forward pass on it is in `layers::gpu`.
//!
//! A GPU that fails is dropped. The step is abandoned, and the CPU repeats it.

mod activations;
mod allotment;
mod clusters;
mod loading;
mod mirror;
mod speeds;
mod support;
mod weights;

use std::sync::{Mutex, PoisonError};

pub(crate) use activations::{Activations, Operand};
use allotment::Allotment;
use bevy_app::App;
use bevy_ecs::prelude::*;
use clusters::ClusterWork;
use ganglion_gpu::Gpu;
use ganglion_plan::Plan;
use ganglion_trace::Recorder;
use mirror::Mirror;
pub(crate) use speeds::Load;
use speeds::Speeds;
pub(crate) use support::Support;
use weights::Residents;

use super::{DenseOptions, FeedForward, WorkList, XpuQueue};
use crate::{
    executor::spin_lock,
    notices::Notices,
    schedule::{Layer, LayerSet, ReserveSet, Token, TokenSet},
};

/// On the GPU's [`XpuQueue`], until it fails. The CPU's queues share it, to hand it clusters.
#[derive(Component)]
pub(crate) struct GpuQueue(Mutex<Offload>);

/// A GPU, and what is on it.
pub(crate) struct Offload {
    pub gpu: Gpu,
    pub options: DenseOptions,
    pub speeds: Speeds,
    /// By layer.
    pub support: Vec<Support>,
    /// `None` while it is suspended, or the plan has no room.
    allotment: Option<Allotment>,
    pub activations: Activations,
    pub residents: Residents,
    pub mirror: Mirror,
    pub clusters: ClusterWork,
}

impl GpuQueue {
    /// Opens and benchmarks a GPU. On failure, its memory is returned to the plan's pool.
    pub fn open(
        plan: &mut Plan,
        options: &DenseOptions,
        (recorder, notices): (&Recorder, &Notices),
    ) -> Option<Self> {
        let memory = plan.dense?.sessions;
        let opened = match memory {
            0 => Err(loading::NO_ROOM.to_owned()),
            _ => Self::start(options, memory, recorder).map_err(|cause| cause.to_string()),
        };
        let opened = opened.inspect_err(|cause| options.status.fail(cause));
        options.status.release(plan);
        let mut this = opened.ok()?;
        let name = &this.get().gpu.info().name;
        notices.say(format!("the GPU is {name}"));
        recorder.describe("accelerator", name);
        Some(this)
    }

    fn start(
        options: &DenseOptions,
        memory: usize,
        recorder: &Recorder,
    ) -> Result<Self, ganglion_gpu::Error> {
        // A driver's libraries may stay loaded, even if it has no device to offer.
        options.status.hold_library();
        let mut gpu = Gpu::open(options.gpu.clone(), options.timeout, recorder.clone())?;
        let speeds = Speeds::of(&mut gpu, options, memory)?;
        let (support, allotment, activations, residents, mirror, clusters) = Default::default();
        let options = options.clone();
        Ok(Self(Mutex::new(Offload {
            gpu,
            options,
            speeds,
            support,
            allotment,
            activations,
            residents,
            mirror,
            clusters,
        })))
    }

    /// Adds its queue, and the systems that keep its memory and give it clusters.
    pub fn install(self, app: &mut App) {
        use LayerSet::*;

        app.world_mut().spawn((XpuQueue::new("GPU"), self, loading::segment()));
        let systems = (
            loading::follow_plan.before(TokenSet::Admit),
            loading::load_weights.after(ReserveSet::Refill).in_set(TokenSet::Reserve),
        );
        app.add_systems(Token, systems);
        let divide = clusters::divide.after(Predict).before(Lookup);
        let launch = clusters::launch
            .after(Dispatch)
            .after(Attention)
            .before(DenseCompute)
            .before(SparseCompute);
        let finish =
            clusters::finish.after(Learn).after(DenseCompute).after(SparseCompute).before(Merge);
        app.add_systems(Layer, (divide, launch, finish));
    }

    /// Times the CPU and loads the weights, so that a failure is known before any request.
    pub fn warm_up(world: &mut World) -> Result {
        world.run_system_cached::<(), _, _>(loading::survey)?;
        world.run_system_cached::<(), _, _>(loading::follow_plan)?;
        // It is skipped if the GPU has just been dropped.
        _ = world.run_system_cached::<(), _, _>(loading::load_weights);
        _ = world.run_system_cached::<(), _, _>(loading::follow_plan);
        Ok(())
    }

    pub fn get(&mut self) -> &mut Offload {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the clusters out of some `work` that are better computed on the GPU, and uploads them while
    /// the CPU computes the rest.
    pub(super) fn share(
        &self,
        ffn: &FeedForward,
        work: &mut WorkList,
        on_cpu: impl Fn(&mut WorkList) + Sync,
    ) {
        let taken = spin_lock(&self.0).choose(&mut work.clusters, ffn.batch, ffn.routes);
        if taken.is_empty() {
            return on_cpu(work);
        }
        ffn.compute.pool.for_each([Some(work), None].into_iter(), |work| match work {
            Some(work) => on_cpu(work),
            None => spin_lock(&self.0).stream(&taken),
        });
    }
}
