//! How long a step takes: its compute, plus the read time that compute cannot hide.
//!
//! Every layer is modelled as the average layer. It has a fixed phase, in which only prefetches can be
//! read, and then its clusters. Dense, MoE and sparse models differ in what is known during the fixed
//! phase.
//!
//! The overheads, and `overlapped`, were fitted to Granite 1B-A400M, SmolLM2-1.7B and a synthetic
//! sparse 7B on an AMD Zen 3, and `RING_STALL` on a Zen 4. Nothing was fitted to recurrent layers.

use ganglion_flash::ALIGN;

use super::{reuse::Reuse, speeds::Speeds, work::Work};
use crate::{Tuning, USUAL_OPEN_GATES};

/// The position in its sequence that a row is taken to have.
pub(super) const POSITION: usize = 128;
/// A layer's time besides its products: norms, RoPE and thread synchronisation.
const LAYER_OVERHEAD: f64 = 30e-6;
/// What the lookup and the policies add to a layer whose needs are not known in advance.
const POLICY_OVERHEAD: f64 = 80e-6;
/// What it takes to wake the threads that slept while a layer waited for flash.
const WAKING: f64 = 100e-6;
/// How long flash would idle per read with a ring of one slot, while the threads that waited for the
/// read wake and catch up. The idle time is inversely proportional to the ring's length.
const RING_STALL: f64 = 400e-6;

/// A step's time in seconds, and where it goes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StepTime {
    pub total: f64,
    /// What it would take with every weight in memory.
    pub compute: f64,
    /// How much of that is the clusters'.
    pub clusters: f64,
    /// How long flash is busy.
    pub flash: f64,
    /// Whether the arithmetic takes longer than fetching the weights from memory.
    pub is_arithmetic: bool,
    pub read_bytes: f64,
    pub hit_rate: f64,
}

/// Steps of some number of rows.
pub(super) struct Steps<'a> {
    pub work: &'a Work,
    pub speeds: &'a Speeds<'a>,
    pub reuse: &'a Reuse,
    /// For each rank of a predicted expert, how often the prediction is right.
    pub guesses: &'a [f32],
    pub rows: f64,
    /// How many of the rows get logits.
    pub outputs: f64,
    /// The bytes of keys and values that the step attends to, and of states that it reads and writes.
    pub kv: f64,
    /// The bytes of clusters that one row needs.
    pub row: f64,
    pub by_neuron: bool,
}

