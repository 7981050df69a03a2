//! Figures in SVG. Each is written as it is drawn, and takes its colours from `figure.css`.

pub(crate) mod heat_map;
pub(crate) mod latencies;
mod line_plot;
pub(crate) mod stalls;
pub(crate) mod svg;
pub(crate) mod text;
pub(crate) mod timeline;
pub(crate) mod window;

pub use line_plot::{LinePlot, Series, line_plot_svg};
pub use timeline::timeline_svg;
pub use window::Window;
