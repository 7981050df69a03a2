//! The planner: it chooses the tuning that a cost model predicts to be fastest on a device.
//!
//! `work` gives the weights and arithmetic that a token needs, `reuse` how much of that a cache misses,
//! `speeds` how long the device takes for each piece, and `step` puts them on a timeline. `solve` tries
//! a few values of each setting in turn, and keeps the default unless another is clearly faster.

mod reuse;
mod solve;
mod speeds;
mod step;
mod work;

use std::fmt;

use ganglion_model::Manifest;
use solve::Problem;
use speeds::Speeds;
use work::Work;

use crate::{ActivationProfile, DeviceProfile, Footprint, Plan};

/// Plans for one model on one device.
#[derive(Clone, Debug)]
pub struct Planner {
    work: Work,
    footprint: Footprint,
    activation: ActivationProfile,
    device: DeviceProfile,
    simulated: Option<DeviceProfile>,
}

/// A plan's predicted performance for one sequence on the CPU, once its cache is warm.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Forecast {
    /// Decode speed in tokens/s, without speculative decoding.
    pub decode_tokens_per_second: f64,
    /// What limits the decode speed.
    pub bottleneck: Bottleneck,
    /// The seconds that a token would take with every weight in memory.
    pub compute_seconds: f64,
    /// The seconds for which a token keeps flash busy.
    pub flash_seconds: f64,
    /// The bytes read from flash per token.
    pub flash_bytes: f64,
    /// The share of what a token needs that is in the cache, from 0 to 1.
    pub hit_rate: f64,
}

/// What decoding spends most of its time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bottleneck {
    /// Reading weights from flash.
    Flash,
    /// Fetching weights from memory.
    Memory,
    /// Arithmetic.
    Compute,
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Flash => "flash",
            Self::Memory => "memory",
            Self::Compute => "compute",
        })
    }
}

impl Planner {
    /// A planner for the model of `manifest`, which has this `footprint` and `activation` profile.
    pub fn new(
        manifest: &Manifest,
        footprint: Footprint,
        activation: ActivationProfile,
        device: DeviceProfile,
    ) -> Self {
        let costs = device.compute.as_ref().map_or(&[][..], |compute| &compute.formats);
        let work = Work::of(manifest, activation.by_neuron, costs);
        Self { work, footprint, activation, device, simulated: None }
    }

    /// Plans for the device with its flash and memory slowed to those of `other`, wherever those
    /// are slower.
    #[must_use]
    pub fn simulating(self, other: Option<DeviceProfile>) -> Self {
        Self { simulated: other, ..self }
    }

    /// The number of compute threads for `plan`. It leaves out core classes that are too slow to help.
    pub fn threads(&self, plan: &Plan) -> usize {
        /// The minimum speed of a useful core, as a share of the fastest core's.
        const WORTH: f64 = 0.4;

        let Some(compute) = &self.device.compute else { return plan.threads };
        let first = compute.cores[0];
        let mut threads = 0;
        for class in &compute.cores {
            let is_useful = class.giga_macs_per_s >= WORTH * first.giga_macs_per_s
                || class.matrix_gb_per_s >= WORTH * first.matrix_gb_per_s
                    && self.gains_from(plan, threads, class.count);
            if !is_useful {
                break;
            }
            threads += class.count;
        }
        threads
    }

    /// Whether decoding is faster with `more` cores beside the fastest `threads`.
    fn gains_from(&self, plan: &Plan, threads: usize, more: usize) -> bool {
        let speed =
            |threads| self.forecast(&Plan { threads, ..plan.clone() }).decode_tokens_per_second;
        speed(threads + more) > 1.05 * speed(threads)
    }

    /// Gives `plan` the best tuning for its memory and its threads.
    pub fn solve(&self, plan: &mut Plan) {
        plan.tuning = Problem::new(self, plan, &self.speeds(plan)).solve();
    }

    /// Predicts the performance of `plan`, with its current tuning.
    pub fn forecast(&self, plan: &Plan) -> Forecast {
        let time = Problem::new(self, plan, &self.speeds(plan)).decode(&plan.tuning);
        let bottleneck = match time.is_arithmetic {
            _ if time.total - time.compute > time.compute || time.flash > time.compute => {
                Bottleneck::Flash
            }
            true => Bottleneck::Compute,
            false => Bottleneck::Memory,
        };
        Forecast {
            decode_tokens_per_second: 1.0 / time.total,
            bottleneck,
            compute_seconds: time.compute,
            flash_seconds: time.flash,
            flash_bytes: time.read_bytes,
            hit_rate: time.hit_rate,
        }
    }

    fn speeds(&self, plan: &Plan) -> Speeds<'_> {
        Speeds::new(&self.device, self.simulated.as_ref(), plan.threads)
    }
}
