//! The handle that systems record through. When it is off, each call costs one branch.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use crate::chrome;
use crate::grid::ClusterUse;
use crate::log::Log;
use crate::record::{ReadId, Record, Timestamp};
use crate::sites::{Kind, Site};
use crate::span::Span;
use crate::summary::{Phase, Reads};

/// Records spans and counters from any thread. Clones share one buffer. The default recorder is off.
/// Recording a span takes no lock and does not allocate.
///
/// A span's `args` are up to three named integers, such as `[("layer", 3)]`, which saturate at
/// `u32::MAX`. A *lane* is a row of the timeline, which Perfetto calls a track. The macros
/// [`span!`](crate::span!), [`queue_span!`](crate::queue_span!) and [`stall!`](crate::stall!) do what
/// the methods of those names do, and also emit a `tracing` span.
#[derive(Clone, Default)]
pub struct Recorder {
    log: Option<Arc<Log>>,
}

impl Recorder {
    /// A recorder that keeps nothing and never reads the clock.
    pub const fn off() -> Self {
        Self { log: None }
    }

    /// A recorder that takes no more than `capacity_bytes` of memory.
    ///
    /// A span takes 32 bytes. Once the buffer is full, further spans are dropped and
    /// [counted](Self::dropped). Stall totals, cluster uses and tokens have separate storage, so they
    /// are still recorded.
    pub fn new(capacity_bytes: usize) -> Self {
        Self { log: Some(Arc::new(Log::new(capacity_bytes))) }
    }

    /// Whether this recorder was made by [`new`](Self::new).
    #[inline]
    pub fn is_on(&self) -> bool {
        self.log.is_some()
    }

    /// The current time, or zero when the recorder is off.
    #[inline]
    pub fn now(&self) -> Timestamp {
        Timestamp { nanos: self.log.as_deref().map_or(0, Log::now) }
    }

    /// Starts a span on the calling thread's lane, which ends when the guard is dropped.
    #[inline]
    pub fn span<const N: usize>(
        &self,
        name: &'static str,
        args: [(&'static str, usize); N],
    ) -> Span<'_> {
        Span::begin(self.log.as_deref(), || Site::new(Kind::Work, name, args))
    }

    /// Starts a span on the lane of the XPU queue that is named `queue`.
    #[inline]
    pub fn queue_span<const N: usize>(
        &self,
        queue: &'static str,
        name: &'static str,
        args: [(&'static str, usize); N],
    ) -> Span<'_> {
        Span::begin(self.log.as_deref(), || Site::new(Kind::Queue(queue), name, args))
    }

    /// Records a span on the lane of `queue`, from `start` until now.
    pub fn queue_span_since<const N: usize>(
        &self,
        start: Timestamp,
        queue: &'static str,
        name: &'static str,
        args: [(&'static str, usize); N],
    ) {
        self.queue_span(queue, name, args).backdate(start.nanos);
    }

    /// Starts a stall (a wait) on the calling thread's lane. Stalls are summed by cause and phase, so
    /// two that overlap both count.
    #[inline]
    pub fn stall<const N: usize>(
        &self,
        cause: &'static str,
        args: [(&'static str, usize); N],
    ) -> Span<'_> {
        Span::begin(self.log.as_deref(), || Site::new(Kind::Stall, cause, args))
    }

    /// Records a read that was in flight from `start` to `end`. Such spans may overlap.
    #[inline]
    pub fn flash_span<const N: usize>(
        &self,
        name: &'static str,
        start: Timestamp,
        end: Timestamp,
        args: [(&'static str, usize); N],
    ) -> ReadId {
        let Some(log) = &self.log else { return ReadId::NONE };
        let (site, values) = Site::new(Kind::Flash, name, args);
        let (start, end) = (start.nanos, end.max(start).nanos);
        let cell = log.push(&site, Record { start, end, values, ..Record::default() });
        cell.map_or(ReadId::NONE, ReadId::of)
    }

    /// Sets the counter `name` from now on. A value that is not finite is ignored.
    #[inline]
    pub fn counter(&self, name: &'static str, value: f64) {
        if let Some(log) = self.log.as_ref().filter(|_| value.is_finite()) {
            log.push(&Site::new(Kind::Counter, name, []).0, Record::counter(log.now(), value));
        }
    }

    /// Marks the start of a step of `rows` tokens. The step ends with the last span before the next
    /// call. Its stalls, cluster uses and tokens count towards `phase`.
    #[inline]
    pub fn step(&self, phase: Phase, rows: usize) {
        if let Some(log) = &self.log {
            log.step(phase, rows);
        }
    }

    /// Records a generated token of `sequence`, which added `text` to the reply. `latency` is the time
    /// since that sequence's previous token or, for its first token, since the request.
    #[inline]
    pub fn token(&self, sequence: u32, text: &str, latency: Duration) {
        if let Some(log) = &self.log {
            let latency = latency.as_nanos().try_into().unwrap_or(u64::MAX);
            log.summary().add_token(log.now(), sequence, text, latency, log.phase());
        }
    }

    /// Sets the size of the cache heat map. `clusters_per_layer` is the count of the widest layer. Only
    /// the first call has any effect.
    pub fn set_grid(&self, layers: usize, clusters_per_layer: usize) {
        if let Some(log) = &self.log {
            log.set_grid(layers, clusters_per_layer);
        }
    }

    /// Counts a use of a layer's cluster in the heat map. A cluster outside the [grid](Self::set_grid)
    /// is ignored.
    #[inline]
    pub fn cluster_use(&self, layer: usize, index: usize, usage: ClusterUse) {
        if let Some(log) = &self.log
            && let Some(grid) = log.grid()
        {
            grid.add(layer, index, log.phase(), usage);
        }
    }

    /// Sets the running totals of bytes read, prefetches, and prefetches that were not used.
    #[inline]
    pub fn set_reads(&self, bytes: u64, prefetches: u64, wasted: u64) {
        if let Some(log) = &self.log {
            log.summary().reads = Reads { bytes, prefetches, wasted };
        }
    }

    /// Records a fact about the run, such as its `model`, `budget`, `policy` or `device`. A key that is
    /// given again gets the new value. Up to 32 keys are kept, and values are truncated to 400 bytes.
    pub fn describe(&self, key: &str, value: impl fmt::Display) {
        if let Some(log) = &self.log {
            let value = value.to_string();
            log.summary().describe(key, &value);
        }
    }

    /// How many spans and counter values were dropped for lack of memory.
    pub fn dropped(&self) -> u64 {
        self.log.as_deref().map_or(0, Log::dropped)
    }

    /// Streams everything recorded so far as Chrome trace event JSON.
    ///
    /// The output is buffered here, so `out` can be a bare file.
    pub fn write_chrome(&self, out: impl io::Write) -> io::Result<()> {
        chrome::write(&self.log(), out)
    }

    /// An empty log when the recorder is off.
    pub(crate) fn log(&self) -> Arc<Log> {
        self.log.clone().unwrap_or_else(|| Arc::new(Log::new(0)))
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recorder").field("is_on", &self.is_on()).finish_non_exhaustive()
    }
}
