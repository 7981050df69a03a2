//! A place where one thread lends a job to the others.

#![expect(unsafe_code, reason = "jobs borrow from the stack of the thread that posts them")]

use std::{
    any::Any,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
};

use super::{
    sync::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Mutex},
    wait::{Patience, spin_lock},
};

/// Does one piece of a job, and says whether there was one. It is given the board's offers.
pub(super) type Job<'a> = &'a (dyn Fn(&AtomicU64) -> bool + Sync);

#[derive(Default)]
pub(super) struct Board {
    /// Whether a thread is using the board.
    taken: AtomicBool,
    /// Not zero while the job may have pieces to hand out. Its bits are the job's own.
    pub offers: AtomicU64,
    /// Null, or a [`Job`] that stays alive until this is null again and `visitors` is zero.
    job: AtomicPtr<Job<'static>>,
    visitors: AtomicUsize,
    /// What a piece panicked with, for the thread that posted the job.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Board {
    /// Takes the board for one job, unless another thread has.
    pub fn take(&self) -> Option<Taken<'_>> {
        (!self.taken.swap(true, Acquire)).then_some(Taken(self))
    }

    /// Does up to `pieces` pieces of the job, and says whether it did any.
    pub fn visit(&self, pieces: usize) -> bool {
        if self.offers.load(Relaxed) == 0 {
            return false;
        }
        self.visitors.fetch_add(1, SeqCst);
        // SAFETY: `Taken::post` clears the pointer, then waits for the visitors, before its job dies.
        // Both sides are sequentially consistent, so it sees this visit or this sees null. A job is
        // `Sync`, and this reference ends before the visit does.
        let job = unsafe { self.job.load(SeqCst).as_ref() };
        let worked = job.is_some_and(|job| self.work(*job, pieces));
        self.visitors.fetch_sub(1, Release);
        worked
    }

    fn work(&self, job: Job, pieces: usize) -> bool {
        let work = || (0..pieces).take_while(|_| job(&self.offers)).count() > 0;
        panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
            *spin_lock(&self.panic) = Some(payload);
            true
        })
    }
}

/// The sole right to post a job on a board.
pub(super) struct Taken<'a>(&'a Board);

impl Taken<'_> {
    /// Keeps `job` on the board for as long as `own` runs, which is given the offers to set. Then
    /// gives the board up, and passes on any panic.
    pub fn post(self, job: Job, own: impl FnOnce(&AtomicU64)) {
        let Self(board) = self;
        board.job.store(ptr::from_ref(&job).cast_mut().cast(), Release);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| own(&board.offers)));
        board.job.store(ptr::null_mut(), SeqCst);
        let mut patience = Patience::default();
        while board.visitors.load(SeqCst) != 0 {
            patience.wait_or_nap();
        }
        board.offers.store(0, Relaxed);
        let panic = spin_lock(&board.panic).take();
        board.taken.store(false, Release);
        if let Some(payload) = outcome.err().or(panic) {
            panic::resume_unwind(payload);
        }
    }
}
