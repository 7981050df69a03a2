//! Retrying system calls that fail with a transient error.

use std::io::{self, ErrorKind};
use std::thread;
use std::time::Duration;

/// The maximum number of consecutive retries without progress, so that a call fails rather than hangs.
pub(crate) const MAX_RETRIES: u32 = 1000;

pub(crate) const RETRY_PAUSE: Duration = Duration::from_micros(200);

/// Whether the same call may well succeed if it is made again.
pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock)
}

/// Retries a blocking `call` while its error is transient, up to `MAX_RETRIES` times.
pub(crate) fn retrying<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..MAX_RETRIES {
        match call() {
            Err(error) if is_transient(&error) => thread::sleep(RETRY_PAUSE),
            outcome => return outcome,
        }
    }
    call()
}
