//! Finding out which of the needed neurons are in memory, and how to read the rest.

use std::time::Duration;

use bevy_ecs::prelude::*;
use ganglion_model::BundleRow;
use ganglion_plan::USUAL_OPEN_GATES;
use ganglion_trace::ClusterUse;

use super::{Cold, Located, Masks, ReadTimes, glean::Gleanings, reads::NeuronReads};
use crate::{
    Counters, Error, Reading,
    cache::{Place, Residency},
    world::{BAND_ROWS, Fault, Routes, Step, Tracer},
};

/// What the current layer needs of one of its clusters. Only a model with a predictor has this.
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

    /// The share of its neurons that such a row needs, on average, from 0 to 1.
    pub fn share(&self) -> f32 {
        self.share
    }

    /// How many of its neurons are needed, and not in memory.
    pub fn missing(&self) -> usize {
        self.missing
    }

    /// How long this device would be busy with the missing neurons, if they were read that way.
    pub fn read_time(&self, reading: Reading) -> Duration {
        self.times[reading as usize]
    }
}

/// The neurons that this layer has found in the cold segment.
#[derive(Resource)]
pub(super) struct ColdHits(pub Vec<Located>);

/// Tells the policies what the layer needs of each of its clusters.
pub(super) fn survey(
    step: Step,
    routes: Res<Routes>,
    masks: Res<Masks>,
    times: Res<ReadTimes>,
    cold: Single<&Cold>,
    counters: Query<&Counters>,
    mut clusters: Query<(&Residency, &mut Firing)>,
) -> Result {
    let Some(bundles) = &step.layer()?.bundles else { return Ok(()) };
    let (bundle, rows) = (bundles.bundle, step.live_rows(step.layer_id())?.count());
    let counters = counters.get(step.batch.model)?;
    let open = match counters.neurons_predicted.saturating_sub(counters.neurons_accelerated) {
        0 => USUAL_OPEN_GATES,
        predicted => counters.open_gates as f64 / predicted as f64,
    };
    let gate = bundle.range(BundleRow::Gate).end;
    let each = |reading| match reading {
        Reading::Cluster => Duration::ZERO,
        Reading::Bundles => times.of(bundle.bytes()),
        Reading::GateFirst => times.of(gate) + times.of(bundle.bytes() - gate).mul_f64(open),
        Reading::Rows => 3 * times.of(bundle.bytes() / 3),
    };
    let each = Reading::ALL.map(each);

    for cluster in &bundles.clusters {
        let (residency, mut firing) = clusters.get_mut(cluster.entity)?;
        let (expert, neurons) = (cluster.expert, cluster.neurons.clone());
        let pairs = masks.pairs(routes.of(expert), neurons.clone());
        let share = pairs as f32 / (rows * neurons.len()).max(1) as f32;
        *firing = Firing { rows, share, ..Firing::default() };
        if pairs > 0 && residency.place != Place::Hot {
            let wanted = masks.wanted(expert, neurons.clone());
            let missing = wanted.filter(|&neuron| !cold.holds(bundles.id(expert, neuron))).count();
            (firing.missing, firing.times) = (missing, each.map(|time| time * missing as u32));
            if residency.place == Place::Flash {
                firing.times[Reading::Cluster as usize] = times.of(neurons.len() * bundle.bytes());
            }
        }
    }
    Ok(())
}

/// Takes the clusters that are not to be read whole away from the cluster cache. Their neurons are
/// hits in the cold segment, or else are given its slots.
pub(super) fn look_up_neurons(
    step: Step,
    fault: Res<Fault>,
    masks: Res<Masks>,
    tracer: Res<Tracer>,
    clusters: Query<(&Residency, &Firing, &Reading)>,
    mut routes: ResMut<Routes>,
    mut cold: Single<&mut Cold>,
    mut hits: ResMut<ColdHits>,
    mut reads: ResMut<NeuronReads>,
    mut gleanings: ResMut<Gleanings>,
) -> Result {
    cold.begin_pass();
    hits.0.clear();
    gleanings.0.clear();
    reads.restart();
    let Some(bundles) = &step.layer()?.bundles else { return Ok(()) };
    // A prompt needs nearly every neuron, and would only flush the segment.
    let keeps = step.batch.is_decode || step.batch.rows() <= BAND_ROWS;
    for (index, cluster) in bundles.clusters.iter().enumerate() {
        if routes.is_accelerated(index) {
            routes.passed_over.push(true);
            continue;
        }
        let (residency, firing, &reading) = clusters.get(cluster.entity)?;
        // From the masks, since a policy can overwrite a `Firing`.
        let is_needed = masks.wanted(cluster.expert, cluster.neurons.clone()).next().is_some();
        let is_cached = residency.place != Place::Flash;
        let is_read_whole = reading == Reading::Cluster && firing.missing > 0;
        routes.passed_over.push(!(is_needed && (is_cached || is_read_whole)));
        reads.missed += firing.missing as u64;
        if !is_needed || is_cached || is_read_whole && !keeps {
            continue;
        }
        if !is_read_whole {
            let usage = if firing.missing > 0 { ClusterUse::Miss } else { ClusterUse::Hit };
            tracer.0.cluster_use(step.layer_id().0, index, usage);
        }
        for neuron in masks.wanted(cluster.expert, cluster.neurons.clone()) {
            let at = |place| Located::new(cluster.expert, neuron, place);
            let offset = (neuron - cluster.neurons.start) * bundles.bundle.bytes();
            match (cold.find(bundles.id(cluster.expert, neuron)), is_read_whole) {
                (Some(slot), false) => hits.0.push(at(slot)),
                (None, false) => reads.push(at(0), cluster.offset + offset as u64, reading),
                (Some(_), true) => {}
                (None, true) => gleanings.0.push(at(0)),
            }
        }
    }
    // Only now, so that no miss takes the slot of a hit that had yet to be found.
    if keeps && let Err(cause) = reads.find_homes(&mut cold).and(gleanings.find_homes(&mut cold)) {
        fault.raise(Error::memory(cause));
    }
    Ok(())
}
