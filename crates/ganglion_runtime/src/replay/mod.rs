//! Replay: runs the real policies and cache index over a recording, without any weights.
//!
//! The world has the engine's schedules and sets, without the systems that need a model. Routes come from the
//! recording, and a simulated clock stands in for reads and compute.

pub(crate) mod belady;
mod clock;
mod record;

use std::{
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::Duration,
};

use bevy_app::App;
use bevy_ecs::{prelude::*, schedule::ScheduleConfigs, system::ScheduleSystem};
use clock::Clock;
use ganglion_plan::{Bytes, DeviceProfile, Tuning};
use ganglion_trace::recording::{CacheTuning, Recording};
pub use record::Record;
pub(crate) use record::{ActiveRecording, record_plugin};

use crate::{
    error::Error,
    executor::{Executor, Streaming, build},
    policy::{Playback, Policy},
    queues,
    schedule::{Layer, LayerSet, ReserveSet, SchedulePlugin, Token, TokenSet},
    stage::{Replacements, install_stages},
    step::{self, Batch, Mask, Masks, Routes},
    usage::Counters,
    weights::{self, ClusterCache, ClusterMap, Needs, Split, cache::look_up, neurons},
};

/// Systems for [`Stage::Barrier`](crate::Stage) that wait for all of a layer's reads that have a slot. In a
/// replay they advance the simulated clock instead.
///
/// Order them before [`LayerSet::DenseCompute`] to make reads block all compute, or after it to compute the
/// hits while the reads are in flight.
pub fn wait_for_reads() -> ScheduleConfigs<ScheduleSystem> {
    (queues::neurons::wait_for_neurons, queues::cpu::wait_for_clusters, clock::wait()).chain()
}

/// The result of replaying a recording under a policy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Replayed {
    /// The cache's mean size over the steps.
    pub cache_bytes: u64,
    /// The cache's counters over all steps, excluding the initial fill.
    pub all: Counters,
    /// The cache's counters over the decoding steps.
    pub decode: Counters,
    /// How many useful prefetches were still in flight when their layer needed them, on the simulated device.
    pub late_prefetches: u64,
    /// The number of rows in the decoding steps.
    pub decode_tokens: u64,
    /// The duration of the decoding steps on the simulated device.
    pub decode_time: Duration,
    /// How much of that time compute waited for flash.
    pub decode_stall: Duration,
}

/// Runs `policy` over `recording`, with a cache of `cache_bytes` or else of the recorded sizes.
///
/// With the recorded sizes and the recorded run's policy, the hits and misses are exactly that run's. Times
/// are simulated for `device`, assuming that compute is limited by memory bandwidth.
///
/// # Errors
///
/// If the cache has no size, or no room for a cluster; or if the policy fails, or replaces the router.
pub fn replay(
    recording: &Arc<Recording>,
    policy: &Policy,
    cache_bytes: Option<u64>,
    device: &DeviceProfile,
) -> Result<Replayed, Error> {
    let mut tuning = Tuning::default();
    if let Some(CacheTuning { stream_bytes, prefetch_depth, hot_set, .. }) = &recording.tuning {
        (tuning.stream, tuning.prefetch_depth) = (Bytes(*stream_bytes), *prefetch_depth);
        tuning.hot_set = hot_set[..].into();
    }
    let run = || run(&mut world(recording, &tuning, policy, cache_bytes, device)?, cache_bytes);
    panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|cause| Err(Error::of_panic(&*cause)))
}

fn world(
    recording: &Arc<Recording>,
    tuning: &Tuning,
    policy: &Policy,
    cache_bytes: Option<u64>,
    device: &DeviceProfile,
) -> Result<App, Error> {
    let (mut app, geometry) = (App::empty(), &recording.geometry);
    let by_neuron = !geometry.read_rates.is_empty();
    let schedules = SchedulePlugin {
        executor: Executor::SingleThreaded,
        accelerated: false,
        routes_early: false,
    };
    let count = (
        count_hits.in_set(LayerSet::Lookup).after(look_up),
        neurons::count_neurons.in_set(LayerSet::Merge),
    );
    app.add_plugins((schedules, step::plugin, weights::index_plugin))
        .add_systems(
            Token,
            (find_streaming.in_set(ReserveSet::Refill), run_layers.in_set(TokenSet::Layers)),
        )
        .add_systems(Layer, (route.in_set(LayerSet::Predict), count));
    clock::plugin(&mut app, device);
    if by_neuron {
        neurons::index_plugin(&mut app);
        neurons::spawn_index(app.world_mut(), geometry).map_err(Error::from_system)?;
    }
    policy.build(&mut app, by_neuron);
    if app.world().non_send::<Replacements>().predictor.is_some() {
        return Err(Error::LivePolicy(policy.name().into()));
    }
    install_stages(&mut app, by_neuron, false);

    let world = app.world_mut();
    let model = world.spawn_empty().id();
    let first = geometry.first_cache_bytes.map_or(0, |first| cache_bytes.unwrap_or(first));
    weights::spawn_cache(world, model, (geometry, tuning, first), |_| ());
    let least = world.resource::<Split>().least;
    if let Some(bytes) = cache_bytes.filter(|&bytes| bytes < least) {
        return Err(Error::CacheTooSmall { bytes: Bytes(bytes), least: Bytes(least) });
    }
    world.insert_resource(Batch::new(model));
    world.insert_resource(Playback { recording: Arc::clone(recording), step: 0 });
    world.schedule_scope(Layer, |world, schedule| build(schedule, world))?;
    Ok(app)
}

