//! Choosing each setting of the tuning.

use std::{iter, sync::Arc};

use ganglion_flash::ALIGN;

use super::{
    Planner,
    reuse::Reuse,
    speeds::Speeds,
    step::{POSITION, StepTime, Steps},
};
use crate::{
    BatchRate, BatchSplit, Bytes, DEFAULT_DENSE_PREFETCH, MAX_DRAFT, Plan, Shape, Tuning,
    USUAL_PROMOTIONS, WeightShares, usual_cold,
};

/// The batch sizes that get a split of their own.
const BATCHES: [usize; 5] = [1, 2, 4, 8, 16];
/// How much faster than the default another value must be predicted to be. This is the cost model's
/// precision.
const MARGIN: f64 = 0.02;
/// The time penalty for a split that differs from that of the next smaller batch.
const MOVING: f64 = 1.05;
/// A request that arrives waits for the step that is under way, so no chunk is longer than this.
const LONGEST_CHUNK: usize = 4096;
/// The best-case acceptance rate of a draft token.
const BEST_ACCEPTANCE: f64 = 0.95;

pub(super) struct Problem<'a> {
    planner: &'a Planner,
    plan: &'a Plan,
    speeds: &'a Speeds<'a>,
    /// For one row.
    reuse: Reuse,
}

impl<'a> Problem<'a> {
    pub fn new(planner: &'a Planner, plan: &'a Plan, speeds: &'a Speeds<'a>) -> Self {
        let reuse = Reuse::new(&planner.activation, &planner.work.sizes, 1);
        Self { planner, plan, speeds, reuse }
    }

    /// The time of a step that decodes one sequence.
    pub fn decode(&self, tuning: &Tuning) -> StepTime {
        self.time(&self.reuse, Shape { rows: 1, outputs: 1 }, 1, tuning)
    }

    pub fn solve(&self) -> Tuning {
        let mut tuning = Tuning::usual(&self.plan.widths);
        let (work, by_neuron) = (&self.planner.work, self.planner.activation.by_neuron);
        tuning.prefetch_depth = Some(match work.routing {
            _ if by_neuron => USUAL_PROMOTIONS,
            // The share of the active experts that the prefetch policy predicts reliably.
            Some((_, active)) => (3 * active).div_ceil(5),
            None => DEFAULT_DENSE_PREFETCH,
        });
        if work.routing.is_none() && !by_neuron {
            // Other things being equal, reads are quicker into a short ring.
            tuning.stream = Bytes::mib(4);
        }
        let decode = |tuning: &Tuning| self.decode(tuning).total;
        // These three settings interact, so they are optimised twice over.
        for _ in 0..2 {
            let streams = [4, 6, 10, 16, 24, 32, 48, 64].map(Bytes::mib);
            choose(&mut tuning, |it| &mut it.stream, streams, decode);
            let depths = (0..=self.planner.activation.guesses.len()).chain([128]).map(Some);
            let depths = depths.filter(|&depth| (depth == Some(128)) == work.routing.is_none());
            choose(&mut tuning, |it| &mut it.prefetch_depth, depths, decode);
            choose(&mut tuning, |it| &mut it.read_depth, [16, 32, 64, 128], decode);
        }
        tuning.longest_read = self.longest_read(&tuning);
        for rows in BATCHES {
            let split = self.split(rows, &tuning);
            tuning.splits.push(split);
        }
        tuning.hot_set = self.hot_set(&tuning);
        tuning.prefill_chunk = self.prefill_chunk(&tuning);
        tuning.draft_length = self.draft_length(&tuning);
        tuning
    }

    fn reuse(&self, rows: usize) -> Reuse {
        Reuse::new(&self.planner.activation, &self.planner.work.sizes, rows)
    }

    /// The weights' shares of memory in a step of this `shape` with this many `sequences`.
    fn shares(&self, shape: Shape, sequences: usize, tuning: &Tuning) -> WeightShares {
        let plan = Plan { tuning: tuning.clone(), ..self.plan.clone() };
        let footprint = &self.planner.footprint;
        let positions = POSITION.min(plan.context);
        let kv = sequences * (footprint.kv_cache(positions) + footprint.snapshot(positions));
        let spare = plan.pool.saturating_sub(kv + plan.step_bytes(shape));
        plan.weight_shares(footprint, spare, usize::MAX)
    }

