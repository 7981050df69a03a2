//! The handle that systems record through. Switched off, each call is one branch.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, io};

use crate::chrome;
use crate::log::Log;
use crate::record::{Args, Kind, Record, Timestamp};

/// Records spans and counters from any thread. Clones share one buffer. The default is off.
#[derive(Clone, Default)]
pub struct Recorder {
    log: Option<Arc<Log>>,
}

impl Recorder {
    /// A recorder that keeps nothing and never reads the clock.
    pub const fn off() -> Self {
        Self { log: None }
    }

    /// A recorder that takes `capacity_bytes` of memory now, and no more later.
    ///
    /// A mebibyte holds about 9,000 records. Those that come when it is full are
    /// [counted](Self::dropped) and left out.
    pub fn new(capacity_bytes: usize) -> Self {
        Self { log: Some(Arc::new(Log::new(capacity_bytes))) }
    }

    /// Whether this recorder was made by [`new`](Self::new).
    #[inline]
    pub fn is_on(&self) -> bool {
        self.log.is_some()
    }

    /// The present moment, or zero when the recorder is off.
    #[inline]
    pub fn now(&self) -> Timestamp {
        self.log.as_deref().map(Log::now).unwrap_or_default()
    }

    /// Starts a span on the calling thread's lane, which ends when the guard is dropped.
    ///
    /// `args` holds up to three named integers, such as `[("layer", 3)]`.
    #[inline]
    pub fn span<const N: usize>(
        &self,
        name: &'static str,
        args: [(&'static str, usize); N],
    ) -> Span<'_> {
        let begin = |log| OpenSpan { log, name, args: Args::new(args), start: Log::now(log) };
        Span { open: self.log.as_deref().map(begin), not_send: PhantomData }
    }

    /// Records a read that was in flight from `start` to `end`. Such spans may overlap.
    #[inline]
    pub fn flash_span<const N: usize>(
        &self,
        name: &'static str,
        start: Timestamp,
        end: Timestamp,
        args: [(&'static str, usize); N],
    ) {
        if let Some(log) = &self.log {
            let kind = Kind::Flash { end: end.max(start), args: Args::new(args) };
            log.push(Record { name, start, kind });
        }
    }

    /// Sets the counter `name` from now on. A value that is not finite is ignored.
    #[inline]
    pub fn counter(&self, name: &'static str, value: f64) {
        if let Some(log) = &self.log
            && value.is_finite()
        {
            log.push(Record { name, start: log.now(), kind: Kind::Counter(value) });
        }
    }

    /// How many records there was no room for.
    pub fn dropped(&self) -> u64 {
        self.log.as_deref().map_or(0, Log::dropped)
    }

    /// Streams all that has been recorded so far as Chrome trace event JSON.
    ///
    /// The output is buffered here, so `out` can be a bare file.
    pub fn write_chrome(&self, out: impl io::Write) -> io::Result<()> {
        match &self.log {
            Some(log) => chrome::write(log, out),
            None => chrome::write(&Log::new(0), out),
        }
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("is_on", &self.is_on()).finish_non_exhaustive()
    }
}

/// A span in progress, from [`Recorder::span`]. Dropping it ends the span.
#[must_use = "the span ends when this is dropped"]
pub struct Span<'a> {
    open: Option<OpenSpan<'a>>,
    /// A lane's spans must nest, so each ends on the thread where it began.
    not_send: PhantomData<*const ()>,
}

impl Drop for Span<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(open) = &self.open {
            open.finish();
        }
    }
}

struct OpenSpan<'a> {
    log: &'a Log,
    name: &'static str,
    args: Args,
    start: Timestamp,
}

impl OpenSpan<'_> {
    fn finish(&self) {
        let &Self { log, name, args, start } = self;
        let end = log.now();
        if let Some(lane) = log.lane() {
            log.push(Record { name, start, kind: Kind::Thread { lane, end, args } });
        }
    }
}
