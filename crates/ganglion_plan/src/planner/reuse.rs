//! How much a cache of some size misses, from how soon weights are needed again.
//!
//! This is Denning's working-set model. A cache that keeps what the last T steps needed holds all
//! that was new in those steps, and misses the uses that follow a longer gap. Both follow from the
//! gaps between uses, for every T at once.

use crate::{ActivationProfile, activation::GAPS};

/// The longest window, in steps. From there a straight line leads to holding everything.
const LONGEST: usize = 256;
/// A profile comes from one text, and another text favours other experts. So each expert's rate is
/// shrunk towards the mean by this share.
const SHRINKAGE: f64 = 0.12;

/// Clusters that are needed about equally often.
pub(super) struct Band {
    pub bytes: f64,
    /// For each window length from 0, the share of the band that is cached and the share that a step misses.
    windows: Vec<(f64, f64)>,
}

impl Band {
    /// A band of which a token needs the share `rate`, for steps of `rows` unrelated tokens.
    fn new(bytes: f64, rate: f64, fresh: &[f32], rows: usize) -> Self {
        let (mut windows, mut held, mut missed) = (Vec::new(), 0.0_f64, rate);
        for window in 0..LONGEST {
            let next = GAPS[..fresh.len()].partition_point(|&gap| gap <= window);
            if let (1.., Some(&after)) = (next, fresh.get(next)) {
                let part = (window - GAPS[next - 1]) as f32 / (GAPS[next] - GAPS[next - 1]) as f32;
                missed =
                    missed.min(rate * f64::from(fresh[next - 1] * (1.0 - part) + after * part));
            }
            missed = missed.min(1.0 - held);
            let unseen = |held: f64| (1.0 - held).max(0.0).powi(rows as i32);
            windows.push((1.0 - unseen(held), unseen(held) - unseen(held + missed)));
            let hazard = missed / (1.0 - held).max(f64::MIN_POSITIVE);
            held += missed;
            if next >= fresh.len() {
                missed *= 1.0 - hazard;
            }
        }
        windows.push((1.0, 0.0));
        Self { bytes, windows }
    }

    /// The share that a step needs.
    pub fn needed(&self) -> f64 {
        self.windows[0].1
    }

    /// The segments of the lower convex hull of `windows`, as
    /// `(cache bytes used, missed bytes saved per step)`.
    fn hull_segments(&self) -> impl Iterator<Item = (f64, f64)> {
        let mut at = self.windows[0];
        std::iter::from_fn(move || {
            let worth = |to: &(f64, f64)| (at.1 - to.1) / (to.0 - at.0);
            let larger = self.windows.iter().filter(|to| to.0 > at.0);
            let to = *larger.max_by(|a, b| worth(a).total_cmp(&worth(b)))?;
            let from = std::mem::replace(&mut at, to);
            Some((self.bytes * (to.0 - from.0), self.bytes * (from.1 - to.1)))
        })
    }
}

/// A model's clusters, as steps of some number of rows use them.
pub(super) struct Reuse {
    /// From the most needed to the least.
    pub bands: Vec<Band>,
    /// The hull segments of all the bands, sorted by bytes saved per byte of cache, best first.
    hull_segments: Vec<(f64, f64)>,
}

impl Reuse {
    /// `sizes` holds the size of each cluster.
    pub fn new(profile: &ActivationProfile, sizes: &[f64], rows: usize) -> Self {
        let mean = f64::from(profile.rates.iter().sum::<f32>()) / profile.rates.len() as f64;
        let doubt = if profile.by_neuron { 0.0 } else { SHRINKAGE };
        let band = |(index, clusters): (usize, &Vec<usize>)| {
            let bytes: f64 = clusters.iter().map(|&it| sizes[it]).sum();
            let needed: f64 =
                clusters.iter().map(|&it| sizes[it] * f64::from(profile.rates[it])).sum();
            let fresh = profile.fresh.get(index).map_or(&[][..], Vec::as_slice);
            Band::new(bytes, needed / bytes * (1.0 - doubt) + mean * doubt, fresh, rows)
        };
        let bands: Vec<_> = profile.bands().iter().enumerate().map(band).collect();
        let mut hull_segments: Vec<_> = match profile.by_neuron {
            true => Vec::new(),
            false => bands.iter().flat_map(Band::hull_segments).collect(),
        };
        hull_segments.sort_by(|a, b| (b.1 / b.0).total_cmp(&(a.1 / a.0)));
        Self { bands, hull_segments }
    }

