//! What a prompt can start from: an earlier turn, another prompt, a saved cache.

use std::io;

use ganglion_runtime::{Owner, Priority, Runtime, Task};
use ganglion_tests::{greedy, run, submit, submit_as};
use ganglion_text::{Sampling, candidate_seed};

use super::{families, state_bytes};
use crate::{
    conversations::{alone, finish, prompt, task},
    support::{
        CONTEXT, assert_a_save_has_only_its_own, family, least, reused_for, reused_together,
        rewritten, roomy, save, turn,
    },
};

/// A first turn of 60 tokens, with its reply of 30.
pub fn converse(runtime: &mut Runtime, owner: &Owner) -> Vec<u32> {
    [prompt(1, 60), turn(runtime, owner, &prompt(1, 60), task(30)).tokens].concat()
}

#[test]
fn the_next_turn_starts_from_the_end_of_the_reply_or_near_the_end_of_its_prompt() {
    for model in families() {
        // The reply's last token was never computed.
        for (kept, reused) in [(90, 89), (88, 88), (75, 60), (56, 56), (44, 44), (43, 0)] {
            let (mut runtime, owner) = (roomy(&model), Owner::default());
            let next = rewritten(&converse(&mut runtime, &owner), kept);
            assert_eq!(reused_for(&model, &mut runtime, &next), reused);
        }
    }
}

#[test]
fn every_turn_of_a_conversation_that_drops_its_thinking_computes_only_what_is_new() {
    for model in families() {
        let (mut runtime, owner) = (roomy(&model), Owner::default());
        let (mut history, mut known) = (prompt(0, 30), 0);
        for (seed, len) in [(1, 25), (2, 3), (3, 40), (4, 1)] {
            let asked = [&history[..], &[3, 4]].concat();
            for reused in [known, asked.len() - 1] {
                let reply = turn(&mut runtime, &owner, &asked, task(20));
                assert_eq!(reply.usage.reused_tokens, reused);
                assert_eq!(reply.tokens, alone(&model, &asked, 20));
            }
            known = history.len();
            history.extend(prompt(seed, len));
        }
    }
}

#[test]
fn the_least_budget_keeps_the_state_and_no_snapshot() {
    for model in families() {
        for (kept, reused) in [(90, 89), (56, 0)] {
            let (mut runtime, owner) = (least(&model, 128), Owner::default());
            let next = rewritten(&converse(&mut runtime, &owner), kept);
            assert_eq!(reused_for(&model, &mut runtime, &next), reused);
        }
    }
}

#[test]
fn room_for_one_more_state_is_enough_for_a_turn_that_rewrites_the_reply() {
    for model in families() {
        let mut config = model.config(&model.workload(128), 0.0);
        config.plan.pool += state_bytes(&model);
        let (mut runtime, owner) = (model.start(config), Owner::default());
        let next = rewritten(&converse(&mut runtime, &owner), 56);
        assert_eq!(reused_for(&model, &mut runtime, &next), 56);
    }
}

#[test]
fn a_reply_that_was_computed_again_still_has_its_prompt_s_snapshot() {
    for model in families() {
        let (mut runtime, owner) = (roomy(&model), Owner::default());
        let (updates, _) =
            submit_as(&mut runtime, &prompt(1, 60), task(30), Priority::Low, Some(&owner));
        (0..25).for_each(|_| assert!(runtime.step()));
        // In the least budget, a more urgent request takes all that it had.
        runtime.set_plan(model.config(&model.workload(128), 0.0).plan);
        let (urgent, _) = submit(&mut runtime, &prompt(2, 100), task(1));
        while urgent.is_empty() {
            assert!(runtime.step());
        }
        runtime.set_plan(model.config(&model.workload(CONTEXT), 1.0).plan);
        let said = [prompt(1, 60), finish(&mut runtime, &updates).tokens].concat();
        assert_eq!(reused_for(&model, &mut runtime, &rewritten(&said, 56)), 56);
    }
}

