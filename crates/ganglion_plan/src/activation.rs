//! How a model uses its weights: how often each cluster is needed, and how soon it is needed again.

use ganglion_model::Manifest;
use serde::{Deserialize, Serialize};

use crate::document;

/// The bucket boundaries of the reuse-distance histogram: gaps between two uses, in tokens.
pub(crate) const GAPS: [usize; 8] = [0, 1, 2, 4, 8, 16, 32, 64];
/// Clusters are grouped into this many bands, from the most often needed to the least.
pub(crate) const BANDS: usize = 32;
/// A gap length is used only once at least this many tokens could have shown it.
const MIN_SAMPLE: usize = 16;
const VERSION: u32 = 1;

/// Statistics of which weights a model uses, for the planner. A [`ActivationRecorder`] measures them.
///
/// A *unit* is what the cache holds: a neuron in a model with a predictor, and otherwise a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActivationProfile {
    version: u32,
    /// How many tokens were profiled.
    pub(crate) tokens: usize,
    pub(crate) by_neuron: bool,
    /// For each cluster, the share of its units that a token needs.
    pub(crate) rates: Vec<f32>,
    /// For each band, and for each of the first few [`GAPS`], the share of the band's uses that follow
    /// a longer gap. Beyond the measured gaps, uses are assumed to be independent.
    pub(crate) fresh: Vec<Vec<f32>>,
    /// For each rank of the previous layer's expert prediction, how often the router chose that expert.
    pub(crate) guesses: Vec<f32>,
}

impl ActivationProfile {
    /// A profile from the pack's metadata alone, without running the model. With `by_neuron` it uses
    /// the pack's neuron firing rates, if there are any. Otherwise experts are assumed to be chosen
    /// uniformly.
    pub fn assumed(manifest: &Manifest, by_neuron: bool) -> Self {
        /// Roughly the firing rate that is published for sparse models.
        const FIRING: f32 = 0.125;

        let (mut rates, mut guesses) = (Vec::new(), Vec::new());
        for (spec, layer) in manifest.architecture.layers.iter().zip(&manifest.layout.layers) {
            let active = spec.ffn.active();
            let chosen = active as f32 / spec.ffn.experts() as f32;
            rates.extend((0..layer.clusters.len()).map(|cluster| match by_neuron {
                true => layer.firing.get(cluster).copied().unwrap_or(chosen * FIRING),
                false => chosen,
            }));
            if spec.ffn.routing.is_some() {
                // Predictions are nearly certain for the first half of the active experts, and right
                // half of the time for the last.
                let right = |rank| 1.0 / (1.0 + (rank as f32 / active as f32).powi(6));
                guesses = (0..spec.ffn.experts().min(2 * active)).map(right).collect();
            }
        }
        Self { version: VERSION, tokens: 0, by_neuron, rates, fresh: Vec::new(), guesses }
    }

    /// How many tokens were profiled. Zero if the profile is [assumed](Self::assumed).
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Whether profiling would improve on this: it is assumed, and tokens do not all need every weight.
    pub fn needs_profiling(&self) -> bool {
        self.tokens == 0 && self.rates.iter().any(|&rate| rate < 1.0)
    }

    /// Parses the output of [`to_ron`](Self::to_ron). Returns `None` if it is invalid, or if its
    /// version, unit or number of clusters differs from that of `like`.
    pub fn from_ron(text: &str, like: &Self) -> Option<Self> {
        let this: Self = document::parse(text, "").ok()?;
        let shares = this.rates.iter().chain(this.fresh.iter().flatten()).chain(&this.guesses);
        let is_sound = shares.into_iter().all(|share| (0.0..=1.0).contains(share))
            && this.fresh.iter().all(|band| band.len() <= GAPS.len());
        let shape = |it: &Self| (it.version, it.by_neuron, it.rates.len());
        (is_sound && shape(&this) == shape(like)).then_some(this)
    }

    /// The profile as text, for a cache.
    pub fn to_ron(&self) -> String {
        ron::to_string(self).expect("numbers can always be written")
    }

    /// The clusters from the most needed to the least, cut into bands.
    pub(crate) fn bands(&self) -> Vec<Vec<usize>> {
        let mut order: Vec<usize> = (0..self.rates.len()).collect();
        order.sort_by(|&a, &b| self.rates[b].total_cmp(&self.rates[a]));
        order.chunks(order.len().div_ceil(BANDS).max(1)).map(<[_]>::to_vec).collect()
    }
}

/// Records which weights one sequence needs, token by token, to build an [`ActivationProfile`].
#[derive(Debug)]
pub struct ActivationRecorder {
    by_neuron: bool,
    /// The number of the current token, from 1.
    token: u16,
    /// The index of each cluster's first unit, followed by the total number of units.
    starts: Vec<usize>,
    /// For each unit, the token that last needed it, or zero.
    latest: Vec<u16>,
    /// For each cluster and each of the [`GAPS`], the uses that came after a longer one.
    counts: Vec<[u32; GAPS.len()]>,
    /// For each rank, the number of correct expert predictions and the total number.
    guesses: Vec<(u32, u32)>,
}

