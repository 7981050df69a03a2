//! When the engine holds back: for a cap on its speed, or because it has been suspended.

use std::time::{Duration, Instant};

use bevy_ecs::prelude::*;

use super::Reply;

#[derive(Default, Resource)]
pub(crate) struct Throttle {
    /// Whether to compute nothing, and hold no cluster and no activation.
    pub suspended: bool,
    /// Whether this step is only to bring memory in line with the plan.
    pub tidying: bool,
    /// The least mean time from one token of a reply to its next.
    pub interval: Option<Duration>,
    /// When the first reply that was held back from the last step may go on.
    pub wake: Option<Instant>,
}

impl Throttle {
    pub fn is_held(&self) -> bool {
        self.suspended || self.tidying
    }

    /// When a reply may next advance, if there is a cap.
    pub fn due(&self, reply: &Reply) -> Option<Instant> {
        let (from, tokens) = reply.last_tokens?;
        from.checked_add(self.interval?.saturating_mul(tokens))
    }

    /// The latest time at which a reply may be due and yet advance `now`, given the `first` at
    /// which any is. Those that are nearly due go along with one that is, to share its reads.
    pub fn horizon(&self, now: Instant, first: Option<Instant>) -> Instant {
        let slack = self.interval.filter(|_| first <= Some(now)).unwrap_or_default() / 2;
        now.checked_add(slack).unwrap_or(now)
    }
}
