//! Who goes first, and how fast.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

/// A reply's standing beside others. It changes when tokens come, never which.
///
/// A higher one starts first, and is the last to lose its KV cache when memory is short. Replies
/// below the highest that is live advance in one step of four.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// Chatter in the background.
    Low,
    /// The default.
    #[default]
    Normal,
    /// Whoever the user is waiting for.
    High,
}

impl Priority {
    pub(crate) fn into_runtime(self) -> ganglion_runtime::Priority {
        match self {
            Self::Low => ganglion_runtime::Priority::Low,
            Self::Normal => ganglion_runtime::Priority::Normal,
            Self::High => ganglion_runtime::Priority::High,
        }
    }
}

/// The lowest speed limit, in tokens a second.
const SLOWEST: f32 = 0.001;

/// The time between tokens under a speed limit.
pub(crate) fn interval(tokens_per_second: Option<f32>) -> Result<Option<Duration>> {
    match tokens_per_second {
        None => Ok(None),
        Some(limit) if limit >= SLOWEST => Ok(Some(Duration::from_secs_f32(limit.recip()))),
        Some(limit) => {
            let message = format!(
                "a speed limit of {limit} tokens a second is out of range: give {SLOWEST} or \
                 more, or suspend the engine"
            );
            Err(Error::new(ErrorKind::InvalidInput, message))
        }
    }
}
