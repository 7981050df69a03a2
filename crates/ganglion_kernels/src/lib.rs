//! Block formats, matrix products, attention and norms for the Ganglion engine.

mod codec;
mod format;
mod panel;

pub use codec::{dequantize, quantize};
pub use format::Format;
pub use panel::{PANEL_ROWS, interleave};
