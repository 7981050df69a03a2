//! When the engine holds back: for a cap on its speed, or because it has been suspended.

use std::time::{Duration, Instant};

use bevy_ecs::prelude::*;

#[derive(Default, Resource)]
pub(crate) struct Throttle {
    /// Whether to compute nothing, and hold no cluster and no activation.
    pub suspended: bool,
    /// Whether this step is only to bring memory in line with the plan.
    pub tidying: bool,
    /// The least mean time from one token of a reply to its next.
    pub interval: Option<Duration>,
    /// When replies may next advance. They all wait together, so that they share their reads.
    pub due: Option<Instant>,
    /// Whether that kept some reply out of the last step.
    pub held_back: bool,
}

impl Throttle {
    pub fn is_held(&self) -> bool {
        self.suspended || self.tidying
    }

    /// Accounts for a reply that got `tokens` from a step that began at `from`.
    pub fn spend(&mut self, from: Instant, tokens: usize) {
        let due =
            self.interval.and_then(|each| from.checked_add(each.saturating_mul(tokens as u32)));
        self.due = self.due.max(due);
    }
}
