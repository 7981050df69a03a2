//! The whole way from a builder to a running engine: prepare, convert, calibrate, plan, start.
//!
//! Preparing and starting belong to `engine`. Calibrating and planning belong to `lab`, which runs a
//! trial engine for them. This module depends on both.

mod packing;

use crate::{
    Engine, EngineBuilder, ErrorKind, PlanReport, PreparedEngine, Result,
    engine::builder::source::LocatedModel,
    lab::{Profiler, solve_from_profiles},
};

impl EngineBuilder {
    /// Converts the model unless that has been done, loads it, and starts the engine.
    ///
    /// # Errors
    ///
    /// As [`prepare`](Self::prepare) and [`PreparedEngine::load`].
    pub fn build(self) -> Result<Engine> {
        self.prepare()?.load()
    }
}

impl PreparedEngine {
    /// Downloads and converts the model and any draft model, unless they are already converted or run in place. It
    /// does not load them. A sparse model is also [profiled](crate::EngineBuilder::calibration).
    ///
    /// # Errors
    ///
    /// If the weights cannot be read, the pack cannot be written, or the conversion is cancelled.
    pub fn convert(mut self) -> Result<Self> {
        let (threads, name, profiler) =
            (self.threads(), self.model.name().to_owned(), self.profiler()?);
        self.model = self.model.convert(&mut self.builder.callbacks, threads)?;
        if let Some((profiler, pack)) = profiler.zip(self.model.pack())
            && let Some(path) = pack.path()
        {
            match profiler.run(&name, pack, path, &mut self.builder.callbacks) {
                Ok(sorted) => self.model = LocatedModel::Pack(sorted),
                Err(error) if error.kind() == ErrorKind::System => {
                    let notice = format!("profiling failed, so the model runs slower: {error}");
                    self.notices.push(notice);
                }
                Err(error) => return Err(error),
            }
        }
        if let LocatedModel::Unprofiled(pack) = self.model {
            self.model = LocatedModel::Pack(pack);
        }
        if let Some((whole, with_head)) = self.model.split_head()?.zip(self.with_head.as_mut()) {
            with_head.model = Some(whole);
        }
        // A draft model is held whole, so the order of its neurons does not matter.
        let draft = self.draft.map(|draft| draft.convert(&mut self.builder.callbacks, threads));
        self.draft = draft.transpose()?;
        self.draft.iter_mut().for_each(LocatedModel::drop_head);
        Ok(self)
    }

    /// How to profile the model's pack in the cache, if it needs that. A model runs without a
    /// profile too, so a budget that has no room for making one leaves that to a later run.
    fn profiler(&self) -> Result<Option<Profiler>> {
        if matches!(self.model, LocatedModel::Pack(_) | LocatedModel::InPlace(_)) {
            return Ok(None);
        }
        match Profiler::new(&self.model, &self.tokenizer, self.memory(), &self.builder) {
            Err(error) if matches!(error.kind(), ErrorKind::BudgetTooSmall { .. }) => Ok(None),
            outcome => outcome,
        }
    }

    /// Converts the model if needed, reads the weights that stay in memory, and starts the engine.
    ///
    /// # Errors
    ///
    /// As [`convert`](Self::convert), or if the pack is corrupt, memory cannot be allocated, or the
    /// load is cancelled.
    pub fn load(self) -> Result<Engine> {
        self.convert()?.start(solve_from_profiles)
    }

    /// Converts the model if it needs that, and solves for the fastest way to run it in the budget.
    ///
    /// This machine is benchmarked for a few seconds, unless you gave a [device](crate::EngineBuilder::simulate)
    /// whose profile includes its cores. If the device's profile has no cores, the plan is for this machine with
    /// that device's flash. The first time, a model with experts or a predictor also generates text for up to about
    /// 15 seconds, to profile how it uses its weights. Both profiles are cached.
    ///
    /// An accelerator is benchmarked if you [asked for one](crate::EngineBuilder::dense), or if
    /// `ORT_DYLIB_PATH` is set. Its library then stays loaded in the process, and an engine that does
    /// not use it does not count it in its budget.
    ///
    /// # Errors
    ///
    /// As [`load`](Self::load).
    pub fn plan(self) -> Result<PlanReport> {
        self.convert()?.make_plan()
    }
}
