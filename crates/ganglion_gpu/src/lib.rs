//! The engine's kernels on a GPU, through wgpu.
//!
//! A [`Gpu`] records uploads, [`kernels`] and downloads, in order. A thread of its own makes every
//! call to wgpu, so recording cannot fail or hang: whatever goes wrong is reported when a result is
//! asked for.
//!
//! ```text
//! Gpu::write ─► the staging ring ─┐
//! Gpu::multiply, … ─► commands ───┴─► Gpu::submit ─► the driver's thread ─► wgpu ─► Gpu::receive
//! ```
//!
//! All activations are in one array of 32-bit words, and a kernel is told where its own start. Those
//! that are a quantized matrix's inputs are also in a second array, rounded to eight bits in runs of 32.

#![cfg(feature = "wgpu")]

mod device;
mod driver;
mod encoder;
mod error;
pub mod kernels;
mod pipelines;
mod queue;
mod rates;
mod shaders;
mod submission;

pub use device::{Info, Options, SharedGpu};
pub use error::Error;
pub use queue::Gpu;
pub use rates::Rates;
pub use shaders::has_shader;
pub use submission::{BufferId, Channel, Sizes};
pub use wgpu;
