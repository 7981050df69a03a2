//! Choices that change the speed and never the answer.
//!
//! A policy only proposes. One for retention writes each cluster's `Heat`, and one for prefetch
//! lists `Guesses`; the system that follows it in its stage checks and applies.

mod look_ahead;
mod lru;
mod next_use;

use bevy_app::{App, Plugin};
pub(crate) use look_ahead::LookAheadPlugin;

/// Which clusters the cache keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retention {
    /// Those that are expected to be needed soonest.
    #[default]
    NextUse,
    /// Those that were needed last. It never hits once a token needs more than the cache holds.
    Lru,
}

impl Plugin for Retention {
    fn build(&self, app: &mut App) {
        match self {
            Self::NextUse => next_use::plugin(app),
            Self::Lru => lru::plugin(app),
        }
    }
}
