//! Replay: the real policies and the real cache over a recording, with no weights.
//!
//! The world has the engine's schedules and sets. Only the systems that need a model are missing:
//! routes come from the recording, and a clock stands in for the reads and the compute.

mod clock;
mod record;

use std::{
    panic::{self, AssertUnwindSafe},
    sync::Arc,
    time::Duration,
};

use bevy_app::App;
use bevy_ecs::prelude::*;
use clock::Clock;
use ganglion_plan::{Bytes, DeviceProfile, Tactics};
use ganglion_trace::recording::{CacheTactics, LayerRecord, Recording};
pub use record::Record;
pub(crate) use record::{Tape, record_plugin};

use crate::{
    Counters, Error, Executor, Layer, LayerSet, Policy, Stage, Token, TokenSet,
    cache::{Cache, Classes, spawn_cache},
    executor::{Streaming, build},
    layer::lookup::look_up,
    neurons::Sparsity,
    policy::Stages,
    schedule::SchedulePlugin,
    world::{Batch, CurrentLayer, LayerId, Needs, Routes},
};

/// What a policy did with a recording.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Replayed {
    /// The cache's mean size over the steps.
    pub cache_bytes: u64,
    /// What the cache did in all. The fill at the start is not counted.
    pub all: Counters,
    /// What it did in the steps that decode.
    pub decode: Counters,
    /// How many right guesses had yet to land when their layer needed them, on the simulated device.
    pub late_prefetches: u64,
    /// How many rows the steps that decode had.
    pub decode_tokens: u64,
    /// How long those steps took on the simulated device.
    pub decode_time: Duration,
    /// How much of that time compute waited for flash.
    pub decode_stall: Duration,
}

/// The recording, and the step that is being replayed.
#[derive(Resource)]
pub(crate) struct Playback {
    pub recording: Arc<Recording>,
    pub step: usize,
    cache_bytes: u64,
}

impl Playback {
    pub fn layer(&self, layer: usize) -> &LayerRecord {
        &self.recording.steps[self.step].layers[layer]
    }
}

/// Runs `policy` over `recording`, with a cache of `cache_bytes` or else of the recorded sizes.
///
/// With the recorded sizes and the run's own policy, every hit and miss is
/// the run's. Times are those of `device`, whose compute takes as long as its memory needs to
/// deliver the weights.
///
/// # Errors
///
/// If the cache has no size, or no room for a cluster; or if the policy fails.
pub fn replay(
    recording: &Arc<Recording>,
    policy: &Policy,
    cache_bytes: Option<u64>,
    device: &DeviceProfile,
) -> Result<Replayed, Error> {
    let mut tactics = Tactics::default();
    if let Some(CacheTactics { stream_bytes, prefetch_depth, hot_set, .. }) = &recording.tactics {
        (tactics.stream, tactics.prefetch_depth) = (Bytes(*stream_bytes), *prefetch_depth);
        tactics.hot_set = hot_set[..].into();
    }
    let run = || run(&mut world(recording, &tactics, policy, cache_bytes, device)?, cache_bytes);
    panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|cause| Err(Error::of_panic(&*cause)))
}

fn world(
    recording: &Arc<Recording>,
    tactics: &Tactics,
    policy: &Policy,
    cache_bytes: Option<u64>,
    device: &DeviceProfile,
) -> Result<App, Error> {
    let mut app = App::empty();
    app.add_plugins(SchedulePlugin { executor: Executor::SingleThreaded, accelerated: false })
        .add_systems(Token, (resize.in_set(TokenSet::Reserve), run_layers.in_set(TokenSet::Layers)))
        .add_systems(
            Layer,
            (
                route.in_set(LayerSet::Predict),
                count_hits.in_set(LayerSet::Lookup).after(look_up),
                clock::tick.in_set(LayerSet::Merge),
            ),
        );
    policy.build(&mut app, Sparsity::None);
    Stages::install(&mut app, |stage| stage != Stage::Predict && !stage.is_for_neurons());

    let (world, geometry) = (app.world_mut(), &recording.geometry);
    let model = world.spawn_empty().id();
    let first = geometry.first_cache_bytes.map_or(0, |first| cache_bytes.unwrap_or(first));
    spawn_cache(world, model, geometry, tactics, &[], first);
    let least = world.resource::<Classes>().least();
    if let Some(bytes) = cache_bytes.filter(|&bytes| bytes < least) {
        return Err(Error::CacheTooSmall { bytes: Bytes(bytes), least: Bytes(least) });
    }
    world.insert_resource(Batch::new(model));
    world.insert_resource(Clock::new(device.clone()));
    world.insert_resource(Playback { recording: Arc::clone(recording), step: 0, cache_bytes: 0 });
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
        let mut playback = world.resource_mut::<Playback>();
        (playback.step, playback.cache_bytes) = (index, bytes);
        let mut batch = world.resource_mut::<Batch>();
        (batch.is_decode, _) = (step.decode, batch.rows.clone_from(&step.rows));

        let before = world.resource::<Clock>().times();
        world.run_schedule(Token);
        world.clear_trackers();
        let counters = world.get::<Counters>(model).copied().unwrap_or_default();
        let change = counters.since(std::mem::replace(&mut result.all, counters));
        if step.decode && !step.layers.is_empty() {
            let (now, stall) = world.resource::<Clock>().times();
            result.decode = result.decode.plus(change);
            result.decode_tokens += step.rows.len() as u64;
            result.decode_time += now - before.0;
            result.decode_stall += stall - before.1;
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

fn resize(
    playback: Res<Playback>,
    batch: Res<Batch>,
    mut cache: Cache,
    mut streaming: ResMut<Streaming>,
) -> Result {
    streaming.0 = !cache.resize(playback.cache_bytes, batch.rows())?;
    Ok(())
}

fn run_layers(world: &mut World) {
    let playback = world.resource::<Playback>();
    for layer in 0..playback.recording.steps[playback.step].layers.len() {
        world.resource_mut::<CurrentLayer>().0 = LayerId(layer);
        world.run_schedule(Layer);
    }
}

fn route(playback: Res<Playback>, current: Res<CurrentLayer>, mut routes: ResMut<Routes>) {
    routes.choices.clone_from(&playback.layer(current.0.0).choices);
    routes.sort(playback.recording.geometry.layers[current.0.0].experts);
}

/// With everything in memory there is no lookup.
fn count_hits(needs: Needs, streaming: Res<Streaming>, mut counters: Single<&mut Counters>) {
    let hits = if streaming.0 { 0 } else { needs.clusters().count() as u64 };
    (counters.lookups, counters.hits) = (counters.lookups + hits, counters.hits + hits);
}
