//! Making a plan to save: profiles the model, measures the device, and reports on the result.

use std::env;

use ganglion_model::ModelFile;
use ganglion_npu::Provider;
use ganglion_plan::{
    ActivationProfile, Cores, DenseDevice, DeviceProfile, Footprint, PlanFile, Planner, Survey,
};

use super::{
    MemoryUse, PlanReport, Store, accelerator, is_representative, survey, watching::watch,
};
use crate::{
    Budget, Bytes, Device, Error, ErrorKind, Plan, PreparedEngine, Result, Routing,
    engine::builder::resolve,
};

impl PreparedEngine {
    /// The part of [`plan`](Self::plan) that follows the conversion.
    pub(crate) fn make_plan(mut self) -> Result<PlanReport> {
        let model = self.model.reopen()?;
        let (file, mut notices) = (model.converted(), Vec::new());
        let footprint = self.builder.config.footprint(file, self.plan.kv);
        let routing = self.builder.config.routing;
        let activation = self.activation(file, routing, &mut notices)?;
        let (device, simulated) = match self.builder.simulated.clone() {
            Some(device) if device.compute.is_some() => (device, None),
            simulated => (self.measure(file, &footprint, &mut notices)?, simulated),
        };
        let name = match &simulated {
            Some(other) => format!("{}, with the flash of {}", device.name, other.name),
            None => device.name.clone(),
        };
        let watched_tokens = activation.tokens();
        let planner_for = |activation| {
            Planner::new(file.manifest(), footprint.clone(), activation, device.clone())
                .simulating(simulated.clone())
        };
        let planner = planner_for(activation);

        let (budget, useful) = (Bytes::mib(self.memory().0 >> 20), planner.threads(&self.plan));
        let cores = device.compute.iter().flat_map(|it| &it.cores).map(|class| class.count).sum();
        let most = self.builder.asked_threads.map_or(useful, |asked| asked.min(cores));
        // Each takes some memory, and another device may have more cores than the budget can feed.
        let mut divide = |threads| {
            self.demand.set_threads(threads);
            self.demand.plan(budget, 0)
        };
        let affordable = (2..=most.min(PlanFile::MAX_THREADS)).rev().find_map(|it| divide(it).ok());
        let (mut plan, _) = affordable.map_or_else(|| divide(1), Ok).map_err(Error::plan)?;
        planner.solve(&mut plan);
        if plan.dense.is_some_and(|dense| dense.sessions == 0) {
            notices.push("the budget has no room for an accelerator, so the plan has none".into());
        }
        let has_experts = file.manifest().architecture.is_mixture();
        let could_save = routing == Routing::Exact && has_experts && !plan.holds_model;
        let sticky = could_save.then(|| self.activation(file, Routing::STICKY, &mut Vec::new()));
        let sticky = sticky.transpose()?.filter(|watched| watched.tokens() > 0);
        let label = self.builder.model.label();
        let model = (label.as_str(), file.manifest(), &footprint);
        let asked = (self.builder.context, self.builder.config.uses_trained_predictor(file));
        let mut settings = super::report::settings(&plan, &footprint, &device);
        if let Some(dense) =
            plan.dense.filter(|it| it.device == DenseDevice::Gpu && it.sessions > 0)
        {
            match accelerator::describe_gpu(&self.builder.config, dense.sessions) {
                Ok(description) => settings.push(("GPU", description)),
                Err(cause) => notices.push(format!("the GPU was not measured: {cause}")),
            }
        }
        Ok(PlanReport {
            plan: Plan(PlanFile::new(&plan, asked, model, &name)),
            memory: MemoryUse::of(&plan, &footprint, self.demand.needs()),
            forecast: planner.forecast(&plan),
            sticky_forecast: sticky.map(|watched| planner_for(watched).forecast(&plan)),
            settings,
            context: plan.context,
            target: name,
            device: Device(device),
            watched_tokens,
            notices,
        })
    }

    fn activation(
        &self,
        file: &dyn ModelFile,
        routing: Routing,
        notices: &mut Vec<String>,
    ) -> Result<ActivationProfile> {
        let (by_neuron, store) =
            (self.builder.config.reads_neurons(file), Store::of(&self.builder));
        let assumed = ActivationProfile::assumed(file.manifest(), by_neuron);
        let cached = store.as_ref().and_then(|store| store.activation(file, routing, &assumed));
        if !assumed.needs_profiling() || cached.is_some() {
            return Ok(cached.unwrap_or(assumed));
        }
        // The budget may be another device's, and more than this one has.
        let budget = resolve(Budget::Auto).map_or(self.memory(), |free| free.min(self.memory()));
        let Some(watched) = watch(self, budget, routing)? else {
            notices
                .push("there is no room to profile the model, so its hit rate is assumed".into());
            return Ok(assumed);
        };
        store.iter().for_each(|store| store.keep_activation(file, routing, &watched));
        Ok(watched)
    }

    fn measure(
        &self,
        file: &dyn ModelFile,
        footprint: &Footprint,
        notices: &mut Vec<String>,
    ) -> Result<DeviceProfile> {
        let (mut survey, cores) = (
            survey(Survey::thorough, &self.builder.config, &self.plan, footprint),
            Cores::detect(),
        );
        let is_representative = is_representative(&survey, file);
        if !is_representative {
            notices
                .push("the model or the budget is too small to measure the device's speed".into());
            survey.rounds = 1;
        }
        let mut device = survey.run(file, &cores, "ganglion plan").map_err(|cause| {
            Error::new(ErrorKind::System, format_args!("cannot measure the device: {cause}"))
                .about(file.name())
        })?;
        self.builder.callbacks.check_cancelled()?;
        let wanted = self.plan.dense;
        let provider = match wanted.map(|dense| dense.device) {
            Some(DenseDevice::Onnx(provider)) => Some(provider),
            // A GPU is timed each time that an engine starts.
            Some(DenseDevice::Gpu) => None,
            // It takes whole clusters, which only a pack has.
            None => {
                env::var_os("ORT_DYLIB_PATH").and(self.model.pack()).map(|_| Provider::native())
            }
        };
        let room = survey.memory + wanted.map_or(0, |dense| dense.library + dense.sessions);
        if let Some(provider) = provider {
            match accelerator::measure(provider, file, room) {
                Ok(rates) => device.dense.push(rates),
                Err(cause) => notices.push(format!("the accelerator was not measured: {cause}")),
            }
        }
        if let Some(store) = Store::of(&self.builder).filter(|_| is_representative) {
            store.keep_device(file, &cores, &self.builder.config, &device);
        }
        Ok(device)
    }
}