    /// The cache's part of that, in bytes of clusters.
    fn cache(&self, shape: Shape, sequences: usize, tuning: &Tuning) -> f64 {
        let Planner { footprint, work, .. } = self.planner;
        let cache = self.shares(shape, sequences, tuning).cache;
        cache as f64 / footprint.whole_cache() as f64 * work.clusters.bytes
    }

    fn cold(&self, cache: f64, share: Option<f32>) -> f64 {
        let usual = || usual_cold(cache as u64, self.planner.footprint.token as u64) as f64;
        let cold = share.map_or_else(usual, |share| f64::from(share) * cache);
        let outside = (self.planner.work.clusters.bytes - cache).max(0.0);
        if self.planner.activation.by_neuron { cold.min(outside) } else { 0.0 }
    }

    fn time(&self, reuse: &Reuse, shape: Shape, sequences: usize, tuning: &Tuning) -> StepTime {
        let Planner { work, footprint, activation, .. } = self.planner;
        let state = work.state * size_of::<f32>() as f64;
        let steps = Steps {
            work,
            speeds: self.speeds,
            reuse,
            guesses: &activation.guesses,
            rows: shape.rows as f64,
            outputs: shape.outputs as f64,
            kv: sequences as f64 * (footprint.kv_pages(POSITION) as f64 + 2.0 * state),
            row: self.reuse.needed(),
            by_neuron: activation.by_neuron,
        };
        let cache = self.cache(shape, sequences, tuning);
        let time = steps.time(tuning, cache, self.cold(cache, tuning.split(sequences).cold));
        let pinned = footprint.pinned(self.shares(shape, sequences, tuning).fixed);
        steps.with_streamed_fixed(time, footprint.fixed.saturating_sub(pinned) as f64, tuning)
    }

    /// The shortest merged read that reaches 95% of the bandwidth of the longest allowed.
    fn longest_read(&self, tuning: &Tuning) -> Bytes {
        let Some(bundle) = self.planner.work.bundle else { return tuning.longest_read };
        let rate = |bytes: f64| bytes / self.speeds.read(bytes, tuning.read_depth as f64);
        let most = tuning.longest_read.0;
        let mut sizes = ((bundle as u64).next_multiple_of(ALIGN as u64)..most).step_by(ALIGN);
        Bytes(sizes.find(|&bytes| rate(bytes as f64) >= 0.95 * rate(most as f64)).unwrap_or(most))
    }

    fn split(&self, rows: usize, tuning: &Tuning) -> BatchSplit {
        let (reuse, shape) = (self.reuse(rows), Shape { rows, outputs: rows });
        let cache = self.cache(shape, rows, tuning);
        let usual = usual_cold(cache as u64, self.planner.footprint.token as u64) as f64 / cache;
        let usual = if self.planner.activation.by_neuron { hundredths(usual) } else { 0.0 };
        let smaller = tuning.splits.last().and_then(|split| split.cold);
        let splits = vec![BatchSplit::new(rows, smaller.or(Some(usual)), 0.0)];
        let mut tuning = Tuning { splits, ..tuning.clone() };
        let time = |tuning: &Tuning| self.time(&reuse, shape, rows, tuning);
        // Without a measured activation profile, the cold segment keeps its default size.
        if self.planner.activation.by_neuron && self.planner.activation.tokens > 0 {
            let shares = (0..=16).map(|part| Some(part as f32 / 20.0));
            // Moving the border between the segments takes reads, whenever the batch changes.
            let moved = |it: &Tuning| smaller.is_some_and(|cold| it.splits[0].cold != Some(cold));
            let cost = |it: &Tuning| time(it).total * if moved(it) { MOVING } else { 1.0 };
            choose(&mut tuning, |it| &mut it.splits[0].cold, shares, cost);
        }
        BatchSplit { dense: self.dense_share(rows, time(&tuning).clusters), ..tuning.splits[0] }
    }

