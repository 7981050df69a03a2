//! Stopping work from another thread.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use crate::{Error, Result, thread::Bell};

/// A flag that any thread can raise, to end a load or a reply. Clones share one flag.
#[derive(Clone, Debug, Default)]
pub struct Cancel {
    pub(crate) flag: Arc<AtomicBool>,
    /// An engine that is suspended or resting looks at no flag until it is woken.
    pub(crate) bell: Option<Bell>,
}

impl Cancel {
    /// A flag that has not been raised.
    pub fn new() -> Self {
        Self::default()
    }

    /// Raises the flag, for good. This does not wait.
    pub fn cancel(&self) {
        let was_raised = self.flag.swap(true, Ordering::Relaxed);
        if !was_raised && let Some(bell) = &self.bell {
            bell.ring();
        }
    }

    /// Whether the flag has been raised.
    pub fn is_cancelled(&self) -> bool {
        self.flag.load(Ordering::Relaxed)
    }

    /// Fails as a cancelled conversion does, if the flag has been raised.
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_cancelled() {
            Err(Error::model(ganglion_model::Error::Cancelled))
        } else {
            Ok(())
        }
    }
}