impl Steps<'_> {
    /// The time with a `cache` of this size, of which `cold` is for single neurons.
    pub fn time(&self, tuning: &Tuning, cache: f64, cold: f64) -> StepTime {
        let (work, speeds, needed) = (self.work, self.speeds, self.reuse.needed());
        let macs = work.macs(needed, self.rows * self.row);
        let clusters = match work.bundle {
            Some(_) if self.by_neuron => {
                let picking =
                    speeds.gather(self.rows * self.row * (1.0 + 2.0 * USUAL_OPEN_GATES) / 3.0);
                picking.min(speeds.product(work.clusters.bytes, self.rows * work.clusters.count))
            }
            _ => speeds.product(needed, macs),
        };
        let compute = self.fixed() + clusters + self.output();
        let resident = StepTime {
            total: compute,
            compute,
            clusters,
            is_arithmetic: speeds.arithmetic(macs) > speeds.fetch(needed),
            hit_rate: 1.0,
            ..StepTime::default()
        };
        match work.routing {
            _ if cache >= work.clusters.bytes => resident,
            _ if self.by_neuron => self.by_neuron(resident, tuning, cache, cold),
            Some(routing) => self.by_expert(resident, tuning, cache, routing),
            None => self.in_order(resident, tuning, cache),
        }
    }

    /// The same step if it also reads this many `bytes` of fixed weights, a layer ahead.
    pub fn with_streamed_fixed(&self, step: StepTime, bytes: f64, tuning: &Tuning) -> StepTime {
        if bytes == 0.0 {
            return step;
        }
        let slice = 2.0 * self.work.cluster();
        let flash = step.flash + bytes / slice * self.speeds.read(slice, tuning.read_depth as f64);
        let total = step.total.max(overlapped(step.compute, flash));
        StepTime { total, flash, read_bytes: step.read_bytes + bytes, ..step }
    }

    /// The fixed phases of all the layers.
    fn fixed(&self) -> f64 {
        let (Work { fixed, predictors, attention, state, layers, .. }, speeds) =
            (self.work, self.speeds);
        let macs = fixed.macs(self.rows) + predictors.macs(self.rows);
        // A row reads each float of a state twice, decays it and adds to it, each at twice the cost of
        // attention's 16-bit products.
        let mixing = POSITION as f64 * attention + 8.0 * state;
        speeds.product(fixed.bytes + predictors.bytes, macs)
            + speeds.product(self.kv, 2.0 * self.rows * mixing)
            + layers * LAYER_OVERHEAD
    }

    fn output(&self) -> f64 {
        self.speeds.product(self.work.output.bytes, self.work.output.macs(self.outputs))
    }

    /// How many reads of clusters the ring has room for.
    fn slots(&self, tuning: &Tuning, cache: f64) -> f64 {
        ((tuning.stream.0 as f64).min(cache / 2.0) / self.work.cluster()).max(2.0)
    }

    /// A dense model's reads are all known in advance, so flash idles only when the ring is full.
    fn in_order(&self, resident: StepTime, tuning: &Tuning, cache: f64) -> StepTime {
        let (work, speeds, size) = (self.work, self.speeds, self.work.cluster());
        let ahead = tuning.prefetch_depth.map_or(f64::INFINITY, |depth| depth as f64);
        let slots = self.slots(tuning, cache);
        let reads = (work.clusters.bytes - (cache - slots * size).max(0.0)) / size;
        let depth = slots.min(tuning.read_depth as f64);
        let (each, cost) = (speeds.read(size, depth), speeds.read_cost(size) / speeds.threads);
        // Nothing starts a read during a fixed phase, and reads slow that phase down.
        let covered = depth.min(ahead) * (each - cost).max(0.0);
        let rest = |phase: f64| (phase - covered).max(0.0);
        let fixed = self.fixed() / work.layers;
        let idle = (work.layers - 1.0) * rest(fixed) + rest(fixed + self.output());
        let asleep = (1.0 - resident.compute / (reads * each)).max(0.0);
        let idle = idle + asleep * reads * RING_STALL / slots;
        StepTime {
            total: overlapped(resident.compute + reads * cost, reads * each + idle),
            flash: reads * each,
            read_bytes: reads * size,
            hit_rate: 1.0 - reads * size / work.clusters.bytes,
            ..resident
        }
    }

    /// A MoE model prefetches predicted experts during the fixed phase, and reads the rest once the
    /// router has chosen.
    fn by_expert(
        &self,
        resident: StepTime,
        tuning: &Tuning,
        cache: f64,
        (experts, active): (usize, usize),
    ) -> StepTime {
        let (work, speeds, size) = (self.work, self.speeds, self.work.cluster());
        let (missed, needed) = (self.reuse.missed_clusters(cache), self.reuse.needed());
        let (misses, slots) = (missed / size / work.layers, self.slots(tuning, cache));
        let guessed = &self.guesses[..tuning.prefetch_depth.unwrap_or(0).min(self.guesses.len())];
        let right = guessed.iter().copied().map(f64::from).sum::<f64>() / active as f64;
        // A mispredicted expert is a rarer one, and so less likely to be cached.
        let absent = (1.0 - cache / work.clusters.bytes).max(missed / needed);
        let wrong =
            (guessed.len() as f64 / active as f64 - right) * absent * needed / missed.max(1.0);
        let room = (slots / (misses * (right + wrong))).min(1.0) * (1.0 - 1.0 / work.layers);
        let (early, late) =
            (misses * (right + wrong) * room, misses * (1.0 - right.min(1.0) * room));

        let depth = (tuning.read_depth as f64).min(slots);
        let (fixed, clusters) = (self.fixed() / work.layers, resident.clusters / work.layers);
        let cost = speeds.read_cost(size) / speeds.threads;
        // The last cluster to arrive is computed by one thread.
        let last = clusters * speeds.threads * size * work.layers / needed;
        // An expert's clusters are missed together.
        let together = work.sizes.len() as f64 / work.layers / experts as f64;
        let layer = expected(early / together, |early| {
            expected(late / together, |late| {
                let (early, late) = (early * together, late * together);
                let fixed = fixed + POLICY_OVERHEAD + early * cost;
                let behind = (speeds.burst(size, early, depth) - fixed).max(0.0);
                let landed = behind + speeds.burst(size, late, depth);
                let ending = if landed > 0.0 { WAKING + last } else { 0.0 };
                fixed + (clusters + late * cost).max(landed + ending)
            })
        });
        let reads = (early + late) * work.layers;
        StepTime {
            total: layer * work.layers + self.output(),
            flash: reads * speeds.read(size, depth),
            read_bytes: reads * size,
            hit_rate: 1.0 - missed / needed,
            ..resident
        }
    }

    /// With a neuron predictor nothing is known early, so a layer's reads overlap only the compute on
    /// its hits.
    fn by_neuron(&self, resident: StepTime, tuning: &Tuning, cache: f64, cold: f64) -> StepTime {
        let (work, speeds, size) = (self.work, self.speeds, self.work.cluster());
        let (bundle, depth) = (work.bundle.unwrap_or(size), tuning.read_depth as f64);
        let span = bundle + ALIGN as f64;
        let (small, large) = (speeds.read(span, depth), speeds.read(size, depth));
        let [mut flash, mut cost, mut read_bytes, mut missed] = [0.0; 4];
        for (bytes, share) in self.reuse.missed_neurons(cache - cold, cold) {
            let (neurons, clusters) = (bytes * share / bundle, bytes / size);
            let (count, bytes, each) = match neurons * small < clusters * large {
                true => (neurons, span, small),
                false => (clusters, size, large),
            };
            (flash, cost) = (flash + count * each, cost + count * speeds.read_cost(bytes));
            (read_bytes, missed) = (read_bytes + count * bytes, missed + neurons * bundle);
        }
        // A neuron that arrives is checked and copied before it is computed.
        let unpacking = speeds.gather(2.0 * missed);
        let start = work.layers * speeds.burst(span, (missed / bundle / work.layers).min(1.0), 1.0);
        let computed = resident.clusters + unpacking + cost / speeds.threads;
        let clusters =
            work.layers * (POLICY_OVERHEAD + WAKING) + overlapped(computed, start + flash);
        StepTime {
            total: resident.compute - resident.clusters + clusters,
            flash,
            read_bytes,
            hit_rate: 1.0 - missed / self.reuse.needed(),
            ..resident
        }
    }
}

/// The time for two things that run side by side. Each varies from layer to layer, so that when
/// they are about as long, either is sometimes kept waiting by the other.
fn overlapped(a: f64, b: f64) -> f64 {
    a.hypot(b)
}

/// The mean of `time` over a count that is Poisson with this `mean`. A large one varies too little
/// to matter.
fn expected(mean: f64, time: impl Fn(f64) -> f64) -> f64 {
    if mean > 12.0 {
        return time(mean);
    }
    let (mut chance, mut sum) = ((-mean).exp(), 0.0);
    for count in 0..(2.0 * mean) as u32 + 8 {
        sum += chance * time(count.into());
        chance *= mean / f64::from(count + 1);
    }
    sum
}
