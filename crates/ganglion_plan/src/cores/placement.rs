//! Assigning threads to core classes, and lowering their priority.

use std::{cell::Cell, iter};

use super::{CoreClass, Cores, os};

thread_local! {
    static HAS_YIELDED: Cell<bool> = const { Cell::new(false) };
}

/// Permanently lowers the calling thread's scheduling priority a little, so that an app's own threads
/// come first when cores are scarce. Calling it again changes nothing.
///
/// On Linux and Android, every thread that this one then spawns is lowered too. On Apple's systems and
/// Windows, only the threads that it places with [`Placement::seat`] are. Elsewhere this does nothing.
pub fn yield_to_host() {
    if !HAS_YIELDED.replace(true) {
        os::lower_priority();
    }
}

/// Returns a closure for a newly spawned thread to call first. It passes on whether the caller has
/// called [`yield_to_host`], so that threads which the new one [places](Placement::seat) are lowered
/// too.
pub fn inherit_yield() -> impl FnOnce() + Send {
    let has_yielded = HAS_YIELDED.get();
    move || HAS_YIELDED.set(has_yielded)
}

/// Where each compute thread and the reader threads should run. [`Cores::place`] makes one.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    threads: Vec<CoreClass>,
    reader_core: Option<usize>,
    /// Whether threads are pinned, or left to the scheduler.
    is_binding: bool,
}

impl Placement {
    /// `threads` equal threads, at least one, that run wherever the system puts them.
    pub fn anywhere(threads: usize) -> Self {
        let class = Cores::uniform(threads).classes.remove(0);
        Self { threads: vec![class.clone(); class.count], reader_core: None, is_binding: false }
    }

    pub(super) fn new(classes: &[CoreClass], threads: usize) -> Self {
        let threads = threads.max(1);
        // Threads that outnumber the cores share them, so no thread has a known speed.
        if classes.len() == 1 || threads > classes.iter().map(|class| class.count).sum() {
            return Self::anywhere(threads);
        }
        let mut cpus = classes.iter().flat_map(|class| &class.cpus).copied();
        let spare = cpus.clone().nth(threads);
        let seats = classes.iter().flat_map(|class| {
            let cpus = class.cpus.iter().copied().filter(|&cpu| Some(cpu) != spare).collect();
            iter::repeat_n(CoreClass { cpus, ..class.clone() }, class.count)
        });
        let reader_core = spare.or_else(|| cpus.next_back());
        Self { threads: seats.take(threads).collect(), reader_core, is_binding: true }
    }

    /// The class of each thread, fastest first. Its `cpus` are those that the thread may run on.
    pub fn threads(&self) -> &[CoreClass] {
        &self.threads
    }

    /// The core for [`Options::reader_core`](ganglion_flash::Options::reader_core): the fastest
    /// that compute does not use, or else the slowest that it does.
    pub fn reader_core(&self) -> Option<usize> {
        self.reader_core
    }

    /// Returns a closure that compute thread number `thread` calls to move itself to its core class. If
    /// the system rejects that, the thread is left to the scheduler.
    ///
    /// On Linux and Android, threads that it then spawns inherit its affinity.
    pub fn seat(&self, thread: usize) -> impl FnOnce() + Send + use<> {
        let class = self.threads.get(thread).filter(|_| self.is_binding).cloned();
        let has_yielded = HAS_YIELDED.get();
        move || os::seat(class.as_ref(), has_yielded)
    }
}
