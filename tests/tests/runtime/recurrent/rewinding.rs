//! Rows that are computed and then do not count: wrong guesses, and steps that are abandoned.

use ganglion_model::Quant;
use ganglion_runtime::{Draft, FinishReason, Priority, Task};
use ganglion_tests::{Model, Outcome, greedy, run, score, submit, submit_as};
use ganglion_text::Sampling;

use super::{FAMILIES, families};
use crate::{
    conversations::{alone, finish, prompt, task},
    drafting,
    support::{
        CONTEXT, family, in_chunks, interrupted_in_step, layers, least, on_each_layer, reused_for,
        roomy,
    },
};

#[test]
fn guesses_that_prove_wrong_leave_no_trace_in_the_state() {
    for (name, stranger) in FAMILIES.into_iter().zip(FAMILIES.into_iter().rev()) {
        // A rough copy is right for part of a pass, and a stranger for none of it.
        let (model, rough) = (family(name), Model::family(name, Quant::Q4_0));
        let drafts = [(0.0, &rough, 1.0), (2.0, &family(stranger), 0.0)];
        let mut counts = [(0, 0); 2];
        // How much is guessed depends on how long passes take, so one prompt may not be enough.
        let is_covered = (1..9).any(|topic| {
            // It repeats itself, so that there is something to look up.
            count_guesses(&model, &drafts, &prompt(topic, 12).repeat(3), &mut counts);
            let [(right, wrong), (_, misled)] = counts;
            right > 0 && wrong > 0 && misled > 0
        });
        assert!(is_covered, "{name}: {counts:?}");
    }
}

/// Checks that drafting changes nothing, and adds up the right and the wrong guesses of the draft
/// models and of looking up.
fn count_guesses(
    model: &Model,
    drafts: &[(f32, &Model, f64)],
    asked: &[u32],
    counts: &mut [(usize, usize); 2],
) {
    for &(temperature, draft, share) in drafts {
        let mut generation = greedy(80);
        generation.sampling = Sampling::default().with_temperature(temperature).with_seed(7);
        // A text of two tokens has long matches to look up, which mean nothing.
        generation.bias.extend([(5, 100.0), (6, 100.0)].into_iter().filter(|_| temperature > 0.0));
        let plain = run(&mut roomy(model), asked, drafting::task(&generation, None)).unwrap();
        let mut runtime = drafting::start(model, draft, share);
        for (source, counts) in [Draft::Model, Draft::Lookup].into_iter().zip(&mut *counts) {
            let drafted = run(&mut runtime, asked, drafting::task(&generation, Some(source)));
            let Outcome { tokens, usage, .. } = drafted.unwrap();
            assert_eq!(tokens, plain.tokens, "{source:?} at {temperature}");
            let said = [asked, &tokens].concat();
            assert_eq!(reused_for(model, &mut runtime, &said), said.len() - 1);
            counts.0 += usage.accepted_tokens;
            counts.1 += usage.drafted_tokens - usage.accepted_tokens;
        }
    }
}

#[test]
fn a_recurrent_model_that_drafts_for_itself_is_always_right_from_turn_to_turn() {
    for model in families() {
        // The draft model goes back to its snapshot, and then to its start.
        let turns = [prompt(1, 50), [prompt(1, 46), prompt(2, 30)].concat(), prompt(1, 20)];
        drafting::assert_always_right(drafting::start(&model, &model, 1.0), &turns, 40);
    }
}

#[test]
fn a_model_without_a_state_can_have_a_draft_model_with_one() {
    let (model, mut generation) = (family("qwen3"), greedy(40));
    generation.draft = Some(Draft::Model);
    let mut runtime = drafting::start(&model, &family("qwen35"), 0.0);
    let drafted = run(&mut runtime, &prompt(1, 30), Task::Generate(generation)).unwrap();
    assert!(drafted.usage.drafted_tokens > drafted.usage.accepted_tokens);
    assert_eq!(drafted.tokens, alone(&model, &prompt(1, 30), 40));
}

