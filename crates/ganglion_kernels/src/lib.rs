//! The Ganglion engine's CPU kernels, which work on plain slices.
//!
//! A [`Kernels`] value stands for an instruction set that this CPU supports, and its methods are
//! the kernels. Each kernel is written once, over vectors of sixteen lanes. A lane computes one
//! output, or a fixed part of one, so results are bit-identical for any instruction set, batch size
//! or division of work among threads.
//!
//! Matrices are stored as *panels*: sixteen GGUF rows, interleaved so that each lane has one row
//! (see [`Kernels::interleave`]). Sparse models use *bundle rows* instead, which can be multiplied
//! one neuron at a time (see [`to_bundle_row`]).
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
mod sweep;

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
pub use sweep::{CacheLine, SWEEPS, Sweep};

/// Whether the kernels were built with optimisation. Without it each intrinsic is a function call.
pub const IS_OPTIMISED: bool = !matches!(env!("OPT_LEVEL").as_bytes(), b"0");
