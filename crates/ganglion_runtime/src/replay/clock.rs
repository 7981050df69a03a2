//! Simulated time: one flash queue, and compute that runs as fast as memory delivers weights.
//!
//! That is true of decoding one token. A step of many rows takes longer than this says.

use std::{collections::VecDeque, time::Duration};

use bevy_ecs::{entity::EntityHashMap, prelude::*};
use ganglion_plan::DeviceProfile;

use super::Playback;
use crate::{
    Counters, NeuronCluster,
    cache::{Transfer, Transfers, Urgency},
    policy::{Overlap, Stages},
    world::Needs,
};

#[derive(Resource)]
pub(super) struct Clock {
    device: DeviceProfile,
    /// How far compute has got.
    now: Duration,
    stall: Duration,
    /// When the flash queue will have served all that it has been given.
    flash_free: Duration,
    /// When each cluster's latest read lands or, if that is later, it was last computed.
    ready: EntityHashMap<Duration>,
    /// The clusters that this layer has yet to compute, in order, with their sizes.
    waiting: VecDeque<(Entity, u64)>,
    pub late_prefetches: u64,
}

impl Clock {
    pub fn new(device: DeviceProfile) -> Self {
        let (now, stall, flash_free, ready, waiting) = Default::default();
        Self { device, now, stall, flash_free, ready, waiting, late_prefetches: 0 }
    }

    /// The time so far, and how much of it was spent waiting.
    pub fn times(&self) -> (Duration, Duration) {
        (self.now, self.stall)
    }

    fn ready(&self, cluster: Entity) -> Duration {
        self.ready.get(&cluster).copied().unwrap_or_default()
    }

    fn all_landed(&self) -> Duration {
        self.waiting.iter().map(|&(cluster, _)| self.ready(cluster)).max().unwrap_or_default()
    }

    fn compute(&mut self, bytes: u64) {
        self.now += Duration::from_secs_f64(bytes as f64 / self.device.memory_bandwidth);
    }

    fn wait_until(&mut self, time: Duration) {
        self.stall += time.saturating_sub(self.now);
        self.now = self.now.max(time);
    }

    /// Computes the first `count` of the waiting clusters, each once it has landed.
    fn compute_waiting(&mut self, count: usize) {
        for _ in 0..count {
            let Some((cluster, bytes)) = self.waiting.pop_front() else { return };
            self.wait_until(self.ready(cluster));
            self.compute(bytes);
            self.ready.insert(cluster, self.now);
        }
    }
}

/// Takes the clock through one layer, and carries out its transfers.
pub(super) fn tick(
    needs: Needs,
    playback: Res<Playback>,
    stages: Res<Stages>,
    clusters: Query<&NeuronCluster>,
    mut counters: Single<&mut Counters>,
    mut transfers: ResMut<Transfers>,
    clock: ResMut<Clock>,
) -> Result {
    let (clock, geometry) = (clock.into_inner(), &playback.recording.geometry);
    clock.compute(geometry.layers[needs.layer()].fixed_bytes);
    let looked_up = clock.now;

    let demands = transfers.0.iter().filter(|transfer| transfer.urgency == Urgency::Demand);
    let misses = demands.filter_map(|transfer| transfer.to);
    let mut cached: Vec<_> =
        needs.clusters().filter(|&own| misses.clone().all(|miss| miss != own)).collect();
    cached.sort_by_key(|&cluster| clock.ready(cluster));
    let hits = cached.partition_point(|&cluster| clock.ready(cluster) <= looked_up);
    clock.late_prefetches += (cached.len() - hits) as u64;
    for cluster in cached.into_iter().chain(misses) {
        clock.waiting.push_back((cluster, clusters.get(cluster)?.shape.bytes));
    }
    if stages.overlap != Overlap::Blocking {
        clock.compute_waiting(hits);
    }

    for Transfer { from, to, deferred, .. } in transfers.0.drain(..) {
        let Some(to) = to else { continue };
        let mut start = if deferred { looked_up.max(clock.all_landed()) } else { looked_up };
        if let Some(from) = from {
            let place = clock.waiting.iter().position(|&(cluster, _)| cluster == from);
            clock.compute_waiting(place.map_or(0, |place| place + 1));
            start = start.max(clock.ready(from));
        }
        let bytes = clusters.get(to)?.shape.bytes;
        clock.flash_free = clock.flash_free.max(start) + clock.device.flash.service_time(bytes);
        clock.ready.insert(to, clock.flash_free + clock.device.flash.latency());
        counters.flash_bytes += bytes;
    }
    if stages.overlap != Overlap::Cluster {
        clock.wait_until(clock.all_landed());
    }
    clock.compute_waiting(usize::MAX);
    if needs.layer() + 1 == geometry.layers.len() {
        clock.compute(geometry.output_bytes);
    }
    Ok(())
}
