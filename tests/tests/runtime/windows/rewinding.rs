//! Rows that are computed and then do not count: wrong drafts, abandoned steps and preemption.

use ganglion_model::Quant;
use ganglion_runtime::{Draft, Priority, Task};
use ganglion_tests::{Model, Outcome, greedy, run, score, submit, submit_as};
use ganglion_text::Sampling;

use super::{FAMILIES, families};
use crate::{
    conversations::{alone, finish, prompt, task},
    drafting,
    support::{family, interrupted_in_step, least, reused_for, roomy},
};

#[test]
fn draft_tokens_that_prove_wrong_leave_no_trace_in_the_window() {
    for name in FAMILIES {
        let (model, rough) = (family(name), Model::family(name, Quant::Q4_0));
        // It repeats itself, so that there is something to look up.
        let (asked, mut generation) = (prompt(1, 12).repeat(6), greedy(180));
        generation.sampling = Sampling::default().with_temperature(0.5).with_seed(7);
        let plain = run(&mut roomy(&model), &asked, drafting::task(&generation, None)).unwrap();
        let mut wrong = 0;
        // A rough copy is right for part of a pass, and a recurrent stranger for none of it.
        for (draft, source) in
            [(&rough, Draft::Model), (&family("lfm2"), Draft::Model), (&rough, Draft::Lookup)]
        {
            let mut runtime = drafting::start(&model, draft, 0.0);
            let drafted = run(&mut runtime, &asked, drafting::task(&generation, Some(source)));
            let Outcome { tokens, usage, .. } = drafted.unwrap();
            assert_eq!(tokens, plain.tokens, "{name} with {source:?}");
            assert_eq!(reused_for(&model, &mut runtime, &[&asked[..], &tokens].concat()), 251);
            wrong += usage.drafted_tokens - usage.accepted_tokens;
        }
        assert!(wrong > 0, "{name}");
    }
}

#[test]
fn a_windowed_model_that_drafts_for_itself_is_always_right_from_turn_to_turn() {
    for model in families() {
        let turns = [prompt(1, 150), [prompt(1, 146), prompt(2, 9)].concat(), prompt(1, 70)];
        drafting::assert_always_right(drafting::start(&model, &model, 0.0), &turns, 100);
    }
}

#[test]
fn a_model_without_a_window_can_have_a_draft_model_with_one() {
    let (model, asked) = (family("qwen3"), prompt(1, 100));
    let mut runtime = drafting::start(&model, &family("mistral"), 0.0);
    let drafted = run(&mut runtime, &asked, drafting::task(&greedy(150), Some(Draft::Model)));
    let Outcome { tokens, usage, .. } = drafted.unwrap();
    assert!(usage.drafted_tokens > usage.accepted_tokens);
    assert_eq!(tokens, alone(&model, &asked, 150));
}

#[test]
fn a_chunk_that_is_abandoned_costs_only_itself() {
    let tokens = prompt(1, 320);
    for model in families() {
        let expected = score(&mut roomy(&model), &tokens).bits();
        for share in [1.0, 0.0] {
            let steps = [7, usize::from(u16::MAX)].map(|abandoned| {
                let mut runtime = interrupted_in_step(&model, 320, share, abandoned);
                let (updates, _) = submit(&mut runtime, &tokens, Task::Score { from: 0 });
                let steps = (1..).find(|_| !runtime.step()).unwrap();
                assert!(Outcome::collect(&updates).unwrap().bits() == expected);
                steps
            });
            assert_eq!(steps[0], steps[1] + 1);
        }
    }
}

#[test]
fn a_higher_priority_takes_the_only_window_and_the_lower_then_goes_on() {
    for model in families() {
        let mut runtime = least(&model, 288);
        let (low, _) = submit_as(&mut runtime, &prompt(1, 150), task(130), Priority::Low, None);
        while low.len() < 90 {
            assert!(runtime.step());
        }
        let (high, _) = submit_as(&mut runtime, &prompt(2, 250), task(20), Priority::High, None);
        while !high.is_closed() {
            runtime.step();
        }
        assert!(low.len() < 130, "{} tokens", low.len());
        assert_eq!(Outcome::collect(&high).unwrap().tokens, alone(&model, &prompt(2, 250), 20));
        let said = [prompt(1, 150), finish(&mut runtime, &low).tokens].concat();
        assert_eq!(said[150..], alone(&model, &prompt(1, 150), 130));
        assert_eq!(reused_for(&model, &mut runtime, &said), 279);
    }
}
