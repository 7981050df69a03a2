//! A timeline of what the engine did, cheap enough to record during a real run.
//!
//! A [`Recorder`] takes spans and counters from any thread into a buffer of fixed size, and writes
//! them out in the Chrome trace event format, which [Perfetto](https://ui.perfetto.dev) opens.
//!
//! ```
//! use ganglion_trace::Recorder;
//!
//! let recorder = Recorder::new(1 << 20);
//! let submitted = recorder.now();
//! {
//!     let _span = recorder.span("attention", [("layer", 3), ("rows", 1)]);
//! }
//! recorder.flash_span("read", submitted, recorder.now(), [("cluster", 17)]);
//! recorder.counter("cache hit rate", 0.75);
//!
//! let mut json = Vec::new();
//! recorder.write_chrome(&mut json)?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod chrome;
mod log;
mod record;
mod recorder;
pub mod recording;

pub use record::Timestamp;
pub use recorder::{Recorder, Span};
