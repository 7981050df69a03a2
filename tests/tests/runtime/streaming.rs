//! The weights that every token needs: pinned as far as the budget allows, and otherwise streamed.

use bevy_ecs::prelude::*;
use ganglion_kernels::KvFormat;
use ganglion_model::Quant;
use ganglion_plan::{Bytes, Footprint};
use ganglion_runtime::{Draft, Policy, PolicyApp, Runtime, Stage, Task};
use ganglion_tests::{Model, Outcome, greedy, run, submit};

use crate::drafting;

const PROMPT: [u32; 3] = [7, 8, 9];

fn notices_of(runtime: &Runtime, subject: &str) -> Vec<String> {
    runtime.notices().iter().filter(|line| line.contains(subject)).cloned().collect()
}

#[test]
fn more_memory_for_them_is_less_to_read_and_none_once_they_are_pinned() {
    let model = Model::family("mixtral", Quant::Q8_0);
    let (workload, footprint) =
        (model.workload(32), Footprint::of_file(&model.pack, KvFormat::F16));
    let per_token = |setup| {
        let decode =
            run(&mut model.start(setup), &PROMPT, Task::Generate(greedy(21))).unwrap().usage.decode;
        let clusters = decode.lookups - decode.hits + decode.prefetches - decode.useful_prefetches;
        // Each token also reads its embedding.
        (decode.reads - clusters) as f64 / 20.0 - 1.0
    };
    let reads = [0.0, 0.99].map(|share| per_token(model.streaming(&workload, share)));
    let slices = ganglion_plan::Slices::of(model.pack.manifest()).staged().len();
    assert!(footprint.least_fixed < footprint.fixed);
    assert!(
        reads[0] > slices as f64 - 3.0 && reads[0] < slices as f64 + 1.0,
        "{reads:?} of {slices}"
    );
    assert!(reads[1] < reads[0], "{reads:?}");
    assert!(per_token(model.config(&workload, 0.0)).abs() < 0.2);
}

#[test]
fn the_default_context_never_pushes_them_out() {
    let model = Model::tiny("tiny-granite.gguf", None);
    let mut workload = model.workload_with(KvFormat::F16);
    for extra in (0..1 << 20).step_by(16 << 10) {
        // Moves the rounding to whole mebibytes through a tiny model's weights.
        workload.reserved = Bytes(extra);
        let (least, pinning) = (workload.least_memory(), workload.pinning_memory());
        let plans =
            [least, pinning, Bytes(pinning.0 + (1 << 20))].map(|it| workload.plan(it).unwrap());
        assert_eq!(plans.each_ref().map(|it| it.pins_fixed), [least == pinning, true, true]);
        assert!(plans[0].context <= plans[1].context && plans[1].context <= plans[2].context);
        let refusal = workload.plan(Bytes(least.0 - 1)).unwrap_err().to_string();
        assert_eq!(
            refusal.contains(&format!("and {pinning} to keep")),
            least < pinning,
            "{refusal}"
        );
    }
}

#[test]
fn the_user_is_told_once_that_they_stream_and_what_would_pin_them() {
    let model = Model::family("mistral", Quant::Q8_0);
    let workload = model.workload(32);
    let plan = |share| model.streaming(&workload, share).plan;
    let at_load = notices_of(&model.start(model.streaming(&workload, 0.0)), "every token");
    assert!(
        at_load.len() == 1 && at_load[0].contains(&workload.pinning_memory().to_string()),
        "{at_load:?}"
    );

    let mut runtime = model.start(model.config(&workload, 0.0));
    let expected = run(&mut runtime, &PROMPT, Task::Generate(greedy(12))).unwrap().tokens;
    runtime.suspend();
    runtime.resume();
    assert!(notices_of(&runtime, "every token").is_empty());
    let (updates, _) = submit(&mut runtime, &PROMPT, Task::Generate(greedy(12)));
    for share in [0.0, 0.5, 9.0, 0.2].into_iter().cycle().take(12) {
        runtime.set_plan(plan(share));
        runtime.step();
    }
    while runtime.step() {}
    assert_eq!(Outcome::collect(&updates).unwrap().tokens, expected);
    assert_eq!(notices_of(&runtime, "every token"), at_load);
}

#[test]
fn a_suspension_gives_back_every_weight_and_a_draft_model_too() {
    let (model, draft) =
        (Model::tiny("tiny-llama.gguf", None), Model::tiny("tiny-llama", Some(Quant::Q4_0)));
    let mut runtime = drafting::start(&model, &draft, 1.0);
    let reply = |runtime: &mut Runtime| {
        run(runtime, &PROMPT, drafting::task(&greedy(24), Some(Draft::Model))).unwrap()
    };
    let before = reply(&mut runtime);
    runtime.suspend();
    assert_eq!(runtime.weight_bytes(), 0);
    runtime.resume();
    let after = reply(&mut runtime);
    assert!(after.tokens == before.tokens && after.usage.accepted_tokens > 0);
    let whole = [&model, &draft].map(|it| Footprint::of_file(&it.pack, KvFormat::F16).whole());
    assert!(runtime.weight_bytes() >= whole[0] + whole[1]);
    let settled = reply(&mut runtime).usage.lifetime.flash_bytes;
    assert_eq!(reply(&mut runtime).usage.lifetime.flash_bytes, settled);
}

#[test]
fn a_suspension_frees_every_weight_before_the_first_step_and_in_mid_reply() {
    let model = Model::tiny("tiny-granite.gguf", None);
    let start = || model.start(model.config(&model.workload(32), 1.0));
    let expected = run(&mut start(), &PROMPT, Task::Generate(greedy(12))).unwrap().tokens;
    for steps in [0, 5] {
        let mut runtime = start();
        let (updates, _) = submit(&mut runtime, &PROMPT, Task::Generate(greedy(12)));
        (0..steps).for_each(|_| _ = runtime.step());
        runtime.suspend();
        assert_eq!(runtime.weight_bytes(), 0, "after {steps} steps");
        runtime.resume();
        while runtime.step() {}
        assert_eq!(Outcome::collect(&updates).unwrap().tokens, expected);
    }
}

#[test]
fn a_system_that_makes_the_layers_serial_is_named() {
    fn takes_the_world(_: &mut World) {}

    let model = Model::tiny("tiny-granite.gguf", None);
    let mut setup = model.config(&model.workload(32), 0.5);
    assert!(notices_of(&model.start(setup.clone()), "one system at a time").is_empty());
    setup.policy =
        Policy::new("exclusive", |app| _ = app.replace(Stage::Retention, takes_the_world));
    let said = notices_of(&model.start(setup), "one system at a time");
    assert!(said.len() == 1 && said[0].contains("takes_the_world` is exclusive"), "{said:?}");
}
