//! Following a plan that was made beforehand.

use std::path::Path;

use ganglion_model::{Manifest, ModelFile};
use ganglion_plan::{Cores, DenseDevice, MachineMemory, PlanError, PlanFile};

use super::resolve;
use crate::{Budget, Bytes, Dense, EngineBuilder, Error, Result};

/// The settings for running one model in one memory budget, as `ganglion plan` computes them. A plan is
/// stored as RON that you can read and edit.
#[derive(Clone, Debug)]
pub struct Plan(pub(crate) PlanFile);

impl Plan {
    /// Reads a plan that `ganglion plan` wrote, such as those in the repository's `plans/`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read or is not a valid plan. The error gives the line number.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        PlanFile::load(path).map(Self).map_err(Error::invalid)
    }

    /// As [`load`](Self::load), from a file's contents.
    ///
    /// # Errors
    ///
    /// If `contents` is not a valid plan.
    pub fn from_ron(contents: impl AsRef<[u8]>) -> Result<Self> {
        PlanFile::from_ron(contents).map(Self).map_err(Error::invalid)
    }

    /// The plan as RON text.
    pub fn as_ron(&self) -> &str {
        self.0.as_ron()
    }

    /// The memory budget that the plan was made for.
    pub fn memory(&self) -> Bytes {
        self.0.memory()
    }
}

impl EngineBuilder {
    /// Runs the model according to `plan`, in the plan's memory budget.
    ///
    /// [`memory`](Self::memory) is then only an upper limit on that budget. A context length, thread
    /// count or dense back end that is set on the builder overrides the plan's.
    ///
    /// A plan for another model, or one that exceeds the budget, is rejected with an error that gives
    /// the line number.
    pub fn plan(mut self, Plan(plan): Plan) -> Self {
        self.context = self.context.or(plan.context());
        if self.asked_threads.is_none() {
            self.threads = plan.threads().min(Cores::detect().count());
        }
        if let Some(dense) = plan.dense() {
            self.dense.get_or_insert(if dense.device == DenseDevice::Gpu {
                Dense::Gpu
            } else {
                Dense::Onnx
            });
            self.accelerator.device = dense.device;
            self.accelerator.sessions = self.accelerator.sessions.or(dense.sessions);
        }
        Self { plan: Some(plan), ..self }
    }

    /// The budget as a size. With a plan, this is the plan's memory, which must not exceed the builder's budget.
    pub(crate) fn resolve_budget(&self) -> Result<Bytes> {
        let Some(plan) = &self.plan else { return resolve(self.budget) };
        let most = match self.budget {
            Budget::Auto => MachineMemory::now().map_or(plan.memory(), |now| now.free),
            budget => resolve(budget)?,
        };
        plan.check_budget(most).map(|()| plan.memory()).map_err(Error::invalid)
    }

    /// Rejects a plan that does not suit the model. Its weights are known once it has a `file`.
    pub(crate) fn check_plan(
        &self,
        manifest: &Manifest,
        file: Option<&dyn ModelFile>,
    ) -> Result<()> {
        let Some(plan) = &self.plan else { return Ok(()) };
        file.map_or(Ok(()), |file| plan.check_weights(file.manifest())).map_err(Error::invalid)?;
        plan.tuning(manifest).map(drop).map_err(Error::invalid)
    }

    /// Converts a planning error, adding the responsible line of the user's plan if there is one.
    pub(crate) fn plan_error(&self, error: PlanError) -> Error {
        let blamed = self.plan.as_ref().map(|plan| plan.locate_error(&error));
        let plain = Error::plan(error);
        blamed.map_or(plain.clone(), |blamed| Error::new(plain.kind(), blamed))
    }

    /// Applies the tuning of the user's plan file, if there is one, to `plan`.
    pub(crate) fn follow_plan(
        &self,
        model: &dyn ModelFile,
        plan: &mut ganglion_plan::Plan,
    ) -> Result<()> {
        let Some(file) = &self.plan else { return Ok(()) };
        self.check_plan(model.manifest(), Some(model))?;
        file.check_predictor(self.config.uses_trained_predictor(model)).map_err(Error::invalid)?;
        let mut tuning = file.tuning(model.manifest()).map_err(Error::invalid)?;
        // What the plan gave an accelerator that is not wanted goes to the cache.
        tuning.cache = tuning.cache.filter(|_| file.dense().is_none() || plan.dense.is_some());
        plan.follow(tuning, &self.config.footprint(model, plan.kv));
        Ok(())
    }
}
