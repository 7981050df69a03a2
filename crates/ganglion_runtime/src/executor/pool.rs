//! The workers, which take both systems and kernel tiles.
//!
//! A thread with work to share puts it in a [`SharedJob`], and works on it too. Idle workers poll
//! those: they spin at first, since the next job is usually microseconds away, then yield their
//! core, and at last sleep. Nothing is allocated.
//!
//! On a machine with cores of several speeds, each thread stays on its class of core, and [`balancing`] stops
//! the slow threads from delaying the rest.

use std::{
    cell::Cell,
    sync::{
        Arc, PoisonError,
        atomic::Ordering::{Relaxed, SeqCst},
    },
};

use crossbeam_utils::CachePadded;
use ganglion_trace::Recorder;

use super::{
    backoff::{Backoff, sleep_briefly, spin_lock},
    balancing::{self, FasterThreads},
    shared_job::{Job, SharedJob},
    sync::{AtomicBool, AtomicU64, AtomicUsize, Condvar, Mutex, thread_local},
};

thread_local! {
    static WORKER: Cell<usize> = const { Cell::new(0) };
}

struct Shared {
    systems: CachePadded<SharedJob>,
    /// One for each thread, so that all can share tiles at once.
    tiles: Box<[CachePadded<SharedJob>]>,
    sleepers: CachePadded<AtomicUsize>,
    sleep_lock: Mutex<()>,
    wakeup: Condvar,
    closed: AtomicBool,
    /// Whether all work waits for something slow, so that there is no point in spinning.
    stalled: AtomicBool,
}

impl Shared {
    /// Systems come first, since they start reads and make more tiles.
    fn work(&self) -> bool {
        self.systems.help(usize::MAX) || self.tiles.iter().any(|job| job.help(usize::MAX))
    }

    fn serve(&self) {
        let mut backoff = Backoff::default();
        while !self.closed.load(Relaxed) {
            if self.work() {
                backoff = Backoff::default();
            } else if self.stalled.load(Relaxed) || !backoff.snooze() {
                self.sleep();
                backoff = Backoff::default();
            }
        }
    }

    fn sleep(&self) {
        let guard = self.sleep_lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        let mut jobs = self.tiles.iter().chain([&self.systems]);
        if jobs.all(|job| job.offers.load(SeqCst) == 0) && !self.closed.load(SeqCst) {
            drop(self.wakeup.wait(guard));
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            let _guard = self.sleep_lock.lock();
            self.wakeup.notify_all();
        }
    }
}

/// A worker thread's handle to the pool.
pub(super) struct Worker {
    pub index: usize,
    shared: Arc<Shared>,
}

impl Worker {
    /// Returns once the pool has been dropped.
    pub fn serve(self) {
        WORKER.with(|worker| worker.set(self.index));
        self.shared.serve();
    }
}

/// Threads that share work with the one that calls.
pub(crate) struct Pool {
    shared: Arc<Shared>,
    /// For each thread, those that are much faster. Empty if no thread has any.
    faster: Box<[FasterThreads]>,
    tile_divisor: usize,
    /// Records a span each time that tiles are shared. Outside those spans, one thread does all the work.
    pub recorder: Recorder,
    /// Joins the workers when it is dropped.
    _threads: Box<dyn Send + Sync>,
}

