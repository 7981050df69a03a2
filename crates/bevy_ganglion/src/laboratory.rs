//! The settings of an experiment: another policy, another device, a recording.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use ganglion_plan::{Census, DeviceProfile};
use ganglion_runtime::{Config, Observer, Record};
use ganglion_trace::recording::RecordingWriter;

use crate::{Bytes, Device, Engine, EngineBuilder, Error, Policy, Result};

#[derive(Debug, Default)]
pub(crate) struct Experiment {
    policy: Option<Policy>,
    device: Option<Device>,
    pub record: Option<PathBuf>,
    inputs: bool,
    pub trained_predictor: bool,
    pub observer: Option<Observer>,
    pub census: Option<Arc<Mutex<Census>>>,
}

impl Experiment {
    /// What it takes of the budget.
    pub fn bytes(&self) -> Bytes {
        self.record.as_ref().map_or(0, |_| RecordingWriter::MEMORY_BYTES).into()
    }

    /// A recording is for sharing, so it calls the model by a `label` that holds no path.
    pub fn apply(&self, config: &mut Config, label: &str) -> Result<()> {
        config.policy = self.policy.clone().unwrap_or_default();
        config.flash.simulate = self.device.as_ref().map(|device| device.0.flash.clone());
        config.record = self.record.clone().map(|path| Record {
            path,
            model: label.into(),
            inputs: self.inputs,
        });
        (config.trained_predictor, config.observer) =
            (self.trained_predictor, self.observer.clone());
        config.census.clone_from(&self.census);
        config.policy.check_live().map_err(Error::runtime)
    }

    /// The device that is simulated.
    pub fn device(&self) -> Option<DeviceProfile> {
        self.device.as_ref().map(|device| device.0.clone())
    }

    /// A line for the user, if flash is not what it seems.
    pub fn notice(&self) -> Option<String> {
        self.device.as_ref().map(|device| format!("flash is simulated: {device}"))
    }
}

impl EngineBuilder {
    /// Schedules by `policy`, which adds to any that was given before. What a policy allocates for
    /// itself is outside the budget.
    pub fn policy(mut self, policy: Policy) -> Self {
        let chosen = &mut self.settings.experiment.policy;
        *chosen = Some(match chosen.take() {
            Some(earlier) => earlier.and(policy),
            None => policy,
        });
        self
    }

    /// Whether to use the predictor that `ganglion train-predictor` wrote into the pack. It skips
    /// some neurons that would have fired, and so changes the answer.
    pub fn trained_predictor(mut self, used: bool) -> Self {
        self.settings.experiment.trained_predictor = used;
        self
    }

    #[doc(hidden)]
    pub fn observe(mut self, observer: Observer) -> Self {
        self.settings.experiment.observer = Some(observer);
        self
    }

    /// Holds each read back until `device`'s flash would have delivered it. Compute is this
    /// machine's own.
    pub fn simulate(mut self, device: Device) -> Self {
        self.settings.experiment.device = Some(device);
        self
    }

    /// Writes down which clusters each token needs, for a [`Recording`](crate::Recording). The file
    /// appears at [`Engine::finish_recording`], or when the engine is dropped.
    pub fn record(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.experiment.record = Some(path.into());
        self
    }

    /// Whether a recording also keeps each router's input and scores, for replaying a policy that
    /// reads them. They take four bytes for each of a token's hidden values in each layer.
    pub fn record_inputs(mut self, inputs: bool) -> Self {
        self.settings.experiment.inputs = inputs;
        self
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
