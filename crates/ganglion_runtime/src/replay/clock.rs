//! Simulated time: one flash queue, and compute that runs as fast as memory delivers weights.
//!
//! That is true of decoding one token. A step of many rows takes longer than this says.

use std::{collections::VecDeque, time::Duration};

use bevy_app::App;
use bevy_ecs::{
    entity::EntityHashMap, prelude::*, schedule::ScheduleConfigs, system::ScheduleSystem,
};
use ganglion_flash::ALIGN;
use ganglion_plan::DeviceProfile;

use crate::{
    policy::Playback,
    schedule::{Layer, LayerSet, Stage},
    step::{Mask, Masks},
    usage::Counters,
    weights::{Needs, NeuronCache, NeuronCluster, Reading, Transfer, Transfers, Urgency},
};

#[derive(Default, Resource)]
pub(super) struct Clock {
    /// How far compute has got.
    pub now: Duration,
    /// How much of that it has waited.
    pub stall: Duration,
    pub late_prefetches: u64,
    /// When this layer's reads could start.
    looked_up: Duration,
    /// When the flash queue will have served all that it has been given.
    flash_free: Duration,
    /// When each cluster's latest read lands or, if that is later, it was last computed.
    ready: EntityHashMap<Duration>,
    /// What this layer has yet to compute, in order, and how long each takes.
    waiting: VecDeque<(Entity, Duration)>,
    /// How many of the first of those were in memory at the lookup.
    hits: usize,
}

/// The simulated device.
#[derive(Resource)]
struct Device(DeviceProfile);

impl Device {
    fn compute(&self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 / self.0.memory_bandwidth)
    }
}

/// Stands for a layer's missing neurons among its clusters.
const NEURONS: Entity = Entity::PLACEHOLDER;

/// Adds the systems that stand in for the queues and the reads.
pub(super) fn plugin(app: &mut App, device: &DeviceProfile) {
    use LayerSet::*;

    let hits = |mut clock: ResMut<Clock>| {
        let hits = clock.hits;
        clock.compute_waiting(hits);
    };
    let systems = (
        (dispatch, read_neurons).chain().in_set(Dispatch).after(Stage::Placement),
        hits.in_set(DenseCompute).ambiguous_with(Stage::Barrier),
        (read_clusters, finish_layer)
            .chain()
            .in_set(SparseCompute)
            .after(Prefetch)
            .after(DenseCompute),
    );
    app.init_resource::<Clock>()
        .insert_resource(Device(device.clone()))
        .add_systems(Layer, systems);
}

/// The systems that wait for a layer's reads on the clock.
pub(super) fn wait() -> ScheduleConfigs<ScheduleSystem> {
    let wait = |mut clock: If<ResMut<Clock>>| {
        let landed = clock.all_landed();
        clock.wait_until(landed);
    };
    (read_clusters, wait).chain()
}

impl Clock {
    fn ready(&self, cluster: Entity) -> Duration {
        self.ready.get(&cluster).copied().unwrap_or_default()
    }

    fn all_landed(&self) -> Duration {
        self.waiting.iter().map(|&(cluster, _)| self.ready(cluster)).max().unwrap_or_default()
    }

    /// Queues a read of `bytes` that cannot begin before `start`, and returns when it lands.
    fn read(&mut self, Device(device): &Device, bytes: u64, start: Duration) -> Duration {
        self.flash_free = self.flash_free.max(start) + device.flash.service_time(bytes);
        self.flash_free + device.flash.latency()
    }

    fn wait_until(&mut self, time: Duration) {
        self.stall += time.saturating_sub(self.now);
        self.now = self.now.max(time);
    }

    /// Computes the first `count` of the waiting clusters, each once it has landed.
    fn compute_waiting(&mut self, count: usize) {
        for _ in 0..count {
            let Some((cluster, time)) = self.waiting.pop_front() else { return };
            self.wait_until(self.ready(cluster));
            (self.now, self.hits) = (self.now + time, self.hits.saturating_sub(1));
            self.ready.insert(cluster, self.now);
        }
    }
}