impl Pool {
    /// A pool with a thread for each of the `speeds`, of which the caller is the first. `spawn`
    /// gives each of the others a thread, and returns what joins them when it is dropped.
    pub(super) fn start<T: Send + Sync + 'static>(
        speeds: &[f64],
        spawn: impl FnOnce(Vec<Worker>) -> T,
    ) -> Self {
        let threads = speeds.len();
        let shared = Arc::new(Shared {
            systems: CachePadded::default(),
            tiles: (0..threads).map(|_| CachePadded::default()).collect(),
            sleepers: CachePadded::default(),
            sleep_lock: Mutex::default(),
            wakeup: Condvar::new(),
            closed: AtomicBool::new(false),
            stalled: AtomicBool::new(false),
        });
        let workers = (1..threads).map(|index| Worker { index, shared: Arc::clone(&shared) });
        let _threads = Box::new(spawn(workers.collect()));
        let mut faster: Box<[_]> =
            speeds.iter().map(|&own| FasterThreads::of(own, speeds)).collect();
        if !faster.iter().any(|faster| faster.exist()) {
            faster = Box::default();
        }
        let (tile_divisor, recorder) = (balancing::tile_divisor(speeds), Recorder::off());
        Self { shared, faster, tile_divisor, recorder, _threads }
    }

    pub fn threads(&self) -> usize {
        self.shared.tiles.len()
    }

    /// What to divide the work that is left by to get the next tile, where tiles can be of any size.
    pub fn tile_divisor(&self) -> usize {
        self.tile_divisor
    }

    /// The calling thread's number, which is 0 for any that is not a worker.
    pub fn worker() -> usize {
        WORKER.with(Cell::get)
    }

    /// Calls `work` on every tile, on whichever threads are free, and returns when all are done.
    ///
    /// If the iterator knows how many tiles it has, they are taken to be equal, and a slow thread
    /// leaves the last of them to faster ones.
    pub fn for_each<I>(&self, tiles: I, work: impl Fn(I::Item) + Sync)
    where
        I: Iterator<Item: Send> + Send,
    {
        let mut tiles = tiles.fuse();
        let (Some(first), second) = (tiles.next(), tiles.next()) else { return };
        let mut jobs = self.shared.tiles.iter().cycle().skip(Self::worker()).take(self.threads());
        let can_share = second.is_some() && self.threads() > 1;
        let reservation = can_share.then(|| jobs.find_map(|job| job.reserve())).flatten();
        let rest = second.into_iter().chain(tiles);
        let Some(reservation) = reservation else {
            return [first].into_iter().chain(rest).for_each(work);
        };

        let _span = self.recorder.span("tiles", []);
        let count = (!self.faster.is_empty()).then(|| exact_len(&rest)).flatten();
        let rest = CachePadded::new(Mutex::new(rest));
        let do_tile = |offers: &AtomicU64, may_decline: bool| {
            let mut rest = spin_lock(&rest);
            if let Some(count) = count.filter(|_| may_decline) {
                let left = rest.size_hint().0;
                let taken = 1 + count.saturating_sub(left);
                let faster = self.faster.get(Self::worker());
                if faster.is_some_and(|faster| faster.would_finish_sooner(left, taken)) {
                    return false;
                }
            }
            let tile = rest.next();
            drop(rest);
            if tile.is_none() {
                offers.store(0, Relaxed);
            }
            tile.map(&work).is_some()
        };
        // Only helpers decline: the faster threads may all be busy with something else.
        reservation.share(&|offers| do_tile(offers, true), |offers| {
            self.offer(offers, 1);
            work(first);
            while do_tile(offers, false) {}
        });
    }

    /// Lets the idle threads sleep while the caller blocks in `wait`.
    pub fn stall<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.shared.stalled.store(true, Relaxed);
        let outcome = wait();
        self.shared.stalled.store(false, Relaxed);
        self.shared.wake();
        outcome
    }

    /// Does one tile of another thread's, and says whether there was one.
    pub fn help(&self) -> bool {
        self.shared.tiles.iter().any(|job| job.help(1))
    }

    /// Offers `job` to the workers while the caller does `own`, and then helps until it is `done`.
    pub(super) fn share_systems(
        &self,
        job: Job,
        own: impl FnOnce(&AtomicU64),
        done: impl Fn() -> bool,
    ) {
        let reservation =
            self.shared.systems.reserve().expect("a pool runs one schedule at a time");
        reservation.share(job, |offers| {
            own(offers);
            let mut backoff = Backoff::default();
            while !done() {
                if self.shared.work() {
                    backoff = Backoff::default();
                } else if self.shared.stalled.load(Relaxed) {
                    sleep_briefly();
                } else {
                    backoff.snooze_or_sleep();
                }
            }
        });
    }

    /// Sets `bits` in a job's offers.
    pub(super) fn offer(&self, offers: &AtomicU64, bits: u64) {
        offers.fetch_or(bits, SeqCst);
        self.shared.wake();
    }
}

fn exact_len(tiles: &impl Iterator) -> Option<usize> {
    let (least, most) = tiles.size_hint();
    most.filter(|&most| most == least)
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        self.shared.wake();
    }
}
