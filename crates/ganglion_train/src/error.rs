//! What can go wrong in training.

use std::io;

use crate::LEAST_SAMPLES;

/// What training returns.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why there is no predictor.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The scratch file failed.
    #[error("cannot use a scratch file: {0}. Check its disk, then try again")]
    Scratch(#[from] io::Error),
    /// There are fewer than [`LEAST_SAMPLES`].
    #[error("{0} tokens are too few to train on. Give {LEAST_SAMPLES} or more")]
    TooFewSamples(usize),
    /// An input is NaN, infinite, or too large for 16 bits.
    #[error("the layer's input is out of range. Check the model's weights")]
    OutOfRange,
    /// The caller asked to stop.
    #[error("training was cancelled")]
    Cancelled,
}