#[test]
fn a_lower_budget_takes_the_snapshot_before_the_conversation() {
    for model in families() {
        for (kept, reused) in [(90, 89), (56, 0)] {
            let (mut runtime, owner) = (roomy(&model), Owner::default());
            let next = rewritten(&converse(&mut runtime, &owner), kept);
            runtime.set_plan(model.config(&model.workload(128), 0.0).plan);
            assert_eq!(reused_for(&model, &mut runtime, &next), reused);
        }
    }
}

#[test]
fn a_prefix_is_computed_once_for_requests_that_arrive_together() {
    for model in families() {
        let parts = [(100, 1, 40), (50, 2, 30), (100, 3, 4), (100, 1, 40)];
        assert_eq!(reused_together(&model, roomy(&model), parts), [0, 50, 100, 139]);
    }
}

#[test]
fn a_prefix_that_two_prompts_in_turn_have_had_is_kept_for_the_rest() {
    for model in families() {
        let mut runtime = roomy(&model);
        let reused = [1, 2, 3, 4].map(|seed| {
            reused_for(&model, &mut runtime, &[prompt(0, 70), prompt(seed, 30)].concat())
        });
        assert_eq!(reused, [0, 0, 70, 70]);
    }
}

#[test]
fn each_candidate_of_a_best_of_is_the_reply_that_its_seed_gives_alone() {
    let sampled = |seed, best_of| {
        let mut generation = greedy(24);
        generation.sampling = Sampling::default().with_temperature(1.0).with_seed(seed);
        generation.best_of = best_of;
        Task::Generate(generation)
    };
    for model in families() {
        let (asked, mut plain) = (prompt(1, 40), roomy(&model));
        let expected = [0, 1, 2, 3].map(|index| {
            run(&mut plain, &asked, sampled(candidate_seed(5, index), None)).unwrap().tokens
        });
        // With room for all of their states, for two, and for one.
        let mut two = model.config(&model.workload(128), 0.0);
        two.plan.pool += state_bytes(&model);
        for mut runtime in [roomy(&model), model.start(two), least(&model, 64)] {
            let best = turn(&mut runtime, &Owner::default(), &asked, sampled(5, Some(4)));
            assert!(best.candidates.iter().map(|candidate| &candidate.tokens).eq(&expected));
            reused_for(&model, &mut runtime, &[asked.clone(), best.tokens].concat());
        }
    }
}

#[test]
fn a_saved_cache_has_the_state_and_a_snapshot_for_a_budget_that_can_take_it() {
    for model in families() {
        let (mut first, owner) = (roomy(&model), Owner::default());
        let said = converse(&mut first, &owner);
        let (tokens, bytes) = save(&mut first, &owner);
        assert_eq!(bytes.len() as u64, first.kv_bytes(89) + first.snapshot_bytes());

        let at_end =
            |from: &mut &[u8]| from.is_empty().then_some(()).ok_or(io::Error::other("left"));
        for (share, kept, reused) in [(1.0, 90, 89), (1.0, 50, 50), (0.0, 90, 89), (0.0, 50, 0)] {
            let mut second = model.start_with(128, share);
            assert!(second.restore_kv(&owner, tokens.clone(), &mut &bytes[..], at_end).unwrap());
            assert_eq!(reused_for(&model, &mut second, &rewritten(&said, kept)), reused);
        }
    }
}

#[test]
fn a_saved_state_has_nothing_of_the_conversation_that_it_was_copied_from() {
    for model in families() {
        assert_a_save_has_only_its_own(&model, 40);
    }
}

#[test]
fn a_saved_state_whose_counts_are_out_of_range_is_refused() {
    let model = family("qwen35");
    let (mut runtime, owner) = (model.start_with(CONTEXT, 1.0), Owner::default());
    converse(&mut runtime, &owner);
    let (tokens, bytes) = save(&mut runtime, &owner);
    // The number of states, the first one's length, and where its first layer is folded.
    let start = bytes.len() - 2 * runtime.snapshot_bytes() as usize - 8;
    for (field, value) in [(0, 0), (0, 3), (1, 88), (2, 72), (2, 90), (2, u64::MAX)] {
        let mut damaged = bytes.clone();
        damaged[start + 8 * field..][..8].copy_from_slice(&value.to_le_bytes());
        let result = runtime.restore_kv(&owner, tokens.clone(), &mut &damaged[..], |_| Ok(()));
        assert_eq!(result.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
