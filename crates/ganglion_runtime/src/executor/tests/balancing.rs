//! Threads of different speeds.

use std::{
    fs, iter,
    ops::Range,
    sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use ganglion_plan::Cores;

use crate::executor::{
    Pool,
    balancing::{FasterThreads, tile_divisor},
};

/// A pool of a thread and one that is five times slower, on cores that no system will pin them to.
fn lopsided() -> Pool {
    let root = std::env::temp_dir().join(format!("ganglion-cores-{}", std::process::id()));
    for (cpu, capacity) in [(99_998, "1000"), (99_999, "199")] {
        fs::create_dir_all(root.join(format!("cpu{cpu}"))).unwrap();
        fs::write(root.join(format!("cpu{cpu}/cpu_capacity")), capacity).unwrap();
    }
    let cores = Cores::from_sysfs(&root, [99_998, 99_999]);
    fs::remove_dir_all(root).unwrap();
    Pool::placed(&cores.place(2))
}

fn uncounted(mut tiles: Range<usize>) -> impl Iterator<Item = usize> {
    iter::from_fn(move || tiles.next())
}

#[test]
fn a_slow_worker_takes_early_tiles_and_uncounted_ones_but_not_the_last() {
    let (pool, meeting) = (lopsided(), Barrier::new(2));
    assert_eq!(pool.tile_divisor(), 12);
    for _ in 0..20 {
        pool.for_each(0..6, |tile| {
            if tile < 2 {
                meeting.wait();
            }
            assert_eq!(Pool::worker(), usize::from(tile == 1), "tile {tile}");
            thread::yield_now();
        });
    }
    pool.for_each(uncounted(0..2), |_| _ = meeting.wait());

    // A slow thread's own job is finished though the fast one never helps.
    let done = AtomicUsize::new(0);
    pool.for_each(uncounted(0..2), |tile| {
        if tile == 1 {
            pool.for_each(0..3, |_| _ = done.fetch_add(1, SeqCst));
        }
        meeting.wait();
    });
    assert_eq!(done.into_inner(), 3);
}

const MACHINES: [&[f64]; 4] = [
    &[1.0, 0.85, 0.85, 0.85, 0.85, 0.85, 0.37, 0.37],
    &[1.0, 0.8, 0.8, 0.8, 0.3, 0.3, 0.3, 0.3],
    &[1.0, 1.0, 0.6, 0.6, 0.6, 0.6],
    &[1.0, 0.2],
];

/// When `work` is done, if each thread asks `cut` for a tile whenever it is free. That is given
/// the thread's speed and the work left. The slowest thread asks first, which is the worst case.
fn finish(speeds: &[f64], mut work: usize, cut: impl Fn(f64, usize) -> Option<usize>) -> f64 {
    let mut threads: Vec<_> = speeds.iter().map(|&speed| (0.0, speed)).collect();
    let mut end = 0.0_f64;
    while work > 0 {
        threads.sort_by(|a, b| a.partial_cmp(b).unwrap());
        let (free, speed) = threads[0];
        threads[0].0 = cut(speed, work).map_or(free + 0.01, |tile| {
            work -= tile;
            end = end.max(free + tile as f64 / speed);
            free + tile as f64 / speed
        });
    }
    end
}

fn with_declining(speeds: &[f64], tiles: usize) -> f64 {
    finish(speeds, tiles, |speed, left| {
        (!FasterThreads::of(speed, speeds).would_finish_sooner(left, tiles - left)).then_some(1)
    })
}

#[test]
fn a_thread_five_times_slower_leaves_up_to_five_tiles_to_the_other() {
    let times = [2, 3, 4, 5, 6].map(|tiles| with_declining(MACHINES[3], tiles).round());
    assert_eq!(times, [2.0, 3.0, 4.0, 5.0, 5.0]);
}

#[test]
fn declining_never_costs_time_and_can_save_half() {
    let mut best_saving = 0.0_f64;
    for speeds in MACHINES {
        for tiles in 2..100 {
            let (ours, greedy) =
                (with_declining(speeds, tiles), finish(speeds, tiles, |_, _| Some(1)));
            assert!(ours <= greedy + 0.02, "{tiles} tiles on {speeds:?}: {ours}, {greedy}");
            best_saving = best_saving.max(1.0 - ours / greedy);
        }
    }
    assert!(best_saving > 0.5, "{best_saving}");
}

#[test]
fn shrinking_tiles_end_within_a_hundredth_of_the_ideal() {
    for speeds in MACHINES {
        let divisor = tile_divisor(speeds);
        let time = finish(speeds, 1 << 16, |_, left| Some(left.div_ceil(divisor)));
        let ideal = f64::from(1 << 16) / speeds.iter().sum::<f64>();
        assert!(time < 1.01 * ideal, "{speeds:?}: {time}, {ideal}");
    }
}

#[test]
fn equal_threads_decline_nothing() {
    for (threads, divisor) in [(1, 1), (2, 3), (6, 11)] {
        let speeds = vec![0.3; threads];
        assert!(!FasterThreads::of(0.3, &speeds).exist());
        assert_eq!(tile_divisor(&speeds), divisor);
    }
}
