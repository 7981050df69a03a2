//! Plans: following one, making one, and doing without.
//!
//! An engine that is given no [`Plan`] solves for its own as it loads, from the profiles in the
//! cache folder. [`PreparedEngine::plan`](crate::PreparedEngine::plan) measures afresh, and explains.

mod accelerator;
mod making;
mod report;
mod store;
mod watching;

use std::path::Path;

use ganglion_model::{Manifest, Pack};
use ganglion_plan::{
    ActivationProfile, Cores, Footprint, MachineMemory, PlanError, PlanFile, PlanFileError,
    Planner, Survey,
};
use ganglion_runtime::Config;
pub use report::{MemoryUse, PlanReport};
pub(crate) use store::Store;

use crate::{
    Budget, Bytes, Dense, EngineBuilder, Error, ErrorKind, Result, budget::resolve,
    builder::Settings,
};

/// The least memory in which a survey sees past the CPU's caches.
const LEAST_SURVEY_BYTES: usize = 96 << 20;

/// How to run one model in one budget. It is kept as RON that people can read and edit.
#[derive(Clone, Debug)]
pub struct Plan(PlanFile);

impl Plan {
    /// Reads a plan that `ganglion plan` wrote, such as those in the repository's `plans/`.
    ///
    /// # Errors
    ///
    /// If the file cannot be read or is not a plan, with the line at fault.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        PlanFile::load(path).map(Self).map_err(refusal)
    }

    /// As [`load`](Self::load), from a file's contents.
    ///
    /// # Errors
    ///
    /// If they are not a plan.
    pub fn from_ron(contents: impl AsRef<[u8]>) -> Result<Self> {
        PlanFile::from_ron(contents).map(Self).map_err(refusal)
    }

    /// The plan as a file holds it.
    pub fn as_ron(&self) -> &str {
        self.0.as_ron()
    }

    /// The budget that it is for.
    pub fn memory(&self) -> Bytes {
        self.0.memory()
    }
}

impl EngineBuilder {
    /// Follows `plan`, and takes its memory, which [`memory`](Self::memory) then only limits. A
    /// context, a number of threads or a dense back end that is set here goes before the plan's.
    ///
    /// A plan for another model, or one that breaks the budget, is refused with the line at fault.
    pub fn plan(mut self, plan: Plan) -> Self {
        let settings = &mut self.settings;
        settings.context = settings.context.or(plan.0.context());
        if settings.planning.threads.is_none() {
            settings.threads = plan.0.threads().min(Cores::detect().count());
        }
        if let Some(dense) = plan.0.dense() {
            settings.dense.backend.get_or_insert(Dense::Onnx);
            settings.dense.provider = Some(dense.provider);
            settings.dense.sessions = settings.dense.sessions.or(dense.sessions);
        }
        settings.planning.plan = Some(plan);
        self
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Planning {
    pub plan: Option<Plan>,
    /// Where profiles are kept. Without one, nothing is measured unless that is asked for.
    pub store: Option<Store>,
    /// How many threads the user has asked for, which may be more than this machine has cores.
    pub threads: Option<usize>,
    /// What a plan calls the model.
    pub label: String,
}

impl Planning {
    /// What `budget` comes to. A plan's memory stands in for it, if it is no more.
    pub fn memory(&self, budget: Budget) -> Result<Bytes> {
        let Some(Plan(plan)) = &self.plan else { return resolve(budget) };
        let most = match budget {
            Budget::Auto => MachineMemory::now().map_or(plan.memory(), |now| now.free),
            _ => resolve(budget)?,
        };
        plan.check_budget(most).map(|()| plan.memory()).map_err(refusal)
    }

    /// Refuses a plan that does not suit the model. Its weights are known once it has a `pack`.
    pub fn check(&self, manifest: &Manifest, pack: Option<&Pack>) -> Result<()> {
        let Some(Plan(plan)) = &self.plan else { return Ok(()) };
        pack.map_or(Ok(()), |pack| plan.check_weights(pack.manifest())).map_err(refusal)?;
        plan.tactics(manifest).map(drop).map_err(refusal)
    }

    /// Says what came of dividing the memory, with a line of the plan if that set it.
    pub fn refuse(&self, error: PlanError) -> Error {
        let blamed = self.plan.as_ref().map(|plan| plan.0.blame(&error));
        let plain = Error::plan(error);
        blamed.map_or(plain.clone(), |blamed| Error::new(plain.kind(), blamed))
    }

    /// Gives `config` the plan's tactics, or else the best for what is known of the machine.
    pub fn settle(&self, pack: &Pack, config: &mut Config, settings: &Settings) -> Result<()> {
        let footprint = Footprint::of_pack(pack, config.plan.kv);
        if let Some(Plan(plan)) = &self.plan {
            self.check(pack.manifest(), Some(pack))?;
            plan.check_predictor(config.uses_trained_predictor(pack)).map_err(refusal)?;
            let mut tactics = plan.tactics(pack.manifest()).map_err(refusal)?;
            // What the plan gave an accelerator that is not wanted goes to the cache.
            tactics.cache =
                tactics.cache.filter(|_| plan.dense().is_none() || config.plan.dense.is_some());
            config.plan.follow(tactics, &footprint);
        } else if let Some(planner) = self.planner(pack, config, footprint) {
            planner.simulating(settings.experiment.device()).solve(&mut config.plan);
        }
        config.flash.depth = config.plan.tactics.read_depth;
        config.max_rows = settings.tuning.max_rows.unwrap_or(config.plan.tactics.prefill_chunk);
        Ok(())
    }

    /// A planner from the cached profiles. A machine that has none is measured quickly, if the model
    /// streams and the result can be kept.
    fn planner(&self, pack: &Pack, config: &Config, footprint: Footprint) -> Option<Planner> {
        let (store, cores) = (self.store.as_ref()?, Cores::detect());
        let device = store.device(pack, &cores, config).or_else(|| {
            let survey = survey(Survey::quick, config, &footprint);
            let is_due = !config.plan.holds_model && is_telling(&survey, pack) && store.is_open();
            let device = is_due.then(|| survey.run(pack, &cores, "a first run").ok())??;
            store.keep_device(pack, &cores, config, &device);
            Some(device)
        })?;
        let assumed = ActivationProfile::assumed(pack.manifest(), config.reads_neurons(pack));
        let activation = store.activation(pack, &assumed).unwrap_or(assumed);
        Some(Planner::new(pack.manifest(), footprint, activation, device))
    }
}

/// A survey of some `kind`, in the memory that the weights have yet to take.
fn survey(kind: fn(usize) -> Survey, config: &Config, footprint: &Footprint) -> Survey {
    let mut survey = kind(config.plan.pool + footprint.fixed);
    (survey.kernels, survey.flash) = (config.kernels, config.flash.clone());
    survey
}

/// Whether what `survey` finds with `pack` holds for other models too.
fn is_telling(survey: &Survey, pack: &Pack) -> bool {
    survey.memory >= LEAST_SURVEY_BYTES && pack.len() >= Survey::LEAST_PACK_BYTES
}

fn refusal(error: PlanFileError) -> Error {
    Error::new(ErrorKind::InvalidInput, error)
}
