//! Making a plan to keep: the model is watched, the device measured, and the result explained.

use std::env;

use ganglion_model::Pack;
use ganglion_npu::Provider;
use ganglion_plan::{
    ActivationProfile, Cores, DeviceProfile, Footprint, PlanFile, Planner, Survey,
};

use super::{MemoryUse, Plan, PlanReport, accelerator, is_telling, survey, watching::watch};
use crate::{Budget, Bytes, Device, Error, ErrorKind, PreparedEngine, Result, budget::resolve};

impl PreparedEngine {
    /// Converts the model if it needs that, and solves for the fastest way to run it in the budget.
    ///
    /// This machine is measured for a few seconds, unless a [device](crate::EngineBuilder::simulate)
    /// was given whose profile has its cores. Of one that has not, the plan is for this machine
    /// with that device's flash. The first time, a model with experts or a predictor also writes
    /// for up to a quarter of a minute, to show how it uses its weights. Both profiles are cached.
    ///
    /// An accelerator is timed if [one is wanted](crate::EngineBuilder::dense), or `ORT_DYLIB_PATH`
    /// is set. Its library then stays in the process, outside the budget of an engine without it.
    ///
    /// # Errors
    ///
    /// As [`load`](Self::load).
    pub fn plan(self) -> Result<PlanReport> {
        let mut this = self.convert()?;
        let pack = this.model.pack().expect("it has been converted").try_clone();
        let (pack, mut notices) = (pack.map_err(Error::model)?, Vec::new());
        let footprint = Footprint::of_pack(&pack, this.config.plan.kv);
        let activation = this.activation(&pack, &mut notices)?;
        let (device, simulated) = match this.settings.experiment.device() {
            Some(device) if device.compute.is_some() => (device, None),
            simulated => (this.measure(&pack, &footprint, &mut notices)?, simulated),
        };
        let name = match &simulated {
            Some(other) => format!("{}, with the flash of {}", device.name, other.name),
            None => device.name.clone(),
        };
        let watched_tokens = activation.tokens();
        let planner = Planner::new(pack.manifest(), footprint.clone(), activation, device.clone())
            .simulating(simulated);

        let (budget, worthy) =
            (Bytes::mib(this.memory().0 >> 20), planner.threads(&this.config.plan));
        let cores = device.compute.iter().flat_map(|it| &it.cores).map(|class| class.count).sum();
        let most = this.settings.planning.threads.map_or(worthy, |asked| asked.min(cores));
        // Each takes some memory, and another device may have more cores than the budget can feed.
        let mut divide = |threads| {
            this.demand.set_threads(threads);
            this.demand.plan(budget, 0)
        };
        let affordable =
            (2..=most.min(PlanFile::MOST_THREADS)).rev().find_map(|it| divide(it).ok());
        let (mut plan, _) = affordable.map_or_else(|| divide(1), Ok).map_err(Error::plan)?;
        planner.solve(&mut plan);
        if plan.dense.is_some_and(|dense| dense.sessions == 0) {
            notices.push("the budget has no room for an accelerator, so the plan has none".into());
        }
        let model = (this.settings.planning.label.as_str(), pack.manifest(), &footprint);
        let asked = (this.settings.context, this.config.uses_trained_predictor(&pack));
        Ok(PlanReport {
            plan: Plan(PlanFile::new(&plan, asked, model, &name)),
            memory: MemoryUse::of(&plan, &footprint, this.demand.needs()),
            forecast: planner.forecast(&plan),
            settings: super::report::settings(&plan, &footprint, &device),
            context: plan.context,
            target: name,
            device: Device(device),
            watched_tokens,
            notices,
        })
    }

    fn activation(&self, pack: &Pack, notices: &mut Vec<String>) -> Result<ActivationProfile> {
        let (by_neuron, store) = (self.config.reads_neurons(pack), &self.settings.planning.store);
        let assumed = ActivationProfile::assumed(pack.manifest(), by_neuron);
        let cached = store.as_ref().and_then(|store| store.activation(pack, &assumed));
        if !assumed.is_open_to_doubt() || cached.is_some() {
            return Ok(cached.unwrap_or(assumed));
        }
        // The budget may be another device's, and more than this one has.
        let budget = resolve(Budget::Auto).map_or(self.memory(), |free| free.min(self.memory()));
        let (model, limits) = ((pack, &self.tokenizer), (budget, &self.settings));
        let Some(watched) = watch(model, by_neuron, limits, &self.watcher.cancel)? else {
            notices.push("there is no room to watch the model, so its hit rate is a guess".into());
            return Ok(assumed);
        };
        store.iter().for_each(|store| store.keep_activation(pack, &watched));
        Ok(watched)
    }

    fn measure(
        &self,
        pack: &Pack,
        footprint: &Footprint,
        notices: &mut Vec<String>,
    ) -> Result<DeviceProfile> {
        let (mut survey, cores) =
            (survey(Survey::thorough, &self.config, footprint), Cores::detect());
        let is_telling = is_telling(&survey, pack);
        if !is_telling {
            notices.push("the model or the budget is too small to show the device's speed".into());
            survey.rounds = 1;
        }
        let mut device = survey.run(pack, &cores, "ganglion plan").map_err(|cause| {
            Error::new(ErrorKind::System, format_args!("cannot measure the device: {cause}"))
                .about(pack.name())
        })?;
        self.watcher.cancel.check()?;
        let wanted = self.config.plan.dense;
        let provider = wanted.map_or(Provider::native(), |dense| dense.provider);
        let room = survey.memory + wanted.map_or(0, |dense| dense.library + dense.sessions);
        if wanted.is_some() || env::var_os("ORT_DYLIB_PATH").is_some() {
            match accelerator::measure(provider, pack, room) {
                Ok(rates) => device.dense.push(rates),
                Err(cause) => notices.push(format!("the accelerator was not measured: {cause}")),
            }
        }
        if let Some(store) = self.settings.planning.store.as_ref().filter(|_| is_telling) {
            store.keep_device(pack, &cores, &self.config, &device);
        }
        Ok(device)
    }
}
