//! A timeline of the engine's work.

use std::{io, ops::Range};

use ganglion_trace::{Recorder, Window, timeline_svg};

/// What an engine has recorded, if it was built with [`trace`](crate::EngineBuilder::trace).
///
/// It goes on filling while the engine runs, and outlives it.
#[derive(Clone, Debug)]
pub struct Trace(pub(crate) Recorder);

impl Trace {
    /// Writes the trace so far in the Chrome trace event format, which Perfetto opens.
    ///
    /// # Errors
    ///
    /// If `out` fails.
    pub fn write_chrome(&self, out: impl io::Write) -> io::Result<()> {
        self.0.write_chrome(out)
    }

    /// Writes a report on the trace so far: one HTML page of figures, which fetches nothing.
    ///
    /// # Errors
    ///
    /// If `out` fails.
    pub fn write_html(&self, out: impl io::Write) -> io::Result<()> {
        self.0.write_html(out)
    }

    /// An SVG file of the same `layers` of the same decoding `step` in each of the titled `traces`,
    /// one above the other on one scale.
    pub fn compare(traces: &[(&str, &Self)], step: usize, layers: Range<usize>) -> String {
        let traces: Vec<_> = traces.iter().map(|&(title, trace)| (title, &trace.0)).collect();
        timeline_svg(&traces, Window::Layers { step, layers })
    }

    /// How many records there was no room for.
    pub fn dropped(&self) -> u64 {
        self.0.dropped()
    }
}
