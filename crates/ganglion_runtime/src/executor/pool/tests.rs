use std::{fs, iter, ops::Range, sync::Barrier, thread};

use ganglion_plan::Cores;

use super::*;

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