/// Takes the clock through a layer's mixer, and lists its clusters in the order of their landing.
fn dispatch(
    needs: Needs,
    (device, masks): (Res<Device>, Res<Masks>),
    clusters: Query<&NeuronCluster>,
    transfers: Single<&Transfers>,
    clock: ResMut<Clock>,
) -> Result {
    let (clock, layer) = (clock.into_inner(), needs.layer().shape);
    clock.now += device.compute(layer.fixed_bytes);
    clock.looked_up = clock.now;

    let demands = transfers.iter().filter(|transfer| transfer.urgency == Urgency::Demand);
    let misses = demands.filter_map(|transfer| transfer.to);
    let mut cached: Vec<_> =
        needs.clusters().filter(|&own| misses.clone().all(|miss| miss != own)).collect();
    cached.sort_by_key(|&cluster| clock.ready(cluster));
    clock.hits = cached.partition_point(|&cluster| clock.ready(cluster) <= clock.now);
    clock.late_prefetches += (cached.len() - clock.hits) as u64;
    for entity in cached.into_iter().chain(misses) {
        let cluster = clusters.get(entity)?;
        let bytes = match layer.bundle_bytes {
            0 => cluster.shape.bytes,
            bundle => (masks.wanted(cluster.expert(), cluster.neurons()).count() * bundle) as u64,
        };
        clock.waiting.push_back((entity, device.compute(bytes)));
    }
    Ok(())
}

/// Reads each missing neuron by itself, and keeps those that land whole.
fn read_neurons(
    needs: Needs,
    (device, masks): (Res<Device>, Res<Masks>),
    mut cache: Single<&mut NeuronCache>,
    mut counters: Single<&mut Counters>,
    clock: ResMut<Clock>,
) {
    let (clock, shape, mut whole) = (clock.into_inner(), needs.layer().shape, 0);
    let (bundle, gate) = (shape.bundle_bytes as u64, shape.gate_bytes as u64);
    cache.close();
    for index in 0..cache.misses.len() {
        let miss = cache.misses[index];
        let mut routes = needs.routes.of(miss.at.expert as usize);
        let is_open = routes.any(|route| masks.has(Mask::Open, route, miss.at.neuron as usize));
        let reads: &[u64] = match miss.reading {
            Reading::Cluster => &[],
            Reading::Bundles => &[bundle],
            Reading::GateFirst => &[gate, bundle - gate][..1 + usize::from(is_open)],
            Reading::Rows => &[bundle / 3; 3],
        };
        // A read that starts anywhere touches a block more.
        for bytes in reads.iter().map(|bytes| bytes + ALIGN as u64) {
            let landed = clock.read(&device, bytes, clock.looked_up);
            clock.ready.insert(NEURONS, landed);
            (counters.flash_bytes, whole) =
                (counters.flash_bytes + bytes, whole + bytes - ALIGN as u64);
        }
        if is_open || miss.reading != Reading::GateFirst {
            cache.keep(miss);
        }
    }
    let hits = cache.hits.iter().filter(|hit| hit.reading != Reading::Cluster).count() as u64;
    clock.waiting.insert(clock.hits, (NEURONS, device.compute(whole)));
    // The cold segment's hits are in memory, as the model's entity always is.
    clock.waiting.push_front((needs.batch.model, device.compute(hits * bundle)));
    clock.hits += 1;
}

/// Carries out the transfers.
fn read_clusters(
    device: If<Res<Device>>,
    clusters: Query<&NeuronCluster>,
    model: Single<(&mut Transfers, &mut Counters)>,
    mut clock: If<ResMut<Clock>>,
) -> Result {
    let (mut transfers, mut counters) = model.into_inner();
    for Transfer { from, to, deferred, .. } in transfers.drain(..) {
        let Some(to) = to else { continue };
        let mut start =
            if deferred { clock.looked_up.max(clock.all_landed()) } else { clock.looked_up };
        if let Some(from) = from {
            let place = clock.waiting.iter().position(|&(cluster, _)| cluster == from);
            clock.compute_waiting(place.map_or(0, |place| place + 1));
            start = start.max(clock.ready(from));
        }
        let bytes = clusters.get(to)?.shape.bytes;
        let landed = clock.read(&device, bytes, start);
        clock.ready.insert(to, landed);
        counters.flash_bytes += bytes;
    }
    Ok(())
}

fn finish_layer(
    needs: Needs,
    device: Res<Device>,
    playback: Res<Playback>,
    mut clock: ResMut<Clock>,
) {
    clock.compute_waiting(usize::MAX);
    if needs.batch.layer + 1 == needs.layers().len() {
        clock.now += device.compute(playback.recording.geometry.output_bytes);
    }
}
