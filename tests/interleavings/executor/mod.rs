//! The pool, and what runs a schedule's systems on it.

#[path = "../../../crates/ganglion_runtime/src/executor/backoff.rs"]
mod backoff;
#[path = "../../../crates/ganglion_runtime/src/executor/balancing.rs"]
mod balancing;
#[path = "../../../crates/ganglion_runtime/src/executor/graph_runner.rs"]
mod graph_runner;
#[path = "../../../crates/ganglion_runtime/src/executor/pool.rs"]
#[expect(dead_code, reason = "no test here chooses the size of its tiles")]
mod pool;
#[path = "../../../crates/ganglion_runtime/src/executor/shared_job.rs"]
mod shared_job;

mod sync;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use graph_runner::Node;
use loom::{sync::Notify, thread};
use pool::Pool;

use crate::{Plain, explore};

const TWO: &[f64] = &[1.0; 2];
const THREE: &[f64] = &[1.0; 3];

/// Explores `test` on a pool of threads with these `speeds`, all of which must then end.
fn on_pool(speeds: &'static [f64], preemptions: usize, test: fn(&Pool)) {
    explore(preemptions, move || {
        let mut threads = Vec::new();
        let pool = Pool::start(speeds, |workers| {
            threads.extend(workers.into_iter().map(|worker| thread::spawn(|| worker.serve())));
        });
        test(&pool);
        drop(pool);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// Shares out tiles that are written before, during and after the job.
fn write_tiles(pool: &Pool, count: usize) {
    let tiles: Vec<_> = (0..count).map(|_| Plain::default()).collect();
    tiles.iter().for_each(Plain::write);
    pool.for_each(tiles.iter(), Plain::write);
    tiles.iter().for_each(Plain::write);
    assert!(tiles.iter().all(|tile| tile.read() == 3));
}

/// Runs two tiles, of which the caller's waits for a worker to do the `second`.
fn with_a_worker(pool: &Pool, first: impl Fn() + Sync, second: impl Fn() + Sync) {
    let begun = Notify::new();
    pool.for_each(0..2, |tile| {
        if tile == 0 {
            begun.wait();
            first();
        } else {
            begun.notify();
            second();
        }
    });
}

/// Panics without a message, which would be printed for every interleaving.
fn fail() {
    resume_unwind(Box::new(()));
}

fn assert_fails(work: impl FnOnce()) {
    assert!(catch_unwind(AssertUnwindSafe(work)).is_err_and(|payload| payload.is::<()>()));
}

/// A graph in which each node is followed by those in its mask.
fn graph(dependents: &[u64]) -> Vec<Node> {
    let before = |node: usize| dependents.iter().filter(|&mask| mask >> node & 1 == 1).count();
    let node =
        |(system, &dependents)| Node { system, dependencies: before(system) as u32, dependents };
    dependents.iter().enumerate().map(node).collect()
}

const DIAMOND: &[u64] = &[0b0110, 0b1000, 0b1000, 0];

/// Runs a graph whose nodes read what those before them wrote, and do `also`.
fn run_graph(pool: &Pool, dependents: &[u64], also: impl Fn(usize) + Sync) {
    let nodes = graph(dependents);
    let outputs: Vec<_> = nodes.iter().map(|_| Plain::default()).collect();
    graph_runner::run_graph(pool, &nodes, |node| {
        let mut before = nodes.iter().filter(|other| other.dependents >> node.system & 1 == 1);
        assert!(before.all(|other| outputs[other.system].read() == 1));
        also(node.system);
        outputs[node.system].write();
    });
    assert!(outputs.iter().all(|output| output.read() == 1));
}

#[test]
fn each_tile_is_done_once_and_none_outlasts_its_job() {
    on_pool(TWO, 3, |pool| write_tiles(pool, 3));
    on_pool(THREE, 1, |pool| write_tiles(pool, 3));
}

#[test]
fn a_worker_that_is_late_for_one_job_does_no_harm_to_the_next() {
    on_pool(TWO, 2, |pool| (0..2).for_each(|_| write_tiles(pool, 2)));
}

#[test]
fn a_sleeping_worker_wakes_for_a_tile() {
    on_pool(TWO, 3, |pool| with_a_worker(pool, || {}, || {}));
}

#[test]
fn a_worker_that_slept_through_a_stall_wakes_for_a_tile() {
    on_pool(TWO, 2, |pool| {
        pool.stall(thread::yield_now);
        with_a_worker(pool, || {}, || {});
    });
}

#[test]
fn tiles_can_share_out_tiles_of_their_own() {
    on_pool(TWO, 2, |pool| with_a_worker(pool, || write_tiles(pool, 2), || write_tiles(pool, 2)));
}

#[test]
fn the_tiles_that_a_slow_worker_declines_are_done() {
    on_pool(&[1.0, 0.4], 2, |pool| write_tiles(pool, 3));
}

#[test]
fn a_panic_in_any_tile_reaches_the_caller_and_leaves_the_pool_usable() {
    on_pool(TWO, 2, |pool| {
        assert_fails(|| pool.for_each(0..2, |_| fail()));
        write_tiles(pool, 2);
    });
}

#[test]
fn a_system_sees_the_work_of_all_those_before_it() {
    on_pool(TWO, 3, |pool| run_graph(pool, DIAMOND, |_| {}));
    on_pool(TWO, 2, |pool| run_graph(pool, &[0b0100, 0b1100, 0, 0], |_| {}));
    on_pool(THREE, 1, |pool| run_graph(pool, DIAMOND, |_| {}));
}

#[test]
fn a_sleeping_worker_wakes_for_a_branch() {
    on_pool(TWO, 2, |pool| {
        let other = Notify::new();
        run_graph(pool, DIAMOND, |system| match system {
            1 => other.wait(),
            2 => other.notify(),
            _ => {}
        });
    });
}

#[test]
fn a_branch_can_help_with_the_tiles_of_another() {
    on_pool(TWO, 2, |pool| {
        run_graph(pool, DIAMOND, |system| match system {
            1 => _ = pool.help(),
            2 => write_tiles(pool, 2),
            _ => {}
        });
    });
}

#[test]
fn a_panic_in_a_system_ends_the_run_before_those_after_it() {
    on_pool(TWO, 2, |pool| {
        assert_fails(|| {
            run_graph(pool, DIAMOND, |system| match system {
                2 => fail(),
                _ => assert_ne!(system, 3),
            });
        });
    });
}
