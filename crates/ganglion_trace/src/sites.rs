//! Interned call sites. A span's kind, name and argument names are stored once, and records refer to
//! them by index.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::room::filled;
use crate::summary::Phase;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Work on one thread. The spans of a thread nest.
    Work,
    /// A wait on one thread, named for its cause.
    Stall,
    /// A span of the XPU queue of this name.
    Queue(&'static str),
    /// A read in flight. These overlap freely.
    Flash,
    Step(Phase),
    /// The value that a quantity has from now on.
    Counter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Site {
    pub kind: Kind,
    pub name: &'static str,
    /// The names of the arguments. An unused one is empty.
    pub keys: [&'static str; 3],
}

impl Site {
    /// Equality that compares string addresses first, to avoid reading the text.
    fn is(&self, other: &Self) -> bool {
        let same = |a: &str, b: &str| std::ptr::eq(a, b) || a == b;
        same(self.name, other.name)
            && self.keys.iter().zip(other.keys).all(|(a, b)| same(a, b))
            && self.kind == other.kind
    }

    /// Splits `args` into a site and its values, which saturate at `u32::MAX`.
    #[inline]
    pub fn new<const N: usize>(
        kind: Kind,
        name: &'static str,
        args: [(&'static str, usize); N],
    ) -> (Self, [u32; 3]) {
        const { assert!(N <= 3, "a span takes three arguments at most") };
        let args: [_; 3] = std::array::from_fn(|i| args.get(i).copied().unwrap_or_default());
        let values = args.map(|(_, value)| value.try_into().unwrap_or(u32::MAX));
        (Self { kind, name, keys: args.map(|(key, _)| key) }, values)
    }
}

/// The number and total duration of stalls.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stalled {
    pub times: u64,
    pub nanos: u64,
}

#[derive(Default)]
struct Entry {
    site: OnceLock<Site>,
    /// By phase, the two fields of [`Stalled`].
    stalled: [[AtomicU64; 2]; 2],
}

/// An insert-only hash table.
pub(crate) struct Sites(Box<[Entry]>);

impl Sites {
    pub fn new(room: &mut usize, bytes: usize) -> Self {
        Self(filled(room, bytes, 256))
    }

    /// The index of `site`, unless it is new and the table is full.
    pub fn intern(&self, site: &Site) -> Option<usize> {
        let first = site.name.as_ptr().addr().checked_rem(self.0.len())?;
        (first..self.0.len())
            .chain(0..first)
            .find(|&i| self.0[i].site.get_or_init(|| *site).is(site))
    }

    pub fn get(&self, index: usize) -> Option<&Site> {
        self.0.get(index)?.site.get()
    }

    pub fn add_stall(&self, index: usize, phase: Phase, length: u64) {
        let [times, nanos] = &self.0[index].stalled[phase as usize];
        times.fetch_add(1, Relaxed);
        nanos.fetch_add(length, Relaxed);
    }

    /// The total for each cause of a stall in `phase`, the longest first.
    pub fn stalls(&self, phase: Phase) -> Vec<(&'static str, Stalled)> {
        let mut causes = std::collections::BTreeMap::<_, Stalled>::new();
        for Entry { site, stalled } in &self.0 {
            let [times, nanos] = stalled[phase as usize].each_ref().map(|it| it.load(Relaxed));
            if let Some(site) = site.get().filter(|_| times > 0) {
                let total = causes.entry(site.name).or_default();
                *total = Stalled { times: total.times + times, nanos: total.nanos + nanos };
            }
        }
        let mut causes = Vec::from_iter(causes);
        causes.sort_by_key(|(_, total)| std::cmp::Reverse(total.nanos));
        causes
    }
}
