//! Lets other threads help with a job that lives on one thread's stack, as a scoped task does.

#![expect(unsafe_code, reason = "jobs borrow from the stack of the thread that shares them")]

use std::{
    any::Any,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
};

use super::{
    backoff::{Backoff, spin_lock},
    sync::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Mutex},
};

/// Does one piece of a job, and says whether there was one. It is given [`SharedJob::offers`].
pub(super) type Job<'a> = &'a (dyn Fn(&AtomicU64) -> bool + Sync);

/// Holds one job at a time.
#[derive(Default)]
pub(super) struct SharedJob {
    /// Whether a [`Reservation`] exists.
    reserved: AtomicBool,
    /// Not zero while the job may have pieces to hand out. Its bits are the job's own.
    pub offers: AtomicU64,
    /// Null, or a [`Job`] that stays alive until this is null again and `helpers` is zero.
    job: AtomicPtr<Job<'static>>,
    helpers: AtomicUsize,
    /// What a piece panicked with, for the thread that shared the job.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl SharedJob {
    /// Reserves it for one job, unless another thread has.
    pub fn reserve(&self) -> Option<Reservation<'_>> {
        (!self.reserved.swap(true, Acquire)).then_some(Reservation(self))
    }

    /// Does up to `pieces` pieces of the job, and says whether it did any.
    pub fn help(&self, pieces: usize) -> bool {
        if self.offers.load(Relaxed) == 0 {
            return false;
        }
        self.helpers.fetch_add(1, SeqCst);
        // SAFETY: `Reservation::share` clears the pointer, then waits for the helpers, before its job dies.
        // Both sides are sequentially consistent, so it sees this helper or this sees null. A job is
        // `Sync`, and this reference ends before the count falls.
        let job = unsafe { self.job.load(SeqCst).as_ref() };
        let worked = job.is_some_and(|job| self.work(*job, pieces));
        self.helpers.fetch_sub(1, Release);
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

/// The sole right to put a job in a [`SharedJob`].
pub(super) struct Reservation<'a>(&'a SharedJob);

impl Reservation<'_> {
    /// Shares `job` for as long as `own` runs, which is given the offers to set. Then ends the
    /// reservation, and passes on any panic.
    pub fn share(self, job: Job, own: impl FnOnce(&AtomicU64)) {
        let Self(shared) = self;
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Release);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| own(&shared.offers)));
        shared.job.store(ptr::null_mut(), SeqCst);
        let mut backoff = Backoff::default();
        while shared.helpers.load(SeqCst) != 0 {
            backoff.snooze_or_sleep();
        }
        shared.offers.store(0, Relaxed);
        let panic = spin_lock(&shared.panic).take();
        shared.reserved.store(false, Release);
        if let Some(payload) = outcome.err().or(panic) {
            panic::resume_unwind(payload);
        }
    }
}
