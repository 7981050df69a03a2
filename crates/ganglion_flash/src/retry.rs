//! Which failures of a call are worth another try, and how many tries they get.

use std::io::{self, ErrorKind};
use std::thread;
use std::time::Duration;

/// How many tries in a row may bring nothing before a call fails, rather than hangs.
pub(crate) const MAX_RETRIES: u32 = 1000;

pub(crate) const RETRY_PAUSE: Duration = Duration::from_micros(200);

/// Whether the same call may well succeed if it is made again.
pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock)
}

/// Makes a blocking `call` again for as long as its failure is transient, within the limit.
pub(crate) fn retrying<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..MAX_RETRIES {
        match call() {
            Err(error) if is_transient(&error) => thread::sleep(RETRY_PAUSE),
            outcome => return outcome,
        }
    }
    call()
}
