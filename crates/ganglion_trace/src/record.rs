//! What is kept of an event: a plain value of fixed size, so that recording never allocates.

use std::time::Duration;

/// A moment on the clock of one [`Recorder`](crate::Recorder).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp {
    pub(crate) nanos: u64,
}

impl Timestamp {
    /// The time from the recorder's creation to this moment.
    pub fn since_start(self) -> Duration {
        Duration::from_nanos(self.nanos)
    }
}

pub(crate) struct Record {
    pub name: &'static str,
    pub start: Timestamp,
    pub kind: Kind,
}

pub(crate) enum Kind {
    /// Work on one thread. The spans of a lane nest.
    Thread { lane: u16, end: Timestamp, args: Args },
    /// A read in flight. These overlap freely.
    Flash { end: Timestamp, args: Args },
    /// The value that a quantity has from now on.
    Counter(f64),
}

/// The named integers that describe a span. An unused entry has an empty name.
#[derive(Clone, Copy)]
pub(crate) struct Args([(&'static str, usize); 3]);

impl Args {
    #[inline]
    pub fn new<const N: usize>(args: [(&'static str, usize); N]) -> Self {
        const { assert!(N <= 3, "a span takes three arguments at most") };
        Self(std::array::from_fn(|i| args.get(i).copied().unwrap_or_default()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, usize)> {
        self.0.into_iter().filter(|(name, _)| !name.is_empty())
    }
}
