//! Finding the fastest way to run a model on a machine.
//!
//! An engine that is given no [`Plan`](crate::Plan) solves for its own as it loads, from the profiles
//! in the cache folder. [`PreparedEngine::plan`](crate::PreparedEngine::plan) measures afresh.

mod accelerator;
mod making;
mod report;
mod store;
mod watching;

use ganglion_flash::Options;
use ganglion_model::ModelFile;
use ganglion_plan::{ActivationProfile, Cores, Footprint, Plan, Planner, Survey};
use ganglion_runtime::Config;

use crate::EngineBuilder;
pub use report::{MemoryUse, PlanReport};
use store::Store;

/// The minimum memory in which a survey's buffers are too large for the CPU's caches.
const MIN_SURVEY_BYTES: usize = 96 << 20;

/// Tunes `plan` from the cached profiles. If there is no device profile, a quick survey makes one,
/// provided that the model streams and the result can be cached.
pub(crate) fn solve_from_profiles(builder: &EngineBuilder, file: &dyn ModelFile, plan: &mut Plan) {
    let Some(store) = Store::of(builder) else { return };
    let (config, cores) = (&builder.config, Cores::detect());
    let footprint = config.footprint(file, plan.kv);
    let device = store.device(file, &cores, config).or_else(|| {
        let survey = survey(Survey::quick, config, plan, &footprint);
        let is_due = !plan.holds_model && is_representative(&survey, file) && store.is_writable();
        let device = is_due.then(|| survey.run(file, &cores, "a first run").ok())??;
        store.keep_device(file, &cores, config, &device);
        Some(device)
    });
    let Some(device) = device else { return };
    let assumed = ActivationProfile::assumed(file.manifest(), config.reads_neurons(file));
    let activation = store.activation(file, config.routing, &assumed).unwrap_or(assumed);
    let planner = Planner::new(file.manifest(), footprint, activation, device);
    planner.simulating(builder.simulated.clone()).solve(plan);
}

/// A survey of some `kind`, in the memory that the weights have yet to take.
fn survey(kind: fn(usize) -> Survey, config: &Config, plan: &Plan, model: &Footprint) -> Survey {
    let mut survey = kind(plan.pool + model.fixed);
    survey.kernels = config.kernels;
    survey.flash = Options { depth: plan.tuning.read_depth, ..config.flash.clone() };
    survey
}

/// Whether what `survey` finds with `file` holds for other models too.
fn is_representative(survey: &Survey, file: &dyn ModelFile) -> bool {
    survey.memory >= MIN_SURVEY_BYTES && file.size() >= Survey::MIN_PACK_BYTES
}
