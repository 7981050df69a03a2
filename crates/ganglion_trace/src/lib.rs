//! Traces, which show when the engine read, computed and waited, and [`recording`]s, which list the
//! clusters that each token needed.
//!
//! A [`Recorder`] collects spans and counters from any thread in a fixed-size buffer. It writes them as
//! JSON for [Perfetto](https://ui.perfetto.dev), or, with the default feature `figures`, as a report in
//! one HTML page.
//!
//! ```
//! use ganglion_trace::{Phase, Recorder, span, stall};
//!
//! let recorder = Recorder::new(1 << 20);
//! recorder.step(Phase::Decode, 1);
//! let submitted = recorder.now();
//! {
//!     let _waiting = stall!(recorder, "demand read", layer = 3);
//! }
//! let read = recorder.flash_span("read", submitted, recorder.now(), [("layer", 3)]);
//! {
//!     let _computing = span!(recorder, "cluster", layer = 3, expert = 17).follows(read);
//! }
//! recorder.counter("cache hit rate", 0.75);
//!
//! let (mut json, mut html) = (Vec::new(), Vec::<u8>::new());
//! recorder.write_chrome(&mut json)?;
//! # #[cfg(feature = "figures")]
//! recorder.write_html(&mut html)?;
//! # Ok::<(), std::io::Error>(())
//! ```

#![cfg_attr(not(feature = "figures"), expect(dead_code, reason = "only figures read some records"))]

mod buffer;
mod chrome;
#[cfg(feature = "figures")]
mod figure;
mod grid;
#[cfg(feature = "figures")]
mod html;
mod lanes;
mod log;
mod macros;
mod record;
mod recorder;
pub mod recording;
mod room;
mod sites;
mod span;
mod summary;

#[cfg(feature = "figures")]
pub use figure::{LinePlot, Series, Window, line_plot_svg, timeline_svg};
pub use grid::ClusterUse;
pub use record::{ReadId, Timestamp};
pub use recorder::Recorder;
pub use span::Span;
pub use summary::Phase;

/// Re-exported for the macros, so that their callers need not depend on `tracing`.
#[doc(hidden)]
pub use tracing as __tracing;
