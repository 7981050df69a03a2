//! Limits on running steps: a speed limit, a suspension, or an interrupt.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use bevy_ecs::prelude::*;

#[derive(Default, Resource)]
pub(crate) struct Throttle {
    /// Whether to compute nothing, and hold no weight and no activation.
    pub suspended: bool,
    /// Whether this step is only to bring memory in line with the plan.
    pub rebalancing: bool,
    /// The minimum mean time between two tokens of a reply.
    pub interval: Option<Duration>,
    /// When the first reply that was held back from the last step may go on.
    pub wake: Option<Instant>,
    /// The maximum number of rows that a GPU has room for in a step.
    pub most_rows: Option<usize>,
}

impl Throttle {
    pub fn is_held(&self) -> bool {
        self.suspended || self.rebalancing
    }

    /// The latest time at which a reply may be due and yet advance `now`, given the `first` at
    /// which any is. Those that are nearly due go along with one that is, to share its reads.
    pub fn horizon(&self, now: Instant, first: Option<Instant>) -> Instant {
        let slack = self.interval.filter(|_| first <= Some(now)).unwrap_or_default() / 2;
        now.checked_add(slack).unwrap_or(now)
    }
}

/// A flag with which any thread can abandon the current step within a layer. A later step recomputes its rows.
#[derive(Clone, Debug, Default, Resource)]
pub struct Interrupt {
    raised: Arc<AtomicBool>,
    holds: Arc<AtomicUsize>,
}

/// Keeps an [`Interrupt`] raised until it is dropped.
#[derive(Debug)]
pub struct Hold(Arc<AtomicUsize>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Interrupt {
    /// Raises the flag until the end of this step or the next. Send any message for the engine's thread
    /// before calling this.
    pub fn raise(&self) {
        self.raised.store(true, Ordering::SeqCst);
    }

    /// Makes steps be abandoned until the result is dropped, for a message that cannot be sent yet. Hold it
    /// only briefly.
    pub fn hold(&self) -> Hold {
        self.holds.fetch_add(1, Ordering::Relaxed);
        Hold(Arc::clone(&self.holds))
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed) || self.holds.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn lower(&self) {
        self.raised.swap(false, Ordering::SeqCst);
    }
}
