//! For the tests of models that cannot be cut back at will: those with recurrent or windowed layers.
//!
//! A wrong state may still give the right tokens. So a test also scores the next position from the
//! state that was left, and compares its bits with those of a runtime that has done nothing else.

use bevy_ecs::prelude::*;
use ganglion_model::Quant;
use ganglion_plan::Shape;
use ganglion_runtime::{Layer, LayerSet, Owner, Priority, Runtime, Task};
use ganglion_tests::{Model, Outcome, Setup, run, submit, submit_as};

use crate::conversations::{alone, finish, prompt, task};

pub const CONTEXT: usize = 512;

pub fn family(name: &str) -> Model {
    Model::family(name, Quant::Q8_0)
}

/// The least budget: the pages of a full context, one state, and a slot for clusters.
pub fn least(model: &Model, context: usize) -> Runtime {
    model.start_with(context, 0.0)
}

pub fn roomy(model: &Model) -> Runtime {
    model.start_with(CONTEXT, 1.0)
}

pub fn turn(runtime: &mut Runtime, owner: &Owner, prompt: &[u32], task: Task) -> Outcome {
    let (updates, _) = submit_as(runtime, prompt, task, Priority::Normal, Some(owner));
    finish(runtime, &updates)
}

/// Checks the logits that follow `tokens`, and returns how many of those were not computed again.
#[track_caller]
pub fn reused_for(model: &Model, runtime: &mut Runtime, tokens: &[u32]) -> usize {
    let last = |runtime: &mut Runtime| {
        run(runtime, tokens, Task::Score { from: tokens.len() - 1 }).unwrap()
    };
    let (outcome, expected) = (last(runtime), last(&mut roomy(model)));
    assert_eq!(outcome.logits.len(), 1);
    assert!(outcome.bits() == expected.bits(), "the logits of {} differ", model.pack.name());
    outcome.usage.reused_tokens
}

/// A next turn that has the first `kept` of `tokens`.
pub fn rewritten(tokens: &[u32], kept: usize) -> Vec<u32> {
    [&tokens[..kept], &[3], &prompt(2, 20)].concat()
}

pub fn save(runtime: &mut Runtime, owner: &Owner) -> (Vec<u32>, Vec<u8>) {
    let (saved, mut bytes) = (runtime.saved_kv(owner).unwrap(), Vec::new());
    saved.write_to(&mut bytes).unwrap();
    assert_eq!(saved.len_bytes(), bytes.len() as u64);
    (saved.tokens().to_vec(), bytes)
}

/// Has `act` told the number of each layer that is run, counted from 1 over all the steps.
pub fn on_each_layer(runtime: &mut Runtime, act: impl Fn(usize) + Send + Sync + 'static) {
    let system = move |mut count: Local<usize>| {
        *count += 1;
        act(*count);
    };
    runtime.app_mut().add_systems(Layer, system.before(LayerSet::Attention));
}

pub fn layers(model: &Model) -> usize {
    model.pack.manifest().architecture.layers.len()
}

/// Settings for chunks of 40 rows, even with a `share` that has no room for a snapshot.
pub fn in_chunks(model: &Model, context: usize, share: f64) -> Setup {
    let (mut config, shape) =
        (model.config(&model.workload(context), share), Shape { rows: 40, outputs: 40 });
    let plan = &mut config.plan;
    plan.pool += plan.step_bytes(shape) - plan.step_bytes(plan.decode);
    (plan.decode, config.plan.tuning.prefill_chunk) = (shape, shape.rows);
    config
}

/// A runtime that abandons its `step`th step after the first layer.
pub fn interrupted_in_step(model: &Model, context: usize, share: f64, step: usize) -> Runtime {
    let config = in_chunks(model, context, share);
    let (interrupt, at) = (config.interrupt.clone(), (step - 1) * layers(model) + 1);
    let mut runtime = model.start(config);
    on_each_layer(&mut runtime, move |count| _ = (count == at).then(|| interrupt.raise()));
    runtime
}

/// How many tokens each of some requests that arrive together reuses, once its reply has been checked.
/// Each has so many tokens of a common prompt, and then a seed and a length for its own.
pub fn reused_together<const N: usize>(
    model: &Model,
    mut runtime: Runtime,
    parts: [(usize, u32, usize); N],
) -> [usize; N] {
    let prompts = parts.map(|(len, seed, own)| [prompt(0, len), prompt(seed, own)].concat());
    let requests = prompts.each_ref().map(|prompt| submit(&mut runtime, prompt, task(9)).0);
    let outcomes = requests.map(|updates| finish(&mut runtime, &updates));
    let reused = outcomes.each_ref().map(|it| it.usage.reused_tokens);
    assert_eq!(outcomes.map(|outcome| outcome.tokens), prompts.map(|p| alone(model, &p, 9)));
    reused
}

/// A conversation that starts from `shared` tokens of another is saved alike, whatever that went on to say.
pub fn assert_a_save_has_only_its_own(model: &Model, shared: usize) {
    let after = |secret| {
        let (mut runtime, owner) = (roomy(model), Owner::default());
        run(&mut runtime, &[prompt(1, shared), prompt(secret, 10)].concat(), task(1)).unwrap();
        let own = turn(&mut runtime, &owner, &prompt(1, shared + 1), task(1));
        assert_eq!(own.usage.reused_tokens, shared);
        save(&mut runtime, &owner)
    };
    assert!(after(2) == after(3));
}
