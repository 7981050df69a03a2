//! Makes chosen system calls fail, so that tests meet bad storage and the engine needs no seam.
//!
//! [`with_faults`] runs a test on a thread whose calls to files, and those of every thread and
//! process that it starts, are held by a seccomp filter. A rule then says what becomes of each.
//! Reads that go through io_uring make no such call.

#![cfg(target_os = "linux")]

mod call;
mod kernel;
mod sweep;

use std::{
    env,
    io::{self, Write},
    ops::RangeBounds,
    panic,
    path::Path,
    sync::{Mutex, mpsc},
    thread,
};

pub use call::{Call, Effect, READS, WRITES};
use kernel::Listener;
pub use kernel::{keep_to_one_core, signal};
pub use libc::{EINVAL, EIO, ENODEV, ENOSPC, EPERM, SIGCONT, SIGINT, SIGKILL, SIGSTOP};
pub use sweep::files_in;

type Rule = Box<dyn FnMut(Call) -> Option<Effect> + Send>;

/// A test's hold on its own system calls.
#[derive(Default)]
pub struct Faults {
    /// The rule that is in force, and the calls that it has struck.
    active: Mutex<Option<(Rule, Vec<Call>)>>,
}

impl Faults {
    /// Does `work` under `rule`, and also returns the calls that were struck.
    pub fn inject<T>(
        &self,
        rule: impl FnMut(Call) -> Option<Effect> + Send + 'static,
        work: impl FnOnce() -> T,
    ) -> (T, Vec<Call>) {
        *self.active.lock().unwrap() = Some((Box::new(rule), Vec::new()));
        let outcome = work();
        let (_, struck) = self.active.lock().unwrap().take().expect("injections do not nest");
        (outcome, struck)
    }

    fn decide(&self, call: Call) -> Option<Effect> {
        let mut active = self.active.lock().unwrap();
        let (rule, struck) = active.as_mut()?;
        rule(call).inspect(|_| struck.push(call))
    }
}

/// Runs `test`, which can inject faults into the calls that it makes to files inside `folder`.
pub fn with_faults(folder: &Path, test: impl FnOnce(&Faults) + Send) {
    let (folder, faults) = (folder.canonicalize().unwrap(), &Faults::default());
    let ((send, receive), (ended, running)) = (mpsc::channel(), io::pipe().unwrap());
    thread::scope(|scope| {
        let thread = scope.spawn(move || {
            let _running = running;
            match Listener::install() {
                Ok(listener) => send.send(listener).map(|()| test(faults)).unwrap(),
                Err(cause) => skip(&format!("seccomp's notifications: {cause}")),
            }
        });
        if let Ok(listener) = receive.recv() {
            while let Some(held) = listener.next(&ended) {
                let effect = Call::of(&held, &folder).and_then(|call| faults.decide(call));
                listener.answer(&held, effect);
            }
        }
        thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
    });
}

/// A rule that numbers these `calls` from 0, and strikes those in `range`.
pub fn strike(
    calls: &'static [Call],
    range: impl RangeBounds<usize> + Send,
    effect: Effect,
) -> impl FnMut(Call) -> Option<Effect> + Send {
    let mut numbers = 0..;
    move |call| (calls.contains(&call) && range.contains(&numbers.next()?)).then_some(effect)
}

/// A rule for storage whose reads and writes are interrupted, refused for now and cut short, in
/// turn. It works only within this process.
pub fn stumble() -> impl FnMut(Call) -> Option<Effect> + Send {
    let turns = [Effect::Fail(libc::EINTR), Effect::Fail(libc::EAGAIN), Effect::Halve];
    let mut turns = turns.into_iter().cycle();
    move |call| if READS.contains(&call) || call == Call::Write { turns.next() } else { None }
}

/// Says that a check could not be made here. CI must make them all.
pub fn skip(missing: &str) {
    assert!(env::var_os("CI").is_none(), "CI may not skip tests that need {missing}");
    // Written past the test harness, which hides what a passing test prints.
    _ = writeln!(io::stderr(), "skipped, for want of {missing}");
}
