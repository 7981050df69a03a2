//! Dense back ends: accelerators that compute whole clusters, through graphs of fixed shapes.
//!
//! A [`DenseBackend`] takes a [`Block`] of one layer's clusters, and computes [`Job`]s with it. A
//! block that stays is loaded once, and its weights become constants of a [`Graph`]. One that is
//! only passing through is streamed: its weights go in with the job.
//!
//! [`open`] gives the back end on ONNX Runtime, which needs the cargo feature `onnx`. What it would
//! take of a memory budget is known without it, from a [`Provider`] and a block's [`Shape`], and
//! [`measure`] finds how fast it is.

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

/// Opens the back end on ONNX Runtime.
///
/// The library stays loaded until the process ends. Its official builds send usage data to Microsoft
/// unless the process has `ORT_DISABLE_TELEMETRY=1`, which only the program can safely set. It is
/// therefore not started unless that variable is 1, or 0 to allow them.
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
