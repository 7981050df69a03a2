//! NPU back ends, which compute feed-forward weights through graphs with static shapes.
//!
//! A [`DenseBackend`] takes a [`Block`] of one layer's clusters (groups of feed-forward neurons)
//! and computes [`Job`]s with it. A *resident* block is loaded once, and its weights become
//! constants of a [`Graph`]. A *streamed* block's weights are passed as inputs with each job.
//!
//! [`open`] returns the ONNX Runtime back end, which needs the cargo feature `onnx`, and
//! [`measure`] benchmarks it. [`Provider::costs`] bounds the memory for a block's [`Shape`], and
//! works without the feature.

mod backend;
mod block;
mod costs;
mod error;
mod measure;
#[cfg(feature = "onnx")]
mod onnx;
mod options;

pub use backend::{DenseBackend, Graph, Job};
pub use block::{Block, Shape};
pub use costs::Costs;
pub use error::Error;
pub use measure::{Rate, Rates, measure};
pub use options::{BATCH_SIZES, Options, Provider};

/// Opens the ONNX Runtime back end.
///
/// The library stays loaded until the process ends. Its official builds send usage data to
/// Microsoft unless the process has `ORT_DISABLE_TELEMETRY=1`, which only the application can
/// safely set. ONNX Runtime is therefore started only if that variable is 1, or is 0 to allow
/// telemetry.
///
/// # Errors
///
/// If the cargo feature, the library, the provider or that variable is missing.
pub fn open(options: &Options) -> Result<Box<dyn DenseBackend>, Error> {
    cfg_select! {
        feature = "onnx" => Ok(Box::new(onnx::Onnx::open(options)?)),
        _ => {
            _ = options;
            Err(Error::NotBuilt)
        }
    }
}
