//! The stored form of an event: four 64-bit words, so that recording never allocates.

use std::time::Duration;

use crate::sites::Site;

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

/// Identifies a recorded flash read, so that [`Span::follows`](crate::Span::follows) can link work to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ReadId(u32);

impl ReadId {
    /// No read, which is also the default.
    pub const NONE: Self = Self(0);

    pub(crate) fn of(cell: usize) -> Self {
        Self(cell as u32 + 1)
    }

    pub(crate) fn cell(self) -> Option<usize> {
        (self.0 as usize).checked_sub(1)
    }
}

/// An event without its names. Times are nanoseconds on the recorder's clock.
#[derive(Clone, Copy, Default)]
pub(crate) struct Record {
    pub start: u64,
    pub end: u64,
    /// An index among the lanes of its site's kind.
    pub lane: u16,
    /// A span's arguments, or the two halves of a counter's value.
    pub values: [u32; 3],
    pub follows: ReadId,
}

/// The other 54 bits of a word hold a start time or a duration of up to 208 days.
const INDEX_BITS: u32 = 10;
/// The maximum number of sites, and of lanes of one kind.
pub(crate) const MAX_INDICES: usize = (1 << INDEX_BITS) - 1;

impl Record {
    /// The first word is never zero.
    pub fn pack(self, site: usize) -> [u64; 4] {
        let Self { start, end, lane, values: [a, b, c], follows } = self;
        let join = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let when = start << INDEX_BITS | (site as u64 + 1);
        [when, (end - start) << INDEX_BITS | u64::from(lane), join(a, b), join(c, follows.0)]
    }

    pub fn unpack([when, length, first, second]: [u64; 4]) -> (Self, usize) {
        let (start, index) = (when >> INDEX_BITS, |word| word as usize & MAX_INDICES);
        let record = Self {
            start,
            end: start + (length >> INDEX_BITS),
            lane: index(length) as u16,
            values: [first as u32, (first >> 32) as u32, second as u32],
            follows: ReadId((second >> 32) as u32),
        };
        (record, index(when) - 1)
    }

    pub fn counter(at: u64, value: f64) -> Self {
        let values = [value.to_bits() as u32, (value.to_bits() >> 32) as u32, 0];
        Self { start: at, end: at, values, ..Self::default() }
    }

    pub fn counter_value(&self) -> f64 {
        f64::from_bits(u64::from(self.values[0]) | u64::from(self.values[1]) << 32)
    }
}

/// A record with its names, as it is exported.
#[derive(Clone, Copy)]
pub(crate) struct Event<'a> {
    pub site: &'a Site,
    pub record: Record,
}

impl Event<'_> {
    pub fn args(&self) -> impl Iterator<Item = (&'static str, u32)> {
        self.site.keys.into_iter().zip(self.record.values).filter(|(key, _)| !key.is_empty())
    }

    pub fn arg(&self, name: &str) -> Option<u32> {
        self.args().find(|&(key, _)| key == name).map(|(_, value)| value)
    }
}
