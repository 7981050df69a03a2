//! Block formats, matrix products, attention and norms for the Ganglion engine.

mod format;
mod panel;

pub use format::Format;
pub use panel::{PANEL_ROWS, interleave};
