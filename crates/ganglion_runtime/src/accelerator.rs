//! Opening and installing the plan's accelerator, whether an NPU or a GPU.

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_model::Manifest;
use ganglion_plan::{DenseDevice, Plan};

use crate::{Config, queues::npu};
#[cfg(feature = "gpu")]
use crate::{layers, queues::gpu::GpuQueue, sequences::scoring::ScoreByToken};

/// An opened accelerator.
pub(crate) enum Accelerator {
    Npu(Box<npu::Accelerator>),
    #[cfg(feature = "gpu")]
    Gpu(Box<GpuQueue>),
}

impl Accelerator {
    /// Opens the plan's accelerator, if it has one. On failure, its memory is returned to the plan's pool.
    pub fn open(manifest: &Manifest, plan: &mut Plan, config: &Config) -> Option<Self> {
        let (device, options, reports) =
            (plan.dense?.device, &config.dense, (&config.recorder, &config.notices));
        _ = options.status.notices.set(config.notices.clone());
        match device {
            DenseDevice::Onnx(provider) => {
                let is_observed = config.observer.is_some();
                npu::Accelerator::open(manifest, (plan, provider), options, is_observed, reports)
                    .map(Box::new)
                    .map(Self::Npu)
            }
            #[cfg(feature = "gpu")]
            DenseDevice::Gpu => GpuQueue::open(plan, options, reports).map(Box::new).map(Self::Gpu),
            #[cfg(not(feature = "gpu"))]
            DenseDevice::Gpu => {
                options.status.fail(
                    "this program was built without wgpu; build it with the cargo feature `gpu`",
                );
                options.status.release(plan);
                None
            }
        }
    }

    /// Adds its queue and its systems. Returns what loads its weights, once the model has been loaded.
    #[cfg_attr(
        not(feature = "gpu"),
        expect(unused_variables, reason = "only a GPU needs the settings")
    )]
    pub fn install(self, app: &mut App, manifest: &Manifest, config: &Config) -> WarmUp {
        match self {
            Self::Npu(npu) => {
                npu.install(app, manifest);
                npu::Accelerator::warm_up
            }
            #[cfg(feature = "gpu")]
            Self::Gpu(gpu) => {
                gpu.install(app);
                let is_watched = config.record.is_some() || config.census.is_some();
                let is_replaced = app.world().contains_resource::<ScoreByToken>()
                    || config.routing.sticky().is_some();
                layers::gpu::plugin(app, is_watched || is_replaced);
                GpuQueue::warm_up
            }
        }
    }
}

pub(crate) type WarmUp = fn(&mut World) -> Result;
