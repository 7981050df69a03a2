//! Sticky routing follows its rule, and depends on nothing but the sequence's own tokens.

use ganglion_model::Quant;
use ganglion_runtime::{Draft, Owner, Routing, Sticky, Task};
use ganglion_tests::{
    Expected, Model, assert_scheduling_changes_no_bit, greedy, run, score, submit,
};

use crate::{
    conversations::{finish, prompt},
    support::{interrupted_in_step, least, reused_for, rewritten, roomy, save, turn},
};

const GRANITE: &str = "tiny-granite";
const MIXTURES: [&str; 8] = [
    GRANITE,
    "mixtral",
    "qwen2moe",
    "qwen3moe",
    "qwen35moe",
    "gemma4moe",
    "gptoss-bf16",
    "lfm2moe",
];
/// As in `scripts/make_sticky.py`.
const SETTINGS: Sticky = Sticky { strength: 1.5, size: 0.5 };

fn sticky(name: &str, quant: Quant) -> Model {
    let mut model =
        if name == GRANITE { Model::tiny(name, Some(quant)) } else { Model::family(name, quant) };
    model.routing = Routing::Sticky(SETTINGS);
    model
}

#[test]
fn its_logits_are_those_of_the_rule_in_pytorch_and_not_the_exact_ones() {
    for name in MIXTURES {
        let expected = Expected::read(&format!("sticky/{name}.safetensors"));
        let mut model = sticky(name, Quant::F32);
        let error = |model: &Model| {
            expected
                .relative_error(&score(&mut model.start_with(128, 0.3), &expected.tokens).logits)
        };
        let own = error(&model);
        model.routing = Routing::Exact;
        let exact = error(&model);
        assert!(own < 2e-3 && exact > 5.0 * own, "{name} is off by {own}, and exact by {exact}");
    }
}

#[test]
fn no_schedule_changes_a_bit() {
    for name in MIXTURES {
        assert_scheduling_changes_no_bit(&sticky(name, Quant::Q8_0), &prompt(1, 40));
    }
}

#[test]
fn a_reply_is_the_same_drafted_in_a_batch_or_after_an_abandoned_step() {
    for name in MIXTURES {
        let (model, prompt) = (sticky(name, Quant::Q8_0), prompt(1, 15).repeat(4));
        let task = |draft| {
            let mut generation = greedy(60);
            generation.draft = draft;
            Task::Generate(generation)
        };
        let alone = run(&mut roomy(&model), &prompt, task(None)).unwrap().tokens;
        let mut runtime = interrupted_in_step(&model, 512, 0.5, 4);
        let _sharer = submit(&mut runtime, &rewritten(&prompt, 37), task(None));
        let _other = submit(&mut runtime, &rewritten(&prompt, 5), task(None));
        let (updates, _) = submit(&mut runtime, &prompt, task(Some(Draft::Lookup)));
        assert_eq!(finish(&mut runtime, &updates).tokens, alone, "{name}");
        // What was decoded has left the state that a prefill would.
        reused_for(&model, &mut runtime, &[prompt, alone].concat());
    }
}

#[test]
fn a_saved_cache_goes_on_to_the_same_bits_and_only_with_the_same_settings() {
    for name in MIXTURES {
        let (mut model, owner) = (sticky(name, Quant::Q8_0), Owner::default());
        let mut first = roomy(&model);
        turn(&mut first, &owner, &prompt(1, 60), Task::Generate(greedy(20)));
        let (tokens, bytes) = save(&mut first, &owner);

        let mut second = least(&model, 512);
        assert!(second.restore_kv(&owner, tokens.clone(), &mut &bytes[..], |_| Ok(())).unwrap());
        let reused = reused_for(&model, &mut second, &rewritten(&tokens, tokens.len()));
        assert_eq!(reused, tokens.len(), "{name}");
        for other in [Routing::Exact, Routing::STICKY] {
            model.routing = other;
            assert_ne!(roomy(&model).kv_fingerprint(), first.kv_fingerprint());
        }
    }
}

#[test]
fn without_strength_or_without_experts_it_is_exact() {
    let tokens = prompt(1, 40);
    for (name, strength) in [(GRANITE, 0.0), ("lfm2moe", 0.0), ("llama3", 1.0)] {
        let mut model = sticky(name, Quant::Q8_0);
        model.routing = Routing::Exact;
        let exact = score(&mut roomy(&model), &tokens).bits();
        model.routing = Routing::Sticky(Sticky { strength, ..SETTINGS });
        assert!(score(&mut roomy(&model), &tokens).bits() == exact, "{name}");
    }
}
