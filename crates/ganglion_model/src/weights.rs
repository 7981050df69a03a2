//! Weights that a program supplies, rather than a file.

use std::ops::Range;

use ganglion_kernels::Format;

use crate::{Part, Result};

/// Names one matrix or vector of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixId {
    /// What it is for.
    pub part: Part,
    /// Its layer, or 0 for a part outside the layers.
    pub layer: usize,
    /// Its expert, or 0 for a part that is not per-expert.
    pub expert: usize,
}

/// Supplies a model's weights to [`assemble`](crate::assemble()), a few rows at a time.
pub trait Weights: Sync {
    /// The format of a matrix, or `None` if the model has no such part. All experts in a layer must use the
    /// same formats.
    fn format(&self, id: MatrixId) -> Option<Format>;

    /// Fills `out` with `rows`, as GGUF's row-major blocks. A vector is rows of one `f32`.
    ///
    /// It is called from several threads at once, in any order.
    fn read(&self, id: MatrixId, rows: Range<usize>, out: &mut [u8]) -> Result<()>;

    /// A cluster's entry in [`LayerLayout::firing`](crate::LayerLayout::firing), if it is known.
    fn firing(&self, _layer: usize, _expert: usize, _neurons: Range<usize>) -> Option<f32> {
        None
    }
}

/// A layer's predictor in floats, row-major. It reads the normed input, and its threshold is 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainedPredictor {
    /// `rank × hidden`.
    pub first: Vec<f32>,
    /// `rank` values.
    pub first_bias: Vec<f32>,
    /// `neurons × rank`, with the neurons in the pack's order.
    pub second: Vec<f32>,
    /// `neurons` values.
    pub second_bias: Vec<f32>,
}
