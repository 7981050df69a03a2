//! Searches for the scales of eight groups of weights at once, and measures their rounding error.
//!
//! A group is the run of weights that share a scale. Every search here alternates two steps: round
//! the weights to a grid, then fit the grid to the codes that came out, by weighted least squares.

use super::lanes::{LANES, Lanes};

/// Beyond what any format can hold, yet small enough that sums of squares stay finite.
const LARGEST: f32 = 1e9;

/// The least and the greatest code of a format.
pub(super) type Codes = (f32, f32);

/// Eight groups of `N` weights, a group to a lane.
pub(super) struct Groups<const N: usize> {
    pub values: [Lanes; N],
    /// How much each value's squared error counts: one, plus its size relative to its group's.
    ///
    /// Plain squared error clips large weights too readily for a language model's good, and
    /// weighting by the square neglects the small ones.
    pub importance: [Lanes; N],
    /// The ends of each group's range, widened to include zero.
    pub least: Lanes,
    pub greatest: Lanes,
}

/// Sums over a group, weighted by importance, of its codes `q` and values `x`.
#[derive(Clone, Copy)]
pub(super) struct Moments {
    pub q: Lanes,
    pub qq: Lanes,
    pub qx: Lanes,
}

impl<const N: usize> Groups<N> {
    /// Takes up to eight consecutive groups. Those that are missing are zeros.
    #[inline(always)]
    pub fn new(weights: &[f32]) -> Self {
        let mut values = [Lanes::ZERO; N];
        for (lane, group) in weights.as_chunks::<N>().0.iter().take(LANES).enumerate() {
            for (x, weight) in values.iter_mut().zip(group) {
                x.0[lane] = *weight;
            }
        }
        let (mut least, mut greatest, mut squares) = (Lanes::ZERO, Lanes::ZERO, Lanes::ZERO);
        for x in &mut values {
            *x = x.map(|x| if x.is_nan() { 0.0 } else { x }).max(-LARGEST).min(LARGEST);
            (least, greatest) = (least.min(*x), greatest.max(*x));
            squares += *x * *x;
        }
        let per_typical = (squares / N as f32).map(f32::sqrt).inverse();
        let mut importance = values;
        for w in &mut importance {
            *w = w.abs() * per_typical + 1.0;
        }
        Self { values, importance, least, greatest }
    }

    /// The moments of the codes nearest to `(x + offset) / scale`.
    #[inline(always)]
    pub fn moments(&self, scale: Lanes, offset: Lanes, (low, high): Codes) -> Moments {
        let inverse = scale.inverse();
        let mut sums = Moments { q: Lanes::ZERO, qq: Lanes::ZERO, qx: Lanes::ZERO };
        for (&x, &w) in self.values.iter().zip(&self.importance) {
            let q = ((x + offset) * inverse).round_within(low, high);
            let weighted = w * q;
            sums.q += weighted;
            sums.qq += weighted * q;
            sums.qx += weighted * x;
        }
        sums
    }

    /// The squared error, weighted by importance, of rounding to `scale * q - offset`.
    #[inline(always)]
    pub fn error(&self, scale: Lanes, offset: Lanes, (low, high): Codes) -> Lanes {
        let inverse = scale.inverse();
        let mut sum = Lanes::ZERO;
        for (&x, &w) in self.values.iter().zip(&self.importance) {
            let x = x + offset;
            let miss = (x * inverse).round_within(low, high) * scale - x;
            sum += w * miss * miss;
        }
        sum
    }

    /// Each group's codes on the grid `scale * q - offset`, counted from the least code.
    #[inline(always)]
    pub fn codes(&self, scale: Lanes, offset: Lanes, (low, high): Codes) -> [[u8; N]; LANES] {
        let inverse = scale.inverse();
        let mut codes = [[0; N]; LANES];
        for (i, &x) in self.values.iter().enumerate() {
            let bytes = (((x + offset) * inverse).round_within(low, high) - low).to_bytes();
            for (group, byte) in codes.iter_mut().zip(bytes) {
                group[i] = byte;
            }
        }
        codes
    }

    /// The best scale for a grid through zero.
    ///
    /// Each trial puts a group's extreme weight on one of the codes in `reaches`, which may be
    /// fractional or out of range. The scale takes whichever sign that needs.
    #[inline(always)]
    pub fn best_scale(&self, codes: Codes, reaches: &[f32]) -> Lanes {
        let extreme = (-self.least).below(self.greatest).pick(self.greatest, self.least);
        let (mut best, mut best_gain) = (Lanes::ZERO, Lanes::ZERO);
        for &reach in reaches {
            let sums = self.moments(extreme / reach, Lanes::ZERO, codes);
            let scale = sums.qx.over(sums.qq);
            // The error is the group's sum of squares, less this.
            let gain = scale * sums.qx;
            best = best_gain.below(gain).pick(scale, best);
            best_gain = best_gain.max(gain);
        }
        best
    }
}

/// `N` evenly spaced numbers from `first` to `last`.
pub(super) const fn spread<const N: usize>(first: f32, last: f32) -> [f32; N] {
    let mut numbers = [first; N];
    let mut i = 1;
    while i < N {
        numbers[i] += (last - first) * i as f32 / (N - 1) as f32;
        i += 1;
    }
    numbers
}
