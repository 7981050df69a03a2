//! Trains a small network to predict which of a layer's neurons will fire.
//!
//! [`Samples`] stores a layer's inputs, and the neurons that fired for each, in a scratch file.
//! [`train`] streams them, so its memory does not grow with their number. [`Scores`] measures the
//! [`Predictor`] on held-out samples.
//!
//! ```
//! use ganglion_train::{Options, Samples, Shape, train};
//!
//! // One neuron, which fires when its one input is above 0.8.
//! let mut samples = Samples::new_in(&std::env::temp_dir(), Shape { inputs: 1, neurons: 1 })?;
//! for step in 0..2000 {
//!     let input = (step % 100) as f32 / 100.0;
//!     samples.push(&[input], &[u64::from(input > 0.8)])?;
//! }
//! let predictor = train(&mut samples, &Options::new(1), || true)?;
//! assert!(predictor.scores(&mut samples, 1)?.at_threshold().density < 0.25);
//! # Ok::<(), ganglion_train::Error>(())
//! ```

mod adam;
mod error;
mod matrix;
mod network;
mod predictor;
mod samples;
mod scores;
mod start;
#[cfg(test)]
mod tests;
mod training;
mod whitening;

pub use error::{Error, Result};
pub use predictor::Predictor;
pub use samples::{Samples, Shape};
pub use scores::{Quality, Scores, Tally};
pub use training::{MIN_SAMPLES, Options, memory_needed, train};
