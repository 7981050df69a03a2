//! The default policy for a model with a predictor: cache the most active clusters whole, cache other neurons
//! individually, and read each miss in the way that is fastest on this device.

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_plan::{USUAL_PROMOTIONS, usual_cold};

use super::look_ahead::{Scratch, look_ahead};
use crate::{Firing, Guesses, Heat, NeuronCluster, Pass, PolicyApp, Reading, Split, Stage};

/// About how many tokens a cluster's firing rate is averaged over.
const MEMORY_TOKENS: f64 = 256.0;
/// How much hotter than the coldest that fits a cluster must be, to be worth a swap.
const SWAP_MARGIN: f64 = 1.25;
/// From this many rows, nearly every cluster is fastest to read whole, and so is prefetched.
const SEQUENTIAL_ROWS: usize = 64;

pub(super) fn plugin(app: &mut App) {
    app.replace(Stage::Segments, share_out)
        .replace(Stage::Reading, read_quickest)
        .replace(Stage::Retention, score_by_firing)
        .replace(Stage::Prefetch, promote);
}

fn share_out(mut split: ResMut<Split>) {
    let cache = split.cache_bytes();
    let cold = split.planned_cold_bytes().unwrap_or_else(|| usual_cold(cache, split.token_bytes()));
    // An accelerator takes only whole clusters, and one that lags leaves the CPU single neurons.
    let lead = f64::from(split.dense_lead());
    let cold = (cold as f64 * (1.0 - lead / 2.0)).min(cache as f64) as u64;
    let cold = cold.min(split.whole_bytes() - cache);
    split.propose(cache - cold, cold);
}

fn read_quickest(pass: Pass, mut clusters: Query<(&Firing, &mut Reading)>) {
    for cluster in pass.needed() {
        if let Ok((firing, mut reading)) = clusters.get_mut(cluster) {
            let ways = [Reading::Bundles, Reading::GateFirst, Reading::Cluster];
            *reading =
                ways.into_iter().min_by_key(|&way| firing.read_time(way)).unwrap_or_default();
        }
    }
}

/// Heat is the share of a cluster's neurons that a token needs. It starts as the pack's profile.
fn score_by_firing(pass: Pass, mut clusters: Query<(&Firing, &mut Heat)>) {
    let experts = 0..pass.experts(pass.layer());
    for &cluster in experts.flat_map(|expert| pass.clusters(pass.layer(), expert)) {
        if let Ok((firing, mut heat)) = clusters.get_mut(cluster) {
            let rows = firing.rows() as f64;
            heat.0 += (f64::from(firing.share()) - heat.0) * rows / (rows + MEMORY_TOKENS);
        }
    }
}

#[derive(Default)]
struct Ranking {
    /// Each cluster's size, heat and whether it is cached.
    clusters: Vec<(u64, f64, bool)>,
    /// For each size, the heat above which a cluster is brought in.
    bars: Vec<(u64, f64)>,
}

/// Brings in the next layer's clusters that have become hot, while its attention runs.
fn promote(
    pass: Pass,
    clusters: Query<(Entity, &NeuronCluster, &Heat)>,
    mut guesses: ResMut<Guesses>,
    mut ranking: Local<Ranking>,
    scratch: Local<Scratch>,
) {
    if pass.rows() >= SEQUENTIAL_ROWS {
        return look_ahead(pass, guesses, scratch);
    }
    if pass.layer() == 0 {
        ranking.update(&pass, &clusters);
    }
    let next = (pass.layer() + 1) % pass.layers();
    let candidates = (0..pass.experts(next)).flat_map(|expert| pass.clusters(next, expert));
    let hot = clusters.iter_many(candidates).flatten().filter(|&(entity, cluster, heat)| {
        let bar = ranking.bars.iter().find(|&&(bytes, _)| bytes == cluster.bytes());
        bar.is_some_and(|&(_, bar)| heat.0 > bar) && !pass.is_cached(entity)
    });
    let most = pass.prefetch_depth().unwrap_or(USUAL_PROMOTIONS);
    guesses.extend(hot.map(|(entity, ..)| entity).take(most));
    guesses.defer();
}

impl Ranking {
    /// The cache holds the same share of the clusters of each size.
    fn update(&mut self, pass: &Pass, clusters: &Query<(Entity, &NeuronCluster, &Heat)>) {
        let all = clusters
            .iter()
            .filter(|&(entity, ..)| !pass.is_accelerated(entity))
            .map(|(entity, cluster, heat)| (cluster.bytes(), heat.0, pass.is_cached(entity)));
        self.clusters.clear();
        self.clusters.extend(all);
        self.clusters.sort_unstable_by_key(|&(bytes, ..)| bytes);
        let whole: u64 = self.clusters.iter().map(|&(bytes, ..)| bytes).sum();
        let share = pass.cache_bytes() as f64 / whole as f64;
        self.bars.clear();
        self.bars.extend(self.clusters.chunk_by_mut(|a, b| a.0 == b.0).map(|class| {
            let fit = (class.len() as f64 * share) as usize;
            if fit >= class.len() {
                return (class[0].0, f64::NEG_INFINITY);
            }
            let is_full = class.iter().filter(|&&(.., cached)| cached).count() >= fit;
            let (bytes, heat, _) = *class.select_nth_unstable_by(fit, |a, b| b.1.total_cmp(&a.1)).1;
            (bytes, if is_full { heat * SWAP_MARGIN } else { heat })
        }));
    }
}
