//! A plan, explained.

use ganglion_plan::{DenseDevice, DeviceProfile, Footprint, Forecast, WeightShares};

use crate::{Bytes, Device, MemoryNeeds, Plan};

/// The result of [`PreparedEngine::plan`](crate::PreparedEngine::plan): a plan, with its explanation
/// and predicted speed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlanReport {
    /// The plan, to keep or to [follow](crate::EngineBuilder::plan).
    pub plan: Plan,
    /// Where its memory goes.
    pub memory: MemoryUse,
    /// The context length: the maximum number of tokens in a prompt and its reply together.
    pub context: usize,
    /// The predicted speed on the CPU alone. An accelerator's work is not counted.
    pub forecast: Forecast,
    /// The predicted speed with [sticky routing](crate::Routing::STICKY). It is present only if the
    /// plan uses exact routing for an MoE model whose experts do not all fit in memory.
    pub sticky_forecast: Option<Forecast>,
    /// The plan's main settings, each as a label and a phrase for people to read.
    pub settings: Vec<(&'static str, String)>,
    /// The name of the device that the plan is for.
    pub target: String,
    /// The device profile: either measured on this machine, or the one that was given.
    pub device: Device,
    /// How many tokens were generated to measure the model's activation profile, or 0 if it was not measured.
    pub watched_tokens: usize,
    /// Warnings for the user.
    pub notices: Vec<String>,
}

/// How a budget is divided when a reply starts. As the KV cache grows, it takes memory from `hot`,
/// `cold` and `stream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The fixed weights (those that every token needs) as far as they fit, plus any draft model.
    pub fixed_weights: Bytes,
    /// The hot segment, which caches whole clusters.
    pub hot: Bytes,
    /// The cold segment, which caches single neurons of a sparse model.
    pub cold: Bytes,
    /// The ring buffer that streamed clusters are read into.
    pub stream: Bytes,
    /// An accelerator's library and sessions.
    pub accelerator: Bytes,
    /// Memory that the weight cache does not need.
    pub spare: Bytes,
    /// The tokenizer, activations, threads and [`host_memory`](crate::EngineBuilder::host_memory).
    pub other: Bytes,
}

impl MemoryUse {
    pub(super) fn of(plan: &ganglion_plan::Plan, model: &Footprint, needs: MemoryNeeds) -> Self {
        let (WeightShares { fixed, cache }, tuning) =
            (plan.decoding_shares(model, 0), &plan.tuning);
        let outside = model.whole_cache() - cache;
        let cold = ((tuning.split(1).cold.unwrap_or(0.0) * cache as f32) as usize).min(outside);
        let stream = if outside > 0 { tuning.stream.to_usize().min((cache - cold) / 2) } else { 0 };
        let pooled = if plan.pins_fixed { cache } else { cache + fixed - model.least_fixed };
        let fixed = fixed + needs.fixed_weights.to_usize() - model.least_fixed;
        let accelerator = plan.dense.map_or(0, |dense| dense.library + dense.sessions);
        let spare = plan.pool.saturating_sub(plan.step_bytes(plan.decode) + pooled);
        Self {
            fixed_weights: fixed.into(),
            hot: (cache - cold - stream).into(),
            cold: cold.into(),
            stream: stream.into(),
            accelerator: accelerator.into(),
            spare: spare.into(),
            other: plan
                .budget
                .to_usize()
                .saturating_sub(fixed + cache + accelerator + spare)
                .into(),
        }
    }
}

pub(super) fn settings(
    plan: &ganglion_plan::Plan,
    model: &Footprint,
    device: &DeviceProfile,
) -> Vec<(&'static str, String)> {
    let (tuning, by_neuron) = (&plan.tuning, model.neurons.neurons > 0);
    let by_batch = |share: fn(&ganglion_plan::BatchSplit) -> f32| {
        let each =
            tuning.splits.iter().map(|it| format!("{:.0}% at {}", 100.0 * share(it), it.rows));
        each.collect::<Vec<_>>().join(", ") + " rows"
    };
    let (mut left, classes) = (plan.threads, device.compute.iter().flat_map(|it| &it.cores));
    let seats = classes.map(|class| {
        let count = class.count.min(left);
        left -= count;
        format!("{count} of {} at {} GB/s", class.count, class.matrix_gb_per_s)
    });
    let seats = seats.collect::<Vec<_>>().join(", ");
    let clusters: usize = model.classes.iter().map(|class| class.clusters).sum();
    let size =
        if by_neuron { tuning.longest_read.to_usize() } else { model.whole_cache() / clusters };
    let flash = device.flash.table().iter().map(|&(_, rate)| rate).max().unwrap_or(0) as f64 / 1e9;
    let memory = device.memory_bandwidth / 1e9;
    let mut settings = vec![
        ("Bandwidth", format!("memory {memory:.1} GB/s, flash up to {flash:.1} GB/s")),
        ("Threads", format!("{}, on cores: {seats}", plan.threads)),
        ("Hot set", format!("{} of {clusters} clusters", tuning.hot_set.len())),
        ("Reads", format!("up to {} of {} KiB at once", tuning.read_depth, size >> 10)),
        ("Prefetch depth", tuning.prefetch_depth.unwrap_or(0).to_string()),
        ("Prefill chunk", format!("up to {} tokens", tuning.prefill_chunk)),
        ("Draft length", format!("up to {} tokens", tuning.draft_length)),
    ];
    for rates in &device.dense {
        let each = rates.batches.iter().map(|it| format!("{} at {}", it.resident, it.rows));
        let (provider, each) = (rates.provider, each.collect::<Vec<_>>().join(", "));
        settings.push((
            "Accelerator",
            format!("{provider}, in billions of weights a second: {each} rows"),
        ));
    }
    if by_neuron {
        settings.push(("Cold share", by_batch(|split| split.cold.unwrap_or(0.0))));
    }
    if plan.dense.is_some_and(|dense| dense.sessions > 0 && dense.device != DenseDevice::Gpu) {
        settings.push(("Accelerator's share", by_batch(|split| split.dense)));
    }
    settings
}
