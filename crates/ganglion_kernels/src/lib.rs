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
mod convolution;
mod delta_rule;
mod dispatch;
mod elementwise;
mod format;
mod grid;
mod inputs;
mod math;
mod matmul;
mod panel;
mod scan;
mod simd;

pub use activation::gelu_exponent;
pub use attention::{
    Attention, HeadPage, KvFormat, MAX_HEAD_DIM, MAX_KEY_DIM, PAGE_POSITIONS, SelectedPage,
};
pub use bundle::{InputGroup, RowInput, RowSum, from_bundle_row, to_bundle_row};
pub use codec::{dequantize, quantize};
pub use convolution::Convolution;
pub use delta_rule::DeltaHead;
pub use dispatch::Kernels;
pub use format::Format;
pub use grid::GridMut;
pub use inputs::{InputBlock, Inputs};
pub use matmul::Matrix;
pub use panel::{PANEL_ROWS, interleave, panel_row};
pub use scan::Scan;

/// Whether the kernels were built with optimisation. Without it each intrinsic is a function call.
pub const IS_OPTIMISED: bool = !matches!(env!("OPT_LEVEL").as_bytes(), b"0");
