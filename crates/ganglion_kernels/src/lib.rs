//! The arithmetic of the Ganglion engine: slices in, slices out.
//!
//! [`Kernels`] is an instruction set that this CPU has, and its methods are the kernels. Each is
//! written once, over vectors of sixteen lanes in which a lane owns an output, or a fixed part of
//! one. An output is therefore summed in one order, and has the same bits whatever the instruction
//! set, the batch or the share of the work that a thread was given.
//!
//! Kernels trust their shapes, which are checked when a model is opened, and panic on a mismatch.

mod activation;
mod attention;
mod bundle;
mod codebook;
mod codec;
mod dispatch;
mod elementwise;
mod format;
mod grid;
mod inputs;
mod math;
mod matmul;
mod panel;
mod recurrent;
mod simd;

pub use activation::gelu_exponent;
pub use attention::{Attention, HeadPage, KvFormat, MAX_HEAD_DIM, PAGE_POSITIONS};
pub use bundle::{InputGroup, RowInput, RowSum, from_bundle_row, to_bundle_row};
pub use codec::{dequantize, quantize};
pub use dispatch::Kernels;
pub use format::Format;
pub use grid::GridMut;
pub use inputs::{InputBlock, Inputs};
pub use matmul::Matrix;
pub use panel::{PANEL_ROWS, interleave, panel_row};
pub use recurrent::{Convolution, DeltaHead};

/// Whether the kernels were built with optimisation. Without it each intrinsic is a function call.
pub const IS_OPTIMISED: bool = !matches!(env!("OPT_LEVEL").as_bytes(), b"0");
