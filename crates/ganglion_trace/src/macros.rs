//! Spans that go to a recorder and to `tracing` at once. These are macros because `tracing` needs
//! the names of a span and its fields at compile time.

/// Starts a span on the calling thread's lane (its row in the timeline), and a `tracing` span of the
/// same name and fields.
///
/// It takes a [`Recorder`](crate::Recorder), a literal name and up to three `usize` fields. The
/// `tracing` span has the target `ganglion` and the level `DEBUG`, and does not need the recorder
/// to be on.
///
/// ```
/// # let (recorder, layer) = (ganglion_trace::Recorder::off(), 3);
/// let _span = ganglion_trace::span!(recorder, "attend", layer = layer, rows = 1);
/// ```
#[macro_export]
macro_rules! span {
    ($recorder:expr, $name:literal $(, $key:ident = $value:expr)* $(,)?) => {
        $crate::__begin!($recorder, span($name), $name, [], $($key = $value),*)
    };
}

/// Like [`span!`], but on the lane of an XPU queue (a processor's work queue). The queue's name is any
/// `&'static str`, and becomes the field `queue` of the `tracing` span.
///
/// ```
/// # let recorder = ganglion_trace::Recorder::off();
/// let _span = ganglion_trace::queue_span!(recorder, "dense", "dense compute", layer = 3);
/// ```
#[macro_export]
macro_rules! queue_span {
    ($recorder:expr, $queue:expr, $name:literal $(, $key:ident = $value:expr)* $(,)?) => {{
        let queue: &'static str = $queue;
        $crate::__begin!($recorder, queue_span(queue, $name), $name, [queue], $($key = $value),*)
    }};
}

/// Like [`span!`], but for time in which the engine waits. The cause is any `&'static str`, and is the
/// field `cause` of a `tracing` span named `stall`.
///
/// ```
/// # let recorder = ganglion_trace::Recorder::off();
/// let _stall = ganglion_trace::stall!(recorder, "late prefetch", layer = 3);
/// ```
#[macro_export]
macro_rules! stall {
    ($recorder:expr, $cause:expr $(, $key:ident = $value:expr)* $(,)?) => {{
        let cause: &'static str = $cause;
        $crate::__begin!($recorder, stall(cause), "stall", [cause], $($key = $value),*)
    }};
}

#[doc(hidden)]
#[macro_export]
macro_rules! __begin {
    (
        $recorder:expr, $method:ident($($lead:expr),*), $name:literal, [$($field:ident)?],
        $($key:ident = $value:expr),*
    ) => {{
        let recorder = &$recorder;
        let [$($key),*]: [usize; _] = [$($value),*];
        let mut span = recorder.$method($($lead,)* [$((stringify!($key), $key)),*]);
        // Checking first avoids the cost of creating and dropping a disabled `tracing` span.
        if $crate::__tracing::Level::DEBUG <= $crate::__tracing::metadata::LevelFilter::current() {
            span.__trace($crate::__tracing::debug_span!(
                target: "ganglion", $name, $($field,)? $($key,)*
            ));
        }
        span
    }};
}
