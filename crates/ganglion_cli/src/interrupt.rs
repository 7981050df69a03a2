//! Ctrl-C cancels the work in progress, so that it can clean up. If there is no such work, or on a
//! second press, it exits the process.

use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use bevy_ganglion::Cancel;

/// What a shell reports for a process that Ctrl-C has ended.
pub const EXIT_CODE: u8 = 130;

static ACTIVE_CANCEL: Mutex<Option<Cancel>> = Mutex::new(None);

/// Runs `work`, during which Ctrl-C raises `cancel`.
pub fn cancelling<T>(cancel: Cancel, work: impl FnOnce() -> T) -> T {
    static INSTALL: Once = Once::new();
    // Without a handler Ctrl-C still ends the process, and the next run tidies up.
    INSTALL.call_once(|| _ = ctrlc::set_handler(handle));
    *in_hand() = Some(cancel);
    let outcome = work();
    *in_hand() = None;
    outcome
}

fn handle() {
    match in_hand().take() {
        Some(cancel) => cancel.cancel(),
        None => std::process::exit(EXIT_CODE.into()),
    }
}

fn in_hand() -> MutexGuard<'static, Option<Cancel>> {
    ACTIVE_CANCEL.lock().unwrap_or_else(PoisonError::into_inner)
}
