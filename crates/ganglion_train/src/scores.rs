//! Evaluating a predictor: its recall, and the share of neurons that it selects.

/// A score is binned by the top bits of its float, which resolve 0.8% of its size.
const BIN_BITS: u32 = 16;
const BINS: usize = 1 << BIN_BITS;
const SIGN: u32 = 1 << 31;

/// How well neurons were predicted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quality {
    /// The share of the neurons that fired which were predicted. It is 1 if none fired.
    pub recall: f64,
    /// The share of all neurons that were predicted.
    pub density: f64,
    /// The share of all neurons that fired.
    pub true_density: f64,
}

/// Running counts of predicted and fired neurons over many tokens, from which a [`Quality`] is computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    all: u64,
    fired: u64,
    predicted: u64,
    found: u64,
}

impl Tally {
    /// Counts one token. Both masks have a bit for each of its `neurons`, lowest first.
    pub fn add(&mut self, neurons: usize, predicted: &[u64], fired: &[u64]) {
        self.all += neurons as u64;
        for ((first, predicted), fired) in (0..neurons).step_by(64).zip(predicted).zip(fired) {
            let in_use = u64::MAX >> (first + 64).saturating_sub(neurons);
            let count = |bits: u64| u64::from((bits & in_use).count_ones());
            self.fired += count(*fired);
            self.predicted += count(*predicted);
            self.found += count(predicted & fired);
        }
    }

    /// The recall and densities of the tokens counted so far.
    pub fn quality(&self) -> Quality {
        let share = |count: u64| count as f64 / self.all.max(1) as f64;
        let recall = if self.fired == 0 { 1.0 } else { self.found as f64 / self.fired as f64 };
        Quality { recall, density: share(self.predicted), true_density: share(self.fired) }
    }
}

/// A histogram of a predictor's scores, from which the [`Quality`] at any threshold can be computed.
pub struct Scores {
    /// From the lowest scores up: how many there were, and how many of their neurons fired.
    bins: Vec<[u64; 2]>,
}

impl Scores {
    pub(crate) const BYTES: usize = BINS * size_of::<[u64; 2]>();

    pub(crate) fn new() -> Self {
        Self { bins: vec![[0; 2]; BINS] }
    }

    pub(crate) fn add(&mut self, score: f32, fired: bool) {
        let bin = &mut self.bins[bin_of(score)];
        *bin = [bin[0] + 1, bin[1] + u64::from(fired)];
    }

    /// The quality at the predictor's own threshold, which is zero.
    pub fn at_threshold(&self) -> Quality {
        self.tally_from(bin_of(0.0)).quality()
    }

    /// The quality at the highest threshold that reaches `recall` on the scored samples.
    pub fn at_recall(&self, recall: f64) -> Quality {
        self.tally_from(self.bin_for(recall)).quality()
    }

    /// The highest threshold that reaches `recall`, or 0 if no neuron fired.
    pub(crate) fn threshold_for(&self, recall: f64) -> f32 {
        let key = (self.bin_for(recall) as u32) << (32 - BIN_BITS);
        f32::from_bits(if key & SIGN == 0 { !key } else { key ^ SIGN })
    }

    fn bin_for(&self, recall: f64) -> usize {
        let wanted = recall * self.tally_from(0).fired as f64;
        let mut found = 0;
        let reaches = |&[_, fired]: &[u64; 2]| {
            found += fired;
            fired > 0 && found as f64 >= wanted
        };
        self.bins.iter().rposition(reaches).unwrap_or(bin_of(0.0))
    }

    fn tally_from(&self, bin: usize) -> Tally {
        let sum = |bins: &[[u64; 2]]| [0, 1].map(|kind| bins.iter().map(|bin| bin[kind]).sum());
        let ([all, fired], [predicted, found]) = (sum(&self.bins), sum(&self.bins[bin..]));
        Tally { all, fired, predicted, found }
    }
}

/// Flipping a float's sign, and a negative one's other bits, puts its bits in the order of its value.
fn bin_of(score: f32) -> usize {
    let bits = score.to_bits();
    let key = if bits & SIGN == 0 { bits ^ SIGN } else { !bits };
    (key >> (32 - BIN_BITS)) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threshold_is_the_highest_that_reaches_the_recall() {
        let mut scores = Scores::new();
        for (score, fired) in [(7.0, true), (1.5, false), (0.5, true), (-0.25, false)] {
            scores.add(score, fired);
        }
        for (score, fired) in [(-3.0, true), (-4.0, false), (-90.0, true), (-99.0, false)] {
            scores.add(score, fired);
        }
        let quality = |recall, density| Quality { recall, density, true_density: 0.5 };
        assert_eq!(scores.at_threshold(), quality(0.5, 3.0 / 8.0));
        assert_eq!(scores.at_recall(0.7), quality(0.75, 5.0 / 8.0));
        assert_eq!(scores.at_recall(1.0), quality(1.0, 7.0 / 8.0));
        assert!((-3.03..-3.0).contains(&scores.threshold_for(0.7)));
        assert_eq!(scores.threshold_for(0.25), 7.0);
    }

    #[test]
    fn a_tally_ignores_the_bits_past_the_last_neuron() {
        let mut tally = Tally::default();
        tally.add(66, &[0b0111, u64::MAX], &[0b1100, 0b101]);
        assert_eq!(tally, Tally { all: 66, fired: 3, predicted: 5, found: 2 });
    }
}
