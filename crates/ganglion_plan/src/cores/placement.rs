//! A seat for each thread.

use std::{cell::Cell, iter};

use super::{CoreClass, Cores, os};

thread_local! {
    static HAS_YIELDED: Cell<bool> = const { Cell::new(false) };
}

/// Lowers the calling thread's scheduling priority a little, for good, so that an app's own threads
/// come first when cores are short. Calling it again changes nothing.
///
/// On Linux and Android every thread that this one then spawns is lowered too. On Apple's systems
/// and Windows those are that it [seats](Placement::seat). Elsewhere it does nothing.
pub fn yield_to_host() {
    if !HAS_YIELDED.replace(true) {
        os::lower_priority();
    }
}

/// What a thread that the caller spawns calls first, so that it and those that it
/// [seats](Placement::seat) yield if the caller has.
pub fn inherit_yield() -> impl FnOnce() + Send {
    let has_yielded = HAS_YIELDED.get();
    move || HAS_YIELDED.set(has_yielded)
}

/// Where each thread that computes should run, and the reads. [`Cores::place`] makes one.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    threads: Vec<CoreClass>,
    reader_core: Option<usize>,
    /// Whether the system is to be told, or left to decide.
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
        // Threads that outnumber the cores take turns, and have no speed of their own.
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

    /// What thread number `thread` calls to take its place. A system that refuses is left to it.
    ///
    /// On Linux and Android, threads that are spawned from a seated one start on its cores.
    pub fn seat(&self, thread: usize) -> impl FnOnce() + Send + use<> {
        let class = self.threads.get(thread).filter(|_| self.is_binding).cloned();
        let has_yielded = HAS_YIELDED.get();
        move || os::seat(class.as_ref(), has_yielded)
    }
}
