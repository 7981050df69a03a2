//! Finding out which of the needed neurons are in memory, and how to read the rest.

use std::time::Duration;

use bevy_ecs::prelude::*;
use ganglion_plan::USUAL_OPEN_GATES;
use ganglion_trace::{ClusterUse, recording::LayerShape};

use super::{Located, Neuron, NeuronCache, ReadTimes};
use crate::{
    compute::BAND_ROWS,
    executor::Streaming,
    step::{Batch, Bypass, Mask, Masks, Routes, Tracer},
    usage::Counters,
    weights::{ClusterMap, Needs, NeuronCluster, Place, Residency},
};

/// How a cluster's missing neurons are read from flash. Only models with a predictor have this component.
#[derive(Clone, Component, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reading {
    /// One read per neuron's bundle (its gate, up and down rows). Reads of nearby neurons are merged.
    #[default]
    Bundles,
    /// The gate row first, then the up and down rows only if the gate's output is nonzero.
    GateFirst,
    /// One read per row, as if the three matrices were stored separately.
    Rows,
    /// One read for the whole cluster, as in a model without a predictor.
    Cluster,
}

impl Reading {
    /// In discriminant order.
    pub(crate) const ALL: [Self; 4] = [Self::Bundles, Self::GateFirst, Self::Rows, Self::Cluster];
}

/// How much of a cluster the current layer needs. Only models with a predictor have this component.
#[derive(Clone, Component, Copy, Debug, Default)]
#[require(Reading)]
pub struct Firing {
    rows: usize,
    share: f32,
    missing: usize,
    /// For each of [`Reading::ALL`].
    times: [Duration; Reading::ALL.len()],
}

impl Firing {
    /// How many of the step's rows go through the layer.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The mean fraction of the cluster's neurons that one of those rows needs, from 0 to 1.
    pub fn share(&self) -> f32 {
        self.share
    }

    /// How many of the cluster's neurons are needed, but are not in memory.
    pub fn missing(&self) -> usize {
        self.missing
    }

    /// The estimated time that the storage device needs to read the missing neurons in the given way.
    pub fn read_time(&self, reading: Reading) -> Duration {
        self.times[reading as usize]
    }
}

/// Tells the policies what the layer needs of each of its clusters.
pub(super) fn survey(
    needs: Needs,
    masks: Res<Masks>,
    cold: Single<(&NeuronCache, &ReadTimes)>,
    counters: Query<&Counters>,
    mut clusters: Query<(&NeuronCluster, &Residency, &mut Firing)>,
) -> Result {
    let (layer, rows, (cache, times)) = (needs.layer(), needs.routes.live_rows(), *cold);
    let LayerShape { bundle_bytes: bundle @ 1.., gate_bytes: gate, .. } = layer.shape else {
        return Ok(());
    };
    let counters = counters.get(needs.batch.model)?;
    let open = match counters.neurons_predicted.saturating_sub(counters.neurons_accelerated) {
        0 => USUAL_OPEN_GATES,
        predicted => counters.open_gates as f64 / predicted as f64,
    };
    let each = Reading::ALL.map(|reading| match reading {
        Reading::Cluster => Duration::ZERO,
        Reading::Bundles => times.of(bundle),
        Reading::GateFirst => times.of(gate) + times.of(bundle - gate).mul_f64(open),
        Reading::Rows => 3 * times.of(bundle / 3),
    });

    for &entity in &layer.clusters {
        let (cluster, residency, mut firing) = clusters.get_mut(entity)?;
        let (expert, neurons) = (cluster.expert(), cluster.neurons());
        let pairs = masks.pairs(needs.routes.of(expert), neurons.clone());
        let share = pairs as f32 / (rows * neurons.len()).max(1) as f32;
        *firing = Firing { rows, share, ..Firing::default() };
        if pairs > 0 && residency.place != Place::Hot {
            let wanted = masks.wanted(expert, neurons.clone());
            let missing = wanted.filter(|&it| !cache.holds(layer.neuron_id(expert, it))).count();
            (firing.missing, firing.times) = (missing, each.map(|time| time * missing as u32));
            if residency.place == Place::Flash {
                firing.times[Reading::Cluster as usize] = times.of(neurons.len() * bundle);
            }
        }
    }
    Ok(())
}

/// Takes the clusters that are not to be read whole away from the hot segments, and lists their needed
/// neurons as the cold segment's hits and misses.
///
/// In decoding it lists those of a cluster that is read whole too, for them to be copied. The next
/// token needs many of the same neurons, and would otherwise read the whole cluster again.
pub(crate) fn look_up_neurons(
    batch: Res<Batch>,
    masks: Res<Masks>,
    tracer: Res<Tracer>,
    maps: Query<&ClusterMap>,
    clusters: Query<(&NeuronCluster, &Residency, &Firing, &Reading)>,
    mut routes: ResMut<Routes>,
    mut cache: Single<&mut NeuronCache>,
) -> Result {
    cache.begin_pass();
    let layer = &maps.get(batch.model)?.0[batch.layer];
    // A prompt needs nearly every neuron, and would only flush the segment.
    let keeps = batch.is_decode || batch.rows() <= BAND_ROWS;
    for (index, &entity) in layer.clusters.iter().enumerate() {
        if layer.shape.bundle_bytes == 0 || routes.bypass(index).is_some() {
            continue;
        }
        let (cluster, residency, firing, &reading) = clusters.get(entity)?;
        // From the masks, since a policy can overwrite a `Firing`.
        let mut wanted = masks.wanted(cluster.expert(), cluster.neurons()).peekable();
        let (is_needed, is_cached) = (wanted.peek().is_some(), residency.place != Place::Flash);
        let is_read_whole = reading == Reading::Cluster && firing.missing > 0;
        if !(is_needed && (is_cached || is_read_whole)) {
            routes.set_bypass(index, Bypass::ByNeuron);
        }
        cache.missed += firing.missing as u64;
        if !is_needed || is_cached || is_read_whole && !keeps {
            continue;
        }
        if !is_read_whole {
            let usage = if firing.missing > 0 { ClusterUse::Miss } else { ClusterUse::Hit };
            tracer.0.cluster_use(batch.layer, index, usage);
        }
        let reading =
            if reading == Reading::Cluster && !is_read_whole { Reading::Bundles } else { reading };
        for neuron in wanted {
            let at = Located { expert: cluster.expert() as u32, neuron: neuron as u32, place: 0 };
            let id = layer.neuron_id(cluster.expert(), neuron) as u32;
            cache.look_up(Neuron { at, id, cluster: entity, reading });
        }
    }
    if keeps {
        cache.admit_misses();
    }
    Ok(())
}

/// Counts what a layer of bundles needed, and how much of that was in memory.
pub(crate) fn count_neurons(
    needs: Needs,
    masks: Res<Masks>,
    streaming: Res<Streaming>,
    cache: Option<Single<&NeuronCache>>,
    mut counters: Query<&mut Counters>,
) -> Result {
    let (counters, layer) = (&mut *counters.get_mut(needs.batch.model)?, needs.layer());
    counters.neurons_offered += masks.capacity(layer.neurons);
    counters.neurons_predicted += masks.count(Mask::Predicted);
    counters.open_gates += masks.count(Mask::Open);
    counters.neurons_fired += masks.count(Mask::Fired);
    if layer.shape.bundle_bytes > 0 {
        let (wanted, missed) =
            (masks.wanted_count(), cache.filter(|_| streaming.0).map_or(0, |it| it.missed));
        counters.neuron_lookups += wanted;
        counters.neuron_hits += wanted.saturating_sub(missed);
    }
    Ok(())
}
