//! The first token waits only for its own weights, and the cache fills behind it.

use std::{sync::mpsc, time::Duration};

use ganglion_model::Quant;
use ganglion_runtime::{LoadWatcher, Runtime, Task};
use ganglion_tests::{Model, asset, greedy, run, score};

use crate::sparsity::device;

fn start(model: &Model, share: f64, preload: bool) -> Runtime {
    let mut setup = model.config(&model.workload(64), share);
    // Otherwise the way that neurons are read follows a measurement.
    (setup.config.preload, setup.config.flash.simulate) = (preload, device(10_000, 1));
    model.start(setup)
}

fn models() -> [Model; 3] {
    let sparse = Model::tiny("tiny-turbosparse", Some(Quant::Q4_0));
    [
        Model::family("qwen3moe", Quant::F32),
        Model::in_place(&asset("families/qwen3moe.gguf")),
        sparse,
    ]
}

#[test]
fn the_first_token_reads_part_of_a_mixture_and_an_idle_engine_reads_the_rest() {
    for model in &models()[..2] {
        let (mut whole, mut runtime) = (start(model, 1.0, true), start(model, 1.0, false));
        let loaded = runtime.weight_bytes();
        assert!(score(&mut runtime, &[7]).bits() == score(&mut whole, &[7]).bits());
        assert!((loaded + 1..whole.weight_bytes()).contains(&runtime.weight_bytes()));

        while runtime.fill() {}
        // It has a slot more, from reading a row of the table.
        assert!(runtime.weight_bytes() >= whole.weight_bytes());
        let before = score(&mut runtime, &[8]).usage.lifetime.reads;
        let tokens: Vec<u32> = (100..140).collect();
        let after = score(&mut runtime, &tokens);
        assert!(after.bits() == score(&mut whole, &tokens).bits());
        assert_eq!(after.usage.lifetime.reads, before);
    }
}

#[test]
fn a_prompt_that_may_take_no_new_memory_reads_into_the_slots_of_earlier_layers() {
    let tokens: Vec<u32> = (100..140).collect();
    for model in &models()[..2] {
        let [mut sparing, mut plain] = [0, usize::MAX].map(|most_new_bytes| {
            let mut setup = model.config(&model.workload(64), 1.0);
            (setup.config.preload, setup.config.most_new_bytes) = (false, most_new_bytes);
            model.start(setup)
        });
        let expected = score(&mut plain, &tokens).bits();
        assert!(score(&mut sparing, &tokens).bits() == expected);
        assert!(sparing.weight_bytes() < plain.weight_bytes());

        while sparing.fill() || plain.fill() {}
        assert_eq!(sparing.weight_bytes(), plain.weight_bytes());
        assert!(score(&mut sparing, &tokens).bits() == expected);
    }
}

#[test]
fn a_long_reply_fills_it_too() {
    let model = &models()[0];
    let (mut whole, mut runtime) = (start(model, 1.0, true), start(model, 1.0, false));
    run(&mut runtime, &[7], Task::Generate(greedy(60))).unwrap();
    run(&mut whole, &[7], Task::Generate(greedy(1))).unwrap();
    assert!(runtime.weight_bytes() >= whole.weight_bytes());
}

#[test]
fn nothing_is_read_while_suspended_or_idle_under_a_speed_limit() {
    let mut runtime = start(&models()[0], 1.0, false);
    let loaded = runtime.weight_bytes();
    runtime.set_token_interval(Some(Duration::from_secs(1)));
    assert!(!runtime.fill());
    assert_eq!(runtime.weight_bytes(), loaded);

    runtime.set_token_interval(None);
    assert!(runtime.fill() && runtime.weight_bytes() > loaded);
    runtime.suspend();
    let suspended = runtime.weight_bytes();
    assert!(!runtime.fill() && suspended < loaded && runtime.weight_bytes() == suspended);
}

#[test]
fn hits_and_tokens_do_not_depend_on_how_far_it_has_filled() {
    for model in models() {
        let outcomes = [(true, 0), (false, 0), (false, 2)].map(|(preload, fills)| {
            let mut runtime = start(&model, 0.5, preload);
            (0..fills).for_each(|_| _ = runtime.fill());
            let reply = run(&mut runtime, &[7, 300, 20], Task::Generate(greedy(12))).unwrap();
            let counters = reply.usage.lifetime;
            (reply.tokens, counters.hits, counters.evictions, counters.neuron_hits)
        });
        assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:?}");
    }
}

#[test]
fn a_load_reads_no_table() {
    for model in
        [Model::family("gemma4", Quant::F32), Model::in_place(&asset("families/gemma4.gguf"))]
    {
        let layout = &model.file().manifest().layout;
        let tables: u64 = layout.tables().map(|table| table.extent.len).sum();
        let (sender, totals) = mpsc::channel();
        let mut setup = model.config(&model.workload(8), 1.0);
        setup.preload = false;
        setup.on_load = Some(LoadWatcher::new(move |_, total| sender.send(total).is_ok()));
        model.start(setup);
        let clusters: u64 = layout.clusters().map(|cluster| cluster.extent.len).sum();
        assert!(tables > 0 && totals.try_iter().last().unwrap() <= layout.fixed.len + clusters);
    }
}
