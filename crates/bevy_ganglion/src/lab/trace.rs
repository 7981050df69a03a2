//! A timeline of the engine's work.

use std::io;

use ganglion_trace::Recorder;

use crate::{Bytes, Engine, EngineBuilder};

/// A timeline of the work of an engine that was built with [`trace`](EngineBuilder::trace).
///
/// It goes on filling while the engine runs, and outlives it.
#[derive(Clone, Debug)]
pub struct Trace(Recorder);

impl EngineBuilder {
    /// Records a [`Trace`], using `capacity` of the memory budget. One MiB holds about 30,000 records.
    pub fn trace(self, capacity: Bytes) -> Self {
        Self { trace_memory: Some(capacity), ..self }
    }
}

impl Engine {
    /// The trace, if one was asked for.
    pub fn trace(&self) -> Option<Trace> {
        self.recorder.is_on().then(|| Trace(self.recorder.clone()))
    }
}

impl Trace {
    /// Writes the trace so far in the Chrome trace event format, which Perfetto opens.
    ///
    /// # Errors
    ///
    /// If `out` fails.
    pub fn write_chrome(&self, out: impl io::Write) -> io::Result<()> {
        self.0.write_chrome(out)
    }

    /// Writes a report on the trace so far, as one self-contained HTML page.
    ///
    /// # Errors
    ///
    /// If `out` fails.
    #[cfg(feature = "figures")]
    pub fn write_html(&self, out: impl io::Write) -> io::Result<()> {
        self.0.write_html(out)
    }

    /// Draws the given `layers` of one decode `step` from each of the titled `traces` as SVG, stacked
    /// on one time scale.
    #[cfg(feature = "figures")]
    pub fn compare(
        traces: &[(&str, &Self)],
        step: usize,
        layers: std::ops::Range<usize>,
    ) -> String {
        let traces: Vec<_> = traces.iter().map(|&(title, trace)| (title, &trace.0)).collect();
        ganglion_trace::timeline_svg(&traces, ganglion_trace::Window::Layers { step, layers })
    }

    /// How many records were dropped because the trace was full.
    pub fn dropped(&self) -> u64 {
        self.0.dropped()
    }
}
