//! What the systems of one step share: its rows, their activations and routes, and any fault.

mod activations;
mod batch;
mod fault;
mod masks;
mod routes;
mod sums;
mod throttle;

pub(crate) use activations::*;
#[cfg(feature = "gpu")]
pub(crate) use batch::GpuParts;
pub(crate) use batch::{Batch, Run};
use bevy_app::App;
use bevy_ecs::prelude::*;
pub(crate) use fault::{FailedRows, Fault};
use ganglion_plan::{Plan, Shape, Widths};
use ganglion_trace::Recorder;
pub(crate) use masks::{Mask, Masks};
pub(crate) use routes::{Bypass, Choice, Routes};
pub(crate) use sums::Sums;
pub(crate) use throttle::Throttle;
pub use throttle::{Hold, Interrupt};

use crate::compute::Allocator;

/// The plan that the engine is following.
#[derive(Resource)]
pub(crate) struct CurrentPlan(pub Plan);

/// A resource with which your own systems can add to the engine's trace. It does nothing if tracing is off.
#[derive(Debug, Default, Resource)]
pub struct Tracer(pub(crate) Recorder);

impl Tracer {
    /// Starts a span on this thread's track of the trace. The span ends when the returned value is dropped.
    #[must_use = "the span ends when this is dropped"]
    pub fn span(&self, name: &'static str) -> impl Sized {
        self.0.span(name, [])
    }

    /// Sets a counter, which Perfetto draws as a graph.
    pub fn counter(&self, name: &'static str, value: f64) {
        self.0.counter(name, value);
    }
}

pub(crate) fn plugin(app: &mut App) {
    app.init_resource::<Fault>().init_resource::<Tracer>();
    free_activations(app.world_mut());
}

/// Replaces the activations by empty ones.
pub(crate) fn free_activations(world: &mut World) {
    let declare = |alloc: &mut _| declare_activations(alloc, &Widths::default(), Shape::default());
    Allocator::dry_run(declare).0(world);
}
