//! The causal depthwise convolution that recurrent mixers apply to their inputs.

use crate::{Kernels, activation::gated};

/// A causal depthwise convolution: each channel's weighted sum over its last few inputs.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// Returns the input row with a given index. Position `p` sums `taps` rows starting at row `p`,
    /// and the last of those is the position's own input.
    pub rows: &'a (dyn Fn(usize) -> &'a [f32] + Sync),
    /// `[taps][channels]`, starting with the weights for the oldest row.
    pub weights: &'a [f32],
    /// One bias per channel, or empty for none.
    pub bias: &'a [f32],
    /// The kernel size: how many rows a position sums.
    pub taps: usize,
    /// The distance between consecutive taps, in rows.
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

    /// The convolution's output, followed by SiLU.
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