impl ActivationRecorder {
    /// An empty census, which counts neurons if `by_neuron`, and otherwise clusters.
    pub fn new(manifest: &Manifest, by_neuron: bool) -> Self {
        Self::of_units(Self::units(manifest, by_neuron), by_neuron)
    }

    /// The bytes that [`new`](Self::new) allocates.
    pub fn bytes(manifest: &Manifest, by_neuron: bool) -> usize {
        let each = |units| units * size_of::<u16>() + size_of::<(usize, [u32; GAPS.len()])>();
        Self::units(manifest, by_neuron).map(each).sum()
    }

    fn units(manifest: &Manifest, by_neuron: bool) -> impl Iterator<Item = usize> {
        manifest.layout.clusters().map(move |cluster| if by_neuron { cluster.neurons } else { 1 })
    }

    fn of_units(units: impl Iterator<Item = usize>, by_neuron: bool) -> Self {
        let mut starts = vec![0];
        units.for_each(|units| starts.push(starts[starts.len() - 1] + units));
        let (latest, counts) =
            (vec![0; starts[starts.len() - 1]], vec![Default::default(); starts.len() - 1]);
        Self { by_neuron, token: 0, starts, latest, counts, guesses: Vec::new() }
    }

    /// Whether its units are neurons.
    pub fn is_by_neuron(&self) -> bool {
        self.by_neuron
    }

    /// Goes on to the next token.
    pub fn advance(&mut self) {
        self.token = self.token.saturating_add(1);
    }

    /// Counts the `units` of a `cluster`, both numbered from zero, as needed by this token.
    pub fn need(&mut self, cluster: usize, units: impl IntoIterator<Item = usize>) {
        let latest = &mut self.latest[self.starts[cluster]..self.starts[cluster + 1]];
        for unit in units {
            // The true gap before a first use is unknown, so it counts as the length of the census so far.
            let gap = usize::from(self.token - std::mem::replace(&mut latest[unit], self.token));
            let longer = GAPS.partition_point(|&shorter| shorter < gap);
            self.counts[cluster][..longer].iter_mut().for_each(|count| *count += 1);
        }
    }

    /// Counts the whole of a `cluster` as needed by this token.
    pub fn need_all(&mut self, cluster: usize) {
        self.need(cluster, 0..self.starts[cluster + 1] - self.starts[cluster]);
    }

    /// Records one expert prediction for prefetching. `rank` is 0 for the likeliest expert.
    pub fn guess(&mut self, rank: usize, was_right: bool) {
        self.guesses.resize(self.guesses.len().max(rank + 1), (0, 0));
        self.guesses[rank].0 += u32::from(was_right);
        self.guesses[rank].1 += 1;
    }

    /// The profile of the tokens so far, if there have been any.
    pub fn profile(&self) -> Option<ActivationProfile> {
        let tokens @ 1.. = usize::from(self.token) else { return None };
        let per_token = |cluster: usize, gap: usize| {
            let units = self.starts[cluster + 1] - self.starts[cluster];
            self.counts[cluster][gap] as f32 / (units * (tokens - GAPS[gap])) as f32
        };
        let mut profile = ActivationProfile {
            version: VERSION,
            tokens,
            by_neuron: self.by_neuron,
            rates: (0..self.counts.len()).map(|cluster| per_token(cluster, 0)).collect(),
            fresh: Vec::new(),
            guesses: self.guesses.iter().map(|&(right, all)| right as f32 / all as f32).collect(),
        };
        let shown = GAPS.partition_point(|gap| gap + MIN_SAMPLE <= tokens);
        for band in profile.bands() {
            let sum = |gap| band.iter().map(|&cluster| per_token(cluster, gap)).sum::<f32>();
            // `min` also makes 1 of a band that was never needed.
            profile.fresh.push((0..shown).map(|gap| (sum(gap) / sum(0)).min(1.0)).collect());
        }
        Some(profile)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uses_are_counted_by_the_gap_before_them() {
        // One cluster is needed by every token. The other is needed by two in a row, of every eight.
        let mut census = ActivationRecorder::of_units([1, 1].into_iter(), false);
        for token in 0..4096 {
            census.advance();
            census.need(0, [0]);
            census.need(1, (token % 8 < 2).then_some(0));
        }
        let profile = census.profile().unwrap();
        assert_eq!(profile.rates, [1.0, 0.25]);
        let rounded = |band: usize| profile.fresh[band].iter().map(|it| (it * 100.0).round() as u8);
        assert!(rounded(0).eq([100, 0, 0, 0, 0, 0, 0, 0]));
        assert!(rounded(1).eq([100, 50, 50, 50, 0, 0, 0, 0]));
        assert_eq!(ActivationProfile::from_ron(&profile.to_ron(), &profile), Some(profile));
    }
}
