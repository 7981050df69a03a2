//! A timeline of the engine's work.

use std::io;

use ganglion_trace::Recorder;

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

    /// How many records came after the buffer was full.
    pub fn dropped(&self) -> u64 {
        self.0.dropped()
    }
}
