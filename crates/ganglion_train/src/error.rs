//! Training errors.

use std::io;

use crate::MIN_SAMPLES;

/// A result whose error defaults to this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error in storing samples or training a predictor.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The scratch file could not be created, read or written.
    #[error("cannot use a scratch file: {0}. Check its disk, then try again")]
    Scratch(#[from] io::Error),
    /// There are fewer samples than [`MIN_SAMPLES`].
    #[error("{0} tokens are too few to train on. Give {MIN_SAMPLES} or more")]
    TooFewSamples(usize),
    /// An input is NaN, infinite, or too large for `f16`.
    #[error("the layer's input is NaN, infinite or too large for f16. Check the model's weights")]
    OutOfRange,
    /// The caller asked to stop.
    #[error("training was cancelled")]
    Cancelled,
}
