//! The engine's kernels on a GPU, through wgpu.
//!
//! A [`Gpu`] records uploads, [`kernels`] and downloads, in order. A dedicated driver thread makes
//! every call to wgpu, so recording returns no errors and cannot hang indefinitely. Failures are
//! reported when a result is requested.
//!
//! ```text
//! Gpu::write ─► the staging ring ─┐
//! Gpu::multiply, … ─► commands ───┴─► Gpu::submit ─► the driver's thread ─► wgpu ─► Gpu::receive
//! ```
//!
//! All activations live in one buffer of 32-bit words, and kernels address them by word offset. The
//! inputs of quantized matrices also have a copy in a second buffer, rounded to eight bits in
//! *runs* of 32 values.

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