    /// The share of its resident blocks that an accelerator should compute to finish at the same time
    /// as the CPU. The CPU alone would take `cpu` seconds for all the clusters.
    fn dense_share(&self, rows: usize, cpu: f64) -> f32 {
        let Planner { work, device, .. } = self.planner;
        let Some(dense) = self.plan.dense.filter(|dense| dense.sessions > 0) else { return 0.0 };
        let rates = device
            .dense
            .iter()
            .find(|rates| crate::DenseDevice::Onnx(rates.provider) == dense.device);
        let Some(rates) = rates else { return 0.5 };
        // A job is padded to a graph's rows, or cut to them.
        let per_weight = |it: &BatchRate| rows.div_ceil(it.rows) as f64 / it.resident / 1e9;
        let per_weight = rates.batches.iter().map(per_weight).fold(f64::INFINITY, f64::min);
        let copies = rates.batches.len().max(1) as f64;
        let resident = (dense.sessions as f64 / copies / work.clusters.bytes).min(1.0);
        let own = work.layers * rates.launch_us / 1e6 + resident * work.clusters.count * per_weight;
        hundredths((cpu / (own + resident * cpu)).min(1.0))
    }

    /// The most needed clusters that the hot segment has room for.
    fn hot_set(&self, tuning: &Tuning) -> Arc<[u32]> {
        let Planner { work, activation, .. } = self.planner;
        let cache = self.cache(self.plan.decode, 1, tuning);
        let stream = if cache < work.clusters.bytes { tuning.stream.0 as f64 } else { 0.0 };
        let mut room = cache - self.cold(cache, tuning.split(1).cold) - stream.min(cache / 2.0);
        let mut order: Vec<_> = (0..work.sizes.len()).collect();
        let rate = |cluster: usize| activation.rates[cluster];
        let tie = |cluster: usize| work.tie_breaks[cluster];
        order.sort_by(|&a, &b| rate(b).total_cmp(&rate(a)).then(tie(a).total_cmp(&tie(b))));
        let fitting = order.into_iter().take_while(|&cluster| {
            room -= work.sizes[cluster];
            room > -0.5
        });
        let mut hot: Vec<_> = fitting.map(|cluster| cluster as u32).collect();
        hot.sort_unstable();
        hot.into()
    }

    /// The fastest chunk size. Each chunk reads the missing weights again, but a larger one's
    /// activations evict more.
    fn prefill_chunk(&self, tuning: &Tuning) -> usize {
        let (prompt, plan) = (self.plan.context.min(LONGEST_CHUNK), self.plan);
        let each = self.speeds.read(self.planner.work.cluster(), tuning.read_depth as f64);
        let time = |rows: usize| {
            let shape = Shape { rows, outputs: 1 };
            let evicted = self.cache(plan.decode, 1, tuning) - self.cache(shape, 1, tuning);
            let chunk = self.time(&self.reuse(rows), shape, 1, tuning).total;
            chunk * prompt as f64 / rows as f64 + evicted / self.planner.work.cluster() * each
        };
        let mut chunk = tuning.prefill_chunk;
        let sizes = iter::successors(Some(prompt), |rows| Some(rows / 2));
        choose(
            &mut chunk,
            |it| it,
            sizes.take_while(|&rows| rows >= 128),
            |&rows| time(rows.min(prompt)),
        );
        chunk
    }

    /// The draft length beyond which even the best-case acceptance rate gains nothing. The engine
    /// adapts below it.
    fn draft_length(&self, tuning: &Tuning) -> usize {
        let per_token = |&drafted: &usize| {
            let shape = Shape { rows: drafted + 1, outputs: drafted + 1 };
            let tokens = (1.0 - BEST_ACCEPTANCE.powi(shape.rows as i32)) / (1.0 - BEST_ACCEPTANCE);
            self.time(&self.reuse(shape.rows), shape, 1, tuning).total / tokens
        };
        let mut length = MAX_DRAFT;
        choose(&mut length, |it| it, [3, 5, 7, 11], per_token);
        length
    }
}

/// Rounds a share to the two decimals that a plan file stores.
fn hundredths(share: f64) -> f32 {
    (share * 100.0).round() as f32 / 100.0
}

/// Sets one `setting` of `all` to the one of the `values` that takes the least `time`, if that beats
/// the value that it has by the [`MARGIN`].
fn choose<A, T: Copy>(
    all: &mut A,
    setting: impl Fn(&mut A) -> &mut T,
    values: impl IntoIterator<Item = T>,
    time: impl Fn(&A) -> f64,
) {
    let mut best = (time(all) * (1.0 - MARGIN), *setting(all));
    for value in values {
        *setting(all) = value;
        if time(all) < best.0 {
            best = (time(all), value);
        }
    }
    *setting(all) = best.1;
}
