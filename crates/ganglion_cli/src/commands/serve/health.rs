//! Whether the server can go on answering.

use std::sync::{Mutex, MutexGuard, PoisonError};

use bevy_ganglion::ErrorKind;
use futures_lite::FutureExt;
use tokio::sync::watch;

use super::error::{ApiError, Result};

#[derive(Default)]
pub struct Health {
    /// A failure which showed that the engine has stopped, or that the model's file is corrupt or
    /// unreadable.
    fault: Mutex<Option<ApiError>>,
    is_closing: watch::Sender<bool>,
}

impl Health {
    pub fn check(&self) -> Result<()> {
        self.fault().as_ref().map_or(Ok(()), |fault| Err(fault.clone().unavailable()))
    }

    pub fn note_failure(&self, error: &ApiError) {
        if matches!(error.kind, Some(ErrorKind::Stopped | ErrorKind::Damaged | ErrorKind::System)) {
            self.note_success();
            self.fault().get_or_insert_with(|| error.clone());
        }
    }

    /// Clears a storage error, since the storage may have recovered. A corrupt file stays a fault,
    /// because a reply can succeed without reading the corrupt part.
    pub fn note_success(&self) {
        self.fault().take_if(|fault| fault.kind == Some(ErrorKind::System));
    }

    /// Ends all work that is [watching](Self::unless_closing), now and later.
    pub fn close(&self) {
        self.is_closing.send_replace(true);
    }

    pub async fn unless_closing<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let closing = async {
            _ = self.is_closing.subscribe().wait_for(|&is| is).await;
            Err(ApiError::stopped("the server is shutting down"))
        };
        closing.or(work).await
    }

    fn fault(&self) -> MutexGuard<'_, Option<ApiError>> {
        self.fault.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