#[test]
fn a_prefill_that_is_interrupted_goes_back_to_its_last_chunk_or_else_to_its_start() {
    let tokens = prompt(1, 120);
    for model in families() {
        let expected = score(&mut roomy(&model), &tokens).bits();
        for (share, repeated) in [(1.0, 1), (0.0, 3)] {
            let mut runtime = interrupted_in_step(&model, 128, share, 3);
            let (updates, _) = submit(&mut runtime, &tokens, Task::Score { from: 0 });
            let steps = (1..).find(|_| !runtime.step());
            // A step may go on dropping a snapshot, to make room.
            assert!([Some(3 + repeated), Some(4 + repeated)].contains(&steps), "{steps:?}");
            assert!(Outcome::collect(&updates).unwrap().bits() == expected);
        }
    }
}

#[test]
fn a_pass_that_is_interrupted_at_any_layer_costs_only_itself() {
    for model in families() {
        let workload = model.workload(CONTEXT).with_draft_model(model.workload(CONTEXT));
        for draft in [None, Some(Draft::Model)] {
            let config = model.config(&workload, 1.0);
            let (interrupt, first) = (config.interrupt.clone(), layers(&model));
            let mut runtime = model.try_start(Some(&model), config).unwrap();
            on_each_layer(&mut runtime, move |count| {
                if count > first && [0, 5].contains(&(count % 13)) && count < 200 {
                    interrupt.raise();
                }
            });
            let asked = prompt(1, 40);
            let (updates, _) = submit(&mut runtime, &asked, drafting::task(&greedy(30), draft));
            let reply = finish(&mut runtime, &updates);
            assert_eq!(reply.tokens, alone(&model, &asked, 30));
            assert_eq!(reply.usage.accepted_tokens, reply.usage.drafted_tokens);
            assert_eq!(reused_for(&model, &mut runtime, &[asked, reply.tokens].concat()), 69);
        }
    }
}

#[test]
fn a_prefill_that_is_cancelled_in_mid_step_keeps_its_earlier_chunks_for_the_retry() {
    let asked = prompt(1, 120);
    for model in families() {
        let mut runtime = model.start(in_chunks(&model, 128, 1.0));
        let (updates, cancel) = submit(&mut runtime, &asked, task(5));
        let third_chunk = 2 * layers(&model) + 1;
        on_each_layer(&mut runtime, move |count| {
            _ = (count == third_chunk).then(|| cancel.cancel());
        });
        assert_eq!(finish(&mut runtime, &updates).reason, FinishReason::Cancelled);
        assert_eq!(reused_for(&model, &mut runtime, &asked), 80);
    }
}

#[test]
fn what_was_reused_and_then_lost_with_a_step_is_not_counted() {
    for model in families() {
        let mut runtime = interrupted_in_step(&model, 128, 0.0, 3);
        run(&mut runtime, &prompt(1, 64), task(1)).unwrap();
        // The context's last two pages leave no room for a snapshot.
        assert_eq!(reused_for(&model, &mut runtime, &prompt(1, 104)), 0);
        assert_eq!(reused_for(&model, &mut runtime, &prompt(1, 120)), 104);
    }
}

#[test]
fn the_text_survives_changes_of_budget_and_suspension() {
    for model in families() {
        let mut runtime = roomy(&model);
        let prompts = [prompt(1, 50), prompt(2, 70)];
        let requests = prompts.each_ref().map(|prompt| submit(&mut runtime, prompt, task(20)).0);
        for share in [0.0, 1.0, 0.4].into_iter().cycle().take(9) {
            (0..3).for_each(|_| _ = runtime.step());
            runtime.set_plan(model.config(&model.workload(96), share).plan);
            runtime.suspend();
            runtime.resume();
        }
        let replies = requests.map(|updates| finish(&mut runtime, &updates).tokens);
        assert_eq!(replies, prompts.map(|prompt| alone(&model, &prompt, 20)));
    }
}

#[test]
fn a_higher_priority_takes_the_only_state_and_the_lower_then_goes_on() {
    for model in families() {
        let mut runtime = least(&model, 64);
        let (low, _) = submit_as(&mut runtime, &prompt(1, 30), task(20), Priority::Low, None);
        (0..9).for_each(|_| assert!(runtime.step()));
        let (high, _) = submit_as(&mut runtime, &prompt(2, 30), task(20), Priority::High, None);
        while !high.is_closed() {
            runtime.step();
        }
        assert!((1..20).contains(&low.len()), "{} tokens", low.len());
        assert_eq!(finish(&mut runtime, &low).tokens, alone(&model, &prompt(1, 30), 20));
        assert_eq!(finish(&mut runtime, &high).tokens, alone(&model, &prompt(2, 30), 20));
    }
}
