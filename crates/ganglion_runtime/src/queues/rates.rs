//! How fast each queue has been, for each size of batch.

use std::time::Duration;

/// Batches of up to this many rows each have a rate. Larger ones share one for each power of two.
const EXACT_ROWS: usize = 8;
const SIZES: usize = EXACT_ROWS + 8;
/// The weight of a new measurement in the moving average.
const PACE: f64 = 0.25;
/// How many layers a kind of work may go unused before it is probed. Each unsuccessful probe doubles the
/// interval, so even a kind that is a hundred times slower wastes only a few percent.
const MIN_PATIENCE: u32 = 8;
const MAX_PATIENCE: u32 = 512;

/// A value for each size of batch.
#[derive(Default)]
pub(super) struct BySize<T>([T; SIZES]);

impl<T> BySize<T> {
    pub fn of(&mut self, rows: usize) -> &mut T {
        let doublings = rows.div_ceil(EXACT_ROWS).next_power_of_two().ilog2() as usize;
        &mut self.0[(rows.clamp(1, EXACT_ROWS) - 1 + doublings).min(SIZES - 1)]
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rate {
    /// Seconds for a pair of a row and a neuron.
    pub cost: Option<f64>,
    /// For how many layers it could have had work, and had none.
    idle: u32,
    /// How many probes it has had since it last won work.
    probes: u32,
}

impl Rate {
    /// Notes that its kind of work has won work.
    pub fn win(&mut self) {
        (self.idle, self.probes) = (0, 0);
    }

    /// Notes that this kind was given no work, and returns whether to probe it anyway.
    pub fn lose(&mut self) -> bool {
        self.idle += 1;
        let patience = MIN_PATIENCE << self.probes.min((MAX_PATIENCE / MIN_PATIENCE).ilog2());
        let is_due = self.cost.is_none() || self.idle >= patience;
        if is_due {
            (self.idle, self.probes) = (0, self.probes.saturating_add(1));
        }
        is_due
    }

    /// The mean is geometric, so that one pause cannot outweigh many measurements. A probe's
    /// measurement replaces it, since the older ones are stale.
    pub fn record(&mut self, work: u64, time: Duration) {
        let new = time.max(Duration::from_nanos(1)).as_secs_f64() / work as f64;
        let old = self.cost.filter(|_| self.probes == 0).unwrap_or(new);
        self.cost = Some(old * (new / old).powf(PACE));
    }
}

/// A difference of two shares, from -1 to 1. It changes rarely, because resizing segments is costly.
#[derive(Clone, Copy, Default)]
pub(super) struct Lead {
    mean: f32,
    pub held: f32,
}

impl Lead {
    /// About how many layers the mean is over.
    const MEMORY: f32 = 64.0;
    const STEP: f32 = 0.125;

    pub fn record(&mut self, lead: f32) {
        self.mean += (lead - self.mean) / Self::MEMORY;
        if (self.mean - self.held).abs() >= Self::STEP {
            self.held = self.mean;
        }
    }
}
