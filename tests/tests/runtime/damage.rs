//! Bits that flip in a pack while it is in use: whom they fail, and that none of them is kept.

use std::{
    fs::{self, File},
    io::{Seek, SeekFrom, Write},
};

use bevy_ecs::prelude::*;
use ganglion_model::{Cluster, Extent, Quant};
use ganglion_runtime::{Error, Guesses, Pass, Policy, PolicyApp, Runtime, Stage, Task};
use ganglion_tests::{Model, Outcome, greedy, run, score, submit};

/// Flips a bit in every 32 bytes of these `extents`, under whoever has the pack open. Doing so again
/// mends them.
fn flip(model: &Model, extents: impl IntoIterator<Item = Extent>) {
    let path = model.pack.path().unwrap();
    let (mut bytes, mut file) =
        (fs::read(path).unwrap(), File::options().write(true).open(path).unwrap());
    for Extent { offset, len } in extents {
        let bytes = &mut bytes[offset as usize..][..len as usize];
        bytes.iter_mut().step_by(32).for_each(|byte| *byte ^= 1);
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes)).unwrap();
    }
}

fn clusters(model: &Model) -> impl Iterator<Item = Extent> {
    model.pack.manifest().layout.clusters().map(|cluster| cluster.extent)
}

fn granite() -> Model {
    Model::tiny("tiny-granite.gguf", None)
}

fn experts_of(model: &Model, layer: usize) -> &[Cluster] {
    &model.pack.manifest().layout.layers[layer].clusters
}

/// The logits after one `token`, which goes through three of each layer's twelve experts.
fn attempt(runtime: &mut Runtime, token: u32) -> Result<Vec<u32>, Error> {
    run(runtime, &[token], Task::Score { from: 0 }).map(|outcome| outcome.bits())
}

#[test]
fn bits_that_flip_in_mid_reply_are_found_though_they_were_checked_before() {
    let tables = |model: &Model| -> Vec<_> {
        model.pack.manifest().layout.tables().map(|table| table.extent).collect()
    };
    let (dense, gemma) =
        (Model::tiny("tiny-llama.gguf", None), Model::family("gemma4", Quant::F16));
    let sparse = Model::tiny("tiny-turbosparse", Some(Quant::Q4_0));
    for (model, extents) in [
        (&dense, clusters(&dense).collect()),
        (&dense, tables(&dense)),
        (&gemma, tables(&gemma)),
        (&sparse, clusters(&sparse).collect()),
    ] {
        let task = || Task::Generate(greedy(8));
        let mut config = model.config(&model.workload(32), 1.0);
        config.policy = "by-cluster".parse().unwrap();
        let mut runtime = model.start(config);
        let expected = run(&mut runtime, &[7, 8], task()).unwrap().tokens;

        // All of it has been read once, and none will stay in memory.
        runtime.set_plan(model.config(&model.workload(32), 0.0).plan);
        let (updates, _) = submit(&mut runtime, &[7, 8], task());
        (0..3).for_each(|_| assert!(runtime.step()));
        flip(model, extents.clone());
        assert!(!runtime.step());
        let error = Outcome::collect(&updates).unwrap_err();
        let has = |at, it: &Extent| (it.offset..it.offset + it.len).contains(&at);
        let is_named = |at| extents.iter().any(|extent| has(at, extent));
        assert!(matches!(error, Error::Damaged { offset, .. } if is_named(offset)), "{error}");
        let message = error.to_string();
        assert!(message.contains("model.pack") && message.contains("convert the model again"));

        flip(model, extents);
        assert_eq!(run(&mut runtime, &[7, 8], task()).unwrap().tokens, expected);
    }
}

