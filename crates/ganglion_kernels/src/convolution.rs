//! A causal convolution of each channel by itself, which recurrent mixers put before their state.

use crate::{Kernels, activation::gated};

/// Each channel's weighted sum over its last few inputs.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// A row of inputs by its index. Position `p` sums `taps` rows from `p` on, of which the last is
    /// its own.
    pub rows: &'a (dyn Fn(usize) -> &'a [f32] + Sync),
    /// `[taps][channels]`, those of the oldest row first.
    pub weights: &'a [f32],
    /// Empty, or what each channel's sum starts from.
    pub bias: &'a [f32],
    /// How many rows a position sums.
    pub taps: usize,
    /// The distance from one of those rows to the next.
    pub dilation: usize,
}

impl<'a> Convolution<'a> {
    /// A position's own row.
    #[inline(always)]
    pub(crate) fn own(self, position: usize) -> &'a [f32] {
        (self.rows)(position + (self.taps - 1) * self.dilation)
    }

    /// Sums the channels from `first` on.
    #[inline(always)]
    fn sum(self, position: usize, first: usize, out: &mut [f32]) {
        match self.bias.get(first..first + out.len()) {
            Some(bias) => out.copy_from_slice(bias),
            None => out.fill(0.0),
        }
        for (tap, weights) in self.weights.chunks(self.weights.len() / self.taps).enumerate() {
            let inputs = &(self.rows)(position + tap * self.dilation)[first..];
            for ((out, input), weight) in out.iter_mut().zip(inputs).zip(&weights[first..]) {
                *out += input * weight;
            }
        }
    }

    /// Those sums, each times its own sigmoid.
    #[inline(always)]
    pub(crate) fn activated(self, position: usize, first: usize, out: &mut [f32]) {
        self.sum(position, first, out);
        for value in out {
            *value = gated(*value, *value);
        }
    }
}

impl Kernels {
    /// Sets `out` to every channel's sum at `position`.
    pub fn convolve(self, convolution: Convolution, position: usize, out: &mut [f32]) {
        self.vectorized(
            #[inline(always)]
            || convolution.sum(position, 0, out),
        );
    }
}
