//! Measuring an engine, and trying other ways to schedule it.
//!
//! An engine can run under another [`Policy`] or on a simulated [`Device`], and produce a [`Trace`] of its timing
//! or a [`Recording`] to replay. A [`Reference`] measures how a change affects its output, and an [`Inspection`]
//! reads its ECS world while it runs. The [`prelude`] exports the types for these.

mod base_logits;
mod calibration;
mod device;
mod inspection;
mod planning;
mod quality;
mod replay;
mod trace;
mod trial;

use std::path::PathBuf;

use ganglion_runtime::{Observer, Record};

use crate::{Engine, EngineBuilder, Error, Policy, Result};
pub use base_logits::{BaseLogits, Comparison};
pub(crate) use calibration::Profiler;
pub use device::Device;
pub use inspection::Inspection;
pub(crate) use planning::solve_from_profiles;
pub use planning::{MemoryUse, PlanReport};
pub use quality::{Quality, Reference};
#[doc(hidden)]
pub use quality::{kl_divergence, likeliest};
pub use replay::{Recording, Replay};
pub use trace::Trace;

/// The [usual prelude](crate::prelude), plus the components of the engine's ECS world.
///
/// | Entity | Components to read |
/// |---|---|
/// | A cluster | [`NeuronCluster`](crate::NeuronCluster), [`Residency`](prelude::Residency), [`Heat`](crate::Heat) |
/// | A share of the memory | [`Segment`](prelude::Segment) |
/// | A place in the queue of reads | [`IoRequest`](prelude::IoRequest) |
/// | A processor | [`XpuQueue`](prelude::XpuQueue) |
/// | A model | [`Counters`](prelude::Counters) |
pub mod prelude {
    pub use ganglion_runtime::{
        Counters, IoRequest, Place, Residency, Segment, SegmentKind, Tracer, XpuQueue,
    };

    pub use super::{Inspection, Quality, Reference, Trace};
    pub use crate::{Inspected, Layer, LayerSet, Sticky, Token, TokenSet, prelude::*};
}

/// An SVG file of named `points`, with a line for each name.
#[cfg(feature = "figures")]
fn plot<'a>(
    title: &str,
    axes: [&str; 2],
    points: impl Iterator<Item = (&'a str, (f64, f64))>,
) -> String {
    use ganglion_trace::{LinePlot, Series, line_plot_svg};

    let mut series: Vec<Series> = Vec::new();
    for (name, point) in points {
        let (is_optimum, points) = (name == "belady", vec![point]);
        match series.iter_mut().find(|line| line.name == name) {
            Some(line) => line.points.extend(points),
            None => series.push(Series { is_optimum, name: name.into(), points }),
        }
    }
    let [x_title, y_title] = axes.map(Into::into);
    line_plot_svg(&LinePlot { title: title.into(), x_title, y_title, series })
}

impl EngineBuilder {
    /// Adds a caching and prefetching `policy`, on top of any that was added before. Memory that a
    /// policy allocates for itself is outside the budget.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.config.policy = if self.has_policy { self.config.policy.and(policy) } else { policy };
        Self { has_policy: true, ..self }
    }

    /// Whether to use the predictor that `ganglion train-predictor` wrote into the pack. It skips
    /// some neurons that would have fired, and so changes the answer.
    pub fn trained_predictor(mut self, used: bool) -> Self {
        self.config.trained_predictor = used;
        self
    }

    #[doc(hidden)]
    pub fn observe(mut self, observer: Observer) -> Self {
        self.config.observer = Some(observer);
        self
    }

    /// Simulates `device`'s flash, by delaying each read until that device would have delivered it.
    /// Compute runs at this machine's speed.
    pub fn simulate(mut self, device: Device) -> Self {
        self.config.flash.simulate = Some(device.0.flash.clone());
        Self { simulated: Some(device.0), ..self }
    }

    /// Records which clusters each token needs, for a [`Recording`]. The file appears at `path` when
    /// you call [`Engine::finish_recording`] or drop the engine.
    pub fn record(mut self, path: impl Into<PathBuf>) -> Self {
        // A recording is for sharing, so it calls the model by a label that holds no path.
        let (model, inputs) = (self.model.label(), self.record_inputs);
        self.config.record = Some(Record { path: path.into(), model, inputs });
        self
    }

    /// Sets whether a recording also stores each router's input and scores, for replaying a policy that
    /// reads them. That costs four bytes per hidden value, per layer and per token.
    pub fn record_inputs(mut self, inputs: bool) -> Self {
        self.config.record.iter_mut().for_each(|record| record.inputs = inputs);
        Self { record_inputs: inputs, ..self }
    }
}

impl Engine {
    /// Ends the recording, if one is being made, and puts its file in place.
    ///
    /// # Errors
    ///
    /// If any of it could not be written.
    pub fn finish_recording(&self) -> Result<()> {
        self.thread.call(|runtime| runtime.finish_recording())?.map_err(Error::runtime)
    }
}
