//! Puts rows in the pack's format, whether they go on to be panels or bundles.

use ganglion_kernels::{dequantize, quantize};

use super::{pieces::Matrix, pipeline::sized};

/// Weights are quantized this many at a time, which is whole blocks of every format.
const BATCH: usize = 8192;

/// One thread's buffers.
#[derive(Default)]
pub(super) struct Encoder {
    floats: Vec<f32>,
    encoded: Vec<u8>,
}

impl Encoder {
    /// The rows of `matrix` that are in `source`, in the format and at the length of the pack's.
    pub fn encode<'a>(&'a mut self, matrix: &Matrix, source: &'a [u8]) -> &'a [u8] {
        let &Matrix { from, to, cols, padded_cols, .. } = matrix;
        if from == to && matrix.form.value.is_none() {
            return source;
        }
        let rows = source.len() / from.row_bytes(cols);
        let encoded = sized(&mut self.encoded, rows * matrix.encoded_row_bytes());
        let (taken, given) = if cols == padded_cols { (BATCH, BATCH) } else { (cols, padded_cols) };
        let batches = encoded.chunks_mut(to.row_bytes(given));
        for (input, output) in source.chunks(from.row_bytes(taken)).zip(batches) {
            let floats = sized(&mut self.floats, output.len() / to.block_bytes() * to.block_len());
            let (weights, padding) = floats.split_at_mut(floats.len() - (given - taken));
            dequantize(from, input, weights);
            if let Some(value) = matrix.form.value {
                weights.iter_mut().for_each(|weight| *weight = value(*weight));
            }
            padding.fill(0.0);
            quantize(to, floats, output);
        }
        encoded
    }
}