    /// The bytes that a step needs.
    pub fn needed(&self) -> f64 {
        self.bands.iter().map(|band| band.bytes * band.needed()).sum()
    }

    /// The bytes that a step misses in a `cache` of whole clusters, whose space goes where it saves the
    /// most misses.
    pub fn missed_clusters(&self, mut cache: f64) -> f64 {
        let mut missed = self.needed();
        for &(takes, saves) in &self.hull_segments {
            missed -= saves * (cache / takes).clamp(0.0, 1.0);
            cache -= takes;
        }
        missed.max(0.0)
    }

    /// For each band, the bytes that are outside a `hot` segment of the most needed clusters, and the
    /// share of those that a step misses in a `cold` LRU segment of neurons.
    pub fn missed_neurons(&self, mut hot: f64, cold: f64) -> Vec<(f64, f64)> {
        let outside = self.bands.iter().map(|band| {
            hot -= band.bytes;
            (-hot).clamp(0.0, band.bytes)
        });
        let bands: Vec<_> = outside.zip(&self.bands).collect();
        let held = |window: usize| -> f64 {
            bands.iter().map(|(bytes, band)| bytes * band.windows[window].0).sum()
        };
        let window = (1..=LONGEST).find(|&window| held(window) > cold).unwrap_or(LONGEST);
        let part = ((cold - held(window - 1)) / (held(window) - held(window - 1))).min(1.0);
        // Layers are visited in a cycle, so an LRU segment smaller than a step evicts most neurons
        // before their reuse.
        let part = if window == 1 { part * part } else { part };
        let missed =
            |band: &Band| band.windows[window - 1].1 * (1.0 - part) + band.windows[window].1 * part;
        bands.iter().map(|&(bytes, band)| (bytes, missed(band))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reuse(bands: Vec<Band>) -> Reuse {
        let mut hull_segments: Vec<_> = bands.iter().flat_map(Band::hull_segments).collect();
        hull_segments.sort_by(|a, b| (b.1 / b.0).total_cmp(&(a.1 / a.0)));
        Reuse { bands, hull_segments }
    }

    #[test]
    fn with_independent_uses_the_most_needed_are_kept() {
        // The classic result for independent references: what is left out misses at its own rate.
        let reuse = reuse(vec![Band::new(100.0, 0.5, &[], 1), Band::new(100.0, 0.1, &[], 1)]);
        for (cache, missed) in [(0.0, 60.0), (50.0, 35.0), (150.0, 5.0), (200.0, 0.0)] {
            assert!((reuse.missed_clusters(cache) - missed).abs() < 1e-6, "{cache}");
        }
    }

    #[test]
    fn a_batch_needs_the_union_of_its_rows() {
        let needed = Band::new(1.0, 0.25, &[], 4).needed();
        assert!((needed - (1.0 - 0.75_f64.powi(4))).abs() < 1e-9);
    }

    #[test]
    fn a_cold_segment_of_one_step_catches_what_is_needed_again_at_once() {
        // A tenth is needed, and only a fifth of that was not needed by the token before.
        let reuse = reuse(vec![Band::new(1000.0, 0.1, &[1.0, 0.2, 0.2], 1)]);
        let [(outside, missed)] = reuse.missed_neurons(500.0, 50.0)[..] else { panic!() };
        assert!(outside == 500.0 && (missed - 0.02).abs() < 1e-6, "{missed}");
    }
}
