//! The workers, which take both systems and kernel tiles.
//!
//! A thread with work to share posts a job on a [`Board`], and works on it too. Idle workers watch the
//! boards: they spin at first, since the next job is usually microseconds away, then yield their
//! core, and at last sleep. Nothing is allocated.
//!
//! On a machine with cores of several speeds, each thread keeps to its class, and [`sharing`] stops
//! the slow ones from holding up the rest.

use std::{
    cell::Cell,
    sync::{
        Arc, PoisonError,
        atomic::Ordering::{Relaxed, SeqCst},
    },
};

use crossbeam_utils::CachePadded;

use super::{
    board::{Board, Job},
    sharing::{self, Rivals},
    sync::{AtomicBool, AtomicU64, AtomicUsize, Condvar, Mutex, thread_local},
    wait::{Patience, nap, spin_lock},
};

thread_local! {
    static WORKER: Cell<usize> = const { Cell::new(0) };
}

struct Shared {
    systems: CachePadded<Board>,
    tiles: Box<[CachePadded<Board>]>,
    sleepers: CachePadded<AtomicUsize>,
    bed: Mutex<()>,
    alarm: Condvar,
    closed: AtomicBool,
    /// Whether all work waits for something slow, so that there is no point in spinning.
    stalled: AtomicBool,
}

impl Shared {
    /// Systems come first, since they start reads and make more tiles.
    fn work(&self) -> bool {
        self.systems.visit(usize::MAX) || self.tiles.iter().any(|board| board.visit(usize::MAX))
    }

    fn serve(&self) {
        let mut patience = Patience::default();
        while !self.closed.load(Relaxed) {
            if self.work() {
                patience = Patience::default();
            } else if self.stalled.load(Relaxed) || !patience.wait() {
                self.sleep();
                patience = Patience::default();
            }
        }
    }

    fn sleep(&self) {
        let bed = self.bed.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, SeqCst);
        let mut boards = self.tiles.iter().chain([&self.systems]);
        if boards.all(|board| board.offers.load(SeqCst) == 0) && !self.closed.load(SeqCst) {
            drop(self.alarm.wait(bed));
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            let _bed = self.bed.lock();
            self.alarm.notify_all();
        }
    }
}

/// What a thread other than the first is to do.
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
    /// Each thread's rivals, or none at all if no thread has any.
    rivals: Box<[Rivals]>,
    tile_divisor: usize,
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
            bed: Mutex::default(),
            alarm: Condvar::new(),
            closed: AtomicBool::new(false),
            stalled: AtomicBool::new(false),
        });
        let workers = (1..threads).map(|index| Worker { index, shared: Arc::clone(&shared) });
        let _threads = Box::new(spawn(workers.collect()));
        let mut rivals: Box<[_]> = speeds.iter().map(|&own| Rivals::of(own, speeds)).collect();
        if !rivals.iter().any(|rivals| rivals.exist()) {
            rivals = Box::default();
        }
        Self { shared, rivals, tile_divisor: sharing::tile_divisor(speeds), _threads }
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
        let boards = &self.shared.tiles;
        let mut boards = boards.iter().cycle().skip(Self::worker()).take(boards.len());
        let board = if second.is_some() && self.threads() > 1 {
            boards.find_map(|board| board.take())
        } else {
            None
        };
        let rest = second.into_iter().chain(tiles);
        let Some(board) = board else { return [first].into_iter().chain(rest).for_each(work) };

        let counted = (!self.rivals.is_empty()).then(|| exact_len(&rest)).flatten();
        let rest = CachePadded::new(Mutex::new(rest));
        let finish = |tile: Option<I::Item>, offers: &AtomicU64| {
            if tile.is_none() {
                offers.store(0, Relaxed);
            }
            tile.map(&work).is_some()
        };
        let job = |offers: &AtomicU64| {
            let tile = spin_lock(&rest).next();
            finish(tile, offers)
        };
        // Only helpers decline: the faster threads may all be busy with something else.
        let fair_job = |offers: &AtomicU64| {
            let (rivals, mut rest) = (self.rivals.get(Self::worker()), spin_lock(&rest));
            let left = rest.size_hint().0;
            let taken = counted.map_or(0, |offered| 1 + offered.saturating_sub(left));
            if rivals.is_some_and(|rivals| rivals.would_finish_sooner(left, taken)) {
                return false;
            }
            let tile = rest.next();
            drop(rest);
            finish(tile, offers)
        };
        board.post(if counted.is_some() { &fair_job } else { &job }, |offers| {
            self.offer(offers, 1);
            work(first);
            while job(offers) {}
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
        self.shared.tiles.iter().any(|board| board.visit(1))
    }

    /// Offers `job` to the workers while the caller does `own`, and then helps until it is `done`.
    pub(super) fn share_systems(
        &self,
        job: Job,
        own: impl FnOnce(&AtomicU64),
        done: impl Fn() -> bool,
    ) {
        let board = self.shared.systems.take().expect("a pool runs one schedule at a time");
        board.post(job, |offers| {
            own(offers);
            let mut patience = Patience::default();
            while !done() {
                if self.shared.work() {
                    patience = Patience::default();
                } else if self.shared.stalled.load(Relaxed) {
                    nap();
                } else {
                    patience.wait_or_nap();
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
