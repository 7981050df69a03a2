//! Stop strings. Text that could be the start of one is held back until it is known not to be, so
//! nothing that was shown ever has to be taken back.

/// Cuts a stream of text just before the first stop string to be completed.
///
/// The result does not depend on how the text is divided into chunks.
///
/// ```
/// # use ganglion_text::StopFilter;
/// let mut filter = StopFilter::new(["\nUser:"]);
/// assert_eq!(filter.push("Blue.\nUs").text, "Blue.");
/// assert!(filter.push("er: why?").stopped);
/// ```
#[derive(Debug, Clone, Default)]
pub struct StopFilter {
    stops: Vec<String>,
    /// What the last call released, followed by what it held.
    buffer: String,
    released: usize,
    stopped: bool,
}

/// The output of a [`StopFilter`] for one chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Filtered<'a> {
    /// Text that is safe to show, which may be empty.
    pub text: &'a str,
    /// Whether a stop string has been found. No text follows it.
    pub stopped: bool,
}

impl StopFilter {
    /// Creates a filter for the given stop strings. Empty strings are ignored.
    pub fn new(stops: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let stops = stops.into_iter().map(Into::into).filter(|stop| !stop.is_empty()).collect();
        Self { stops, ..Self::default() }
    }

    /// Filters the next chunk of the reply, buffering any tail that could be the start of a stop
    /// string.
    pub fn push(&mut self, chunk: &str) -> Filtered<'_> {
        self.buffer.drain(..self.released);
        if !self.stopped {
            self.buffer.push_str(chunk);
        }
        if let Some(start) = self.first_completed() {
            self.buffer.truncate(start);
            self.stopped = true;
        }
        self.released = if self.stopped { self.buffer.len() } else { self.first_begun() };
        Filtered { text: &self.buffer[..self.released], stopped: self.stopped }
    }

    /// Ends the reply, and returns the text that was still held.
    pub fn finish(&mut self) -> &str {
        self.buffer.drain(..self.released);
        self.released = self.buffer.len();
        &self.buffer
    }

    /// Where the stop string that ends first begins.
    fn first_completed(&self) -> Option<usize> {
        let found = |stop: &String| self.buffer.find(stop).map(|start| (start + stop.len(), start));
        self.stops.iter().filter_map(found).min().map(|(_, start)| start)
    }

    /// Where the longest tail that could grow into a stop string begins.
    fn first_begun(&self) -> usize {
        let mut starts = self.buffer.char_indices().map(|(start, _)| start);
        starts
            .find(|&start| self.stops.iter().any(|stop| stop.starts_with(&self.buffer[start..])))
            .unwrap_or(self.buffer.len())
    }
}