#[test]
fn a_pack_that_is_rewritten_with_its_modification_time_restored_is_checked_again() {
    let model = Model::tiny("tiny-llama.gguf", None);
    let file = File::options().write(true).open(model.pack.path().unwrap()).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    let rewrite = || {
        flip(&model, clusters(&model));
        file.set_modified(modified).unwrap();
    };
    let mut runtime = model.start_with(32, 0.0);
    let expected = attempt(&mut model.start_with(32, 1.0), 7).unwrap();
    // The second round follows checks that were made after a change.
    for _ in 0..2 {
        assert!(attempt(&mut runtime, 7).unwrap() == expected);
        rewrite();
        assert!(matches!(attempt(&mut runtime, 8), Err(Error::Damaged { .. })));
        rewrite();
    }
}

#[test]
fn a_damaged_expert_fails_only_those_of_a_batch_that_need_it() {
    let (model, tokens) = (granite(), 10..18);
    let mut whole = model.start_with(512, 1.0);
    let [mut alone, mut together] = [(); 2].map(|()| model.start_with(512, 0.0));
    flip(&model, experts_of(&model, 2)[..2].iter().map(|cluster| cluster.extent));

    let queue = |token| submit(&mut together, &[token], Task::Score { from: 0 }).0;
    let requests: Vec<_> = tokens.clone().map(queue).collect();
    while together.step() {}
    let mut failures = 0;
    for (token, updates) in tokens.zip(&requests) {
        match (Outcome::collect(updates), attempt(&mut alone, token)) {
            (Ok(outcome), Ok(_)) => assert!(outcome.bits() == attempt(&mut whole, token).unwrap()),
            (Err(Error::Damaged { .. }), Err(Error::Damaged { .. })) => failures += 1,
            (together, alone) => panic!("{token}: {:?} and {:?}", together.err(), alone.err()),
        }
    }
    assert!((1..requests.len()).contains(&failures), "{failures}");
}

#[test]
fn a_damaged_cluster_that_is_read_ahead_fails_nobody_until_it_is_needed() {
    let model = granite();
    let guess = |pass: Pass, mut guesses: ResMut<Guesses>| guesses.extend(pass.clusters(3, 0));
    let guessing = Policy::new("stubborn", move |app| _ = app.replace(Stage::Prefetch, guess));
    let mut whole = model.start_with(32, 1.0);
    let mut runtimes = [guessing, "no-prefetch".parse().unwrap()].map(|policy| {
        let mut config = model.config(&model.workload(32), 0.3);
        config.policy = policy;
        let mut runtime = model.start(config);
        runtime.suspend();
        runtime.resume();
        runtime
    });
    flip(&model, [experts_of(&model, 3)[0].extent]);

    let (mut failures, mut guesses) = (0, 0);
    for token in 10..26 {
        let [guessed, asked] =
            runtimes.each_mut().map(|runtime| run(runtime, &[token], Task::Score { from: 0 }));
        assert_eq!(guessed.is_ok(), asked.is_ok(), "{token}");
        let Ok(outcome) = guessed.inspect_err(|_| failures += 1) else { continue };
        assert!(outcome.bits() == attempt(&mut whole, token).unwrap());
        guesses = outcome.usage.lifetime.prefetches;
    }
    assert!(failures > 0 && guesses > 0, "{failures} failures, {guesses} guesses");
}

#[test]
fn the_cold_segment_takes_over_no_neuron_of_a_damaged_cluster() {
    let (model, tokens) = (Model::tiny("tiny-turbosparse", Some(Quant::Q4_0)), [7, 8, 9]);
    let expected = score(&mut model.start_with(32, 1.0), &tokens).bits();
    let mut config = model.config(&model.workload(32), 1.0);
    config.policy = "by-cluster".parse().unwrap();
    let mut runtime = model.start(config);
    runtime.suspend();
    runtime.resume();
    flip(&model, clusters(&model));
    assert!(matches!(attempt(&mut runtime, 5), Err(Error::Damaged { .. })));
    flip(&model, clusters(&model));

    // The slots that the failed reads were given now pass to it.
    runtime.set_plan(model.config(&model.workload(32), 0.6).plan);
    assert!(score(&mut runtime, &tokens).bits() == expected);
}
