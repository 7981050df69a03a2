//! Far more requests than can be served at once.

use async_channel::Receiver;
use ganglion_runtime::{Cancel, FinishReason, Priority, Runtime, Task, Update};
use ganglion_tests::{Model, Outcome, greedy, run, submit, submit_as};

fn start() -> Runtime {
    Model::tiny("tiny-granite.gguf", None).start_with(32, 1.0)
}

fn task() -> Task {
    Task::Generate(greedy(1))
}

fn queue(runtime: &mut Runtime, count: usize) -> Vec<(Receiver<Update>, Cancel)> {
    (0..count).map(|_| submit(runtime, &[7], task())).collect()
}

fn reason(updates: &Receiver<Update>) -> FinishReason {
    Outcome::collect(updates).unwrap().reason
}

#[test]
fn the_world_that_a_step_looks_through_does_not_grow_with_the_queue() {
    let entities = |count| {
        let mut runtime = start();
        let _queue = queue(&mut runtime, count);
        runtime.step();
        runtime.app_mut().world().entities().count_spawned()
    };
    assert_eq!(entities(300), entities(3000));
}

#[test]
fn a_long_queue_is_served_in_order_of_priority_and_then_of_arrival() {
    let mut runtime = start();
    let expected = run(&mut runtime, &[7], task()).unwrap().tokens;
    let mut line = queue(&mut runtime, 200);
    runtime.step();
    let (urgent, _) = submit_as(&mut runtime, &[7], task(), Priority::High, None);
    runtime.step();
    assert_eq!(Outcome::collect(&urgent).unwrap().tokens, expected);

    line.push(submit_as(&mut runtime, &[7], task(), Priority::Low, None));
    while runtime.step() {
        assert!(line.is_sorted_by_key(|(updates, _)| updates.is_empty()));
    }
    assert!(line.iter().all(|(updates, _)| Outcome::collect(updates).unwrap().tokens == expected));
}

#[test]
fn a_request_far_back_in_line_is_ended_long_before_its_turn() {
    let mut runtime = start();
    let mut line = queue(&mut runtime, 3000);
    runtime.step();
    let (updates, cancel) = line.pop().unwrap();
    cancel.cancel();
    (0..3).for_each(|_| _ = runtime.step());
    assert_eq!(reason(&updates), FinishReason::Cancelled);

    // A suspended engine takes one step for it.
    runtime.suspend();
    let (updates, cancel) = line.pop().unwrap();
    cancel.cancel();
    runtime.step();
    assert_eq!(reason(&updates), FinishReason::Cancelled);

    runtime.cancel_all();
    assert!(!runtime.step());
    assert!(line[100..].iter().all(|(updates, _)| reason(updates) == FinishReason::Cancelled));
}