fn run(app: &mut App, cache_bytes: Option<u64>) -> Result<Replayed, Error> {
    let world = app.world_mut();
    let (model, mut result) = (world.resource::<Batch>().model, Replayed::default());
    let recording = Arc::clone(&world.resource::<Playback>().recording);
    let (mut sizes, mut steps) = (0_u128, 0);
    for (index, step) in recording.steps.iter().enumerate() {
        let bytes = cache_bytes.or(step.cache_bytes).ok_or(Error::NoCacheSize)?;
        // Zero stands for a suspended engine, which takes no steps.
        let bytes = bytes.max((!step.layers.is_empty()).into());
        let mut split = world.resource_mut::<Split>();
        let cache = bytes.min(split.whole);
        // The plan's share was solved for the recorded size.
        split.restart(cache, step.cold_share.filter(|_| cache_bytes.is_none()));
        world.resource_mut::<Playback>().step = index;
        let mut batch = world.resource_mut::<Batch>();
        (batch.is_decode, _) = (step.decode, batch.rows.clone_from(&step.rows));

        let &Clock { now: started, stall: stalled, .. } = world.resource();
        world.run_schedule(Token);
        world.clear_trackers();
        let counters = world.get::<Counters>(model).copied().unwrap_or_default();
        let change = counters.since(std::mem::replace(&mut result.all, counters));
        if step.decode && !step.layers.is_empty() {
            let &Clock { now, stall, .. } = world.resource();
            result.decode = result.decode.plus(change);
            result.decode_tokens += step.rows.len() as u64;
            result.decode_time += now - started;
            result.decode_stall += stall - stalled;
        }
        if !step.layers.is_empty() {
            (sizes, steps) = (sizes + u128::from(bytes), steps + 1);
        }
    }
    result.cache_bytes =
        sizes.checked_div(steps).map_or(cache_bytes.unwrap_or(0), |mean| mean as u64);
    result.late_prefetches = world.resource::<Clock>().late_prefetches;
    Ok(result)
}

fn find_streaming(
    cache: Single<(&ClusterCache, &mut weights::Transfers)>,
    mut streaming: ResMut<Streaming>,
) {
    let (cache, mut transfers) = cache.into_inner();
    // There is no memory to give back.
    transfers.retain(|transfer| transfer.to.is_some());
    streaming.0 = !cache.is_whole;
}

fn run_layers(world: &mut World) {
    let playback = world.resource::<Playback>();
    for layer in 0..playback.recording.steps[playback.step].layers.len() {
        world.resource_mut::<Batch>().layer = layer;
        world.run_schedule(Layer);
    }
}

fn route(
    playback: Res<Playback>,
    batch: Res<Batch>,
    map: Single<&ClusterMap>,
    mut routes: ResMut<Routes>,
    mut masks: ResMut<Masks>,
) {
    let (record, layer) = (playback.layer(batch.layer), &map.0[batch.layer]);
    routes.choices.clone_from(&record.choices);
    routes.sort(layer.shape.experts);
    if layer.shape.bundle_bytes == 0 {
        return masks.reset(0, 0);
    }
    masks.reset(routes.rows.len(), layer.neurons);
    for (mask, words) in [(Mask::Predicted, &record.predicted), (Mask::Open, &record.open)] {
        (0..).zip(words).for_each(|(word, &bits)| masks.set(mask, 0, word, bits));
    }
    masks.unite(&routes);
}

/// With everything in memory there is no lookup.
fn count_hits(needs: Needs, streaming: Res<Streaming>, mut counters: Single<&mut Counters>) {
    let hits = if streaming.0 { 0 } else { needs.clusters().count() as u64 };
    (counters.lookups, counters.hits) = (counters.lookups + hits, counters.hits + hits);
}
