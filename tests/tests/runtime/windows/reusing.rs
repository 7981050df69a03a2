//! What a prompt can start from: an earlier turn, or another prompt.

use ganglion_runtime::{Owner, Task};
use ganglion_tests::{greedy, run, submit};
use ganglion_text::{Sampling, candidate_seed};

use super::{converse, families, no_free_memory, pages, with_pages, without_old_pages};
use crate::{
    conversations::{alone, finish, prompt, task},
    support::{least, reused_for, reused_together, rewritten, roomy, turn},
};

#[test]
fn with_room_the_next_turn_starts_anywhere_in_the_prompt_or_near_the_end_of_the_reply() {
    for model in families() {
        // The snapshot's last page ends at 224, and the reply's last token was never computed.
        for (kept, reused) in [(350, 349), (333, 333), (270, 224), (197, 197), (70, 70)] {
            let (mut runtime, owner) = (roomy(&model), Owner::default());
            let next = rewritten(&converse(&mut runtime, &owner), kept);
            assert_eq!(reused_for(&model, &mut runtime, &next), reused);
        }
    }
}

#[test]
fn a_snapshot_serves_the_end_of_the_prompt_and_the_least_budget_only_the_end_of_the_reply() {
    for model in families() {
        for (more, kept, reused) in [(0, 350, 349), (0, 197, 0), (4, 184, 184), (4, 100, 0)] {
            let (mut runtime, owner) = (with_pages(&model, 352, more), Owner::default());
            let mut next = rewritten(&converse(&mut runtime, &owner), kept);
            next.truncate(352);
            assert_eq!(reused_for(&model, &mut runtime, &next), reused, "{more} more pages");
        }
    }
}

#[test]
fn every_turn_of_a_conversation_that_drops_its_thinking_computes_only_what_is_new() {
    for model in families() {
        let (mut runtime, owner) = (without_old_pages(&model), Owner::default());
        let (mut history, mut known) = (prompt(0, 130), 0);
        for (seed, len) in [(1, 100), (2, 3), (3, 1)] {
            let asked = [&history[..], &[3, 4]].concat();
            let expected = alone(&model, &asked, 100);
            for reused in [known, asked.len() - 1] {
                let reply = turn(&mut runtime, &owner, &asked, task(100));
                assert_eq!((reply.usage.reused_tokens, &reply.tokens), (reused, &expected));
            }
            known = history.len();
            history.extend(prompt(seed, len));
        }
    }
}

#[test]
fn a_prefix_is_computed_once_for_requests_that_arrive_together() {
    for model in families() {
        let parts = [(250, 1, 140), (120, 2, 130), (250, 3, 4), (250, 1, 140)];
        assert_eq!(reused_together(&model, without_old_pages(&model), parts), [0, 120, 250, 389]);
    }
}

#[test]
fn a_system_prompt_is_computed_once_or_without_room_for_old_pages_twice() {
    for model in families() {
        for (mut runtime, second) in [(roomy(&model), 200), (without_old_pages(&model), 0)] {
            let reused = [1, 2, 3, 4].map(|seed| {
                let asked = [prompt(0, 200), prompt(seed, 150)].concat();
                let reused = run(&mut runtime, &asked, task(2)).unwrap().usage.reused_tokens;
                assert_eq!(reused_for(&model, &mut runtime, &asked), 349);
                reused
            });
            assert_eq!(reused, [0, second, 200, 200]);
        }
    }
}

#[test]
fn a_snapshot_is_taken_where_a_prompt_diverges_in_the_middle_of_a_chunk() {
    for model in families() {
        let asked = [1, 2, 3].map(|seed| [prompt(0, 150), prompt(seed, 150)].concat());
        let mut runtime = without_old_pages(&model);
        run(&mut runtime, &asked[0], task(2)).unwrap();
        runtime.watch_memory(None);
        let (updates, _) = submit(&mut runtime, &asked[1], task(2));
        assert!(runtime.step());
        assert_eq!(updates.len(), 1, "the prompt took more than one step");
        assert_eq!(finish(&mut runtime, &updates).usage.reused_tokens, 0);

        runtime.watch_memory(Some(no_free_memory));
        runtime.step();
        assert!(runtime.kv_memory() < pages(&model, 10, 10), "it has all its old pages");
        assert_eq!(reused_for(&model, &mut runtime, &asked[2]), 150);
    }
}

#[test]
fn a_lower_budget_takes_the_old_pages_then_the_snapshot_and_leaves_the_conversation() {
    for model in families() {
        for (more, kept, reused) in [(4, 100, 0), (4, 197, 197), (0, 197, 0), (0, 350, 349)] {
            let (mut runtime, owner) = (roomy(&model), Owner::default());
            let mut next = rewritten(&converse(&mut runtime, &owner), kept);
            next.truncate(352);
            let mut plan = model.config(&model.workload(352), 0.0).plan;
            plan.pool += pages(&model, 0, more);
            runtime.set_plan(plan);
            assert!(runtime.kv_memory() <= pages(&model, 11, 4 + more));
            assert_eq!(reused_for(&model, &mut runtime, &next), reused, "{more} more pages");
        }
    }
}

#[test]
fn each_candidate_of_a_best_of_is_the_reply_that_its_seed_gives_alone() {
    let sampled = |seed, best_of| {
        let mut generation = greedy(100);
        generation.sampling = Sampling::default().with_temperature(1.0).with_seed(seed);
        generation.best_of = best_of;
        Task::Generate(generation)
    };
    for model in families() {
        let asked = prompt(1, 150);
        let expected = [0, 1, 2].map(|index| {
            run(&mut roomy(&model), &asked, sampled(candidate_seed(5, index), None)).unwrap().tokens
        });
        // With room for all of their windows, for about two, and for one.
        for mut runtime in [roomy(&model), with_pages(&model, 256, 5), least(&model, 256)] {
            let best = turn(&mut runtime, &Owner::default(), &asked, sampled(5, Some(3)));
            assert!(best.candidates.iter().map(|candidate| &candidate.tokens).eq(&expected));
            reused_for(&model, &mut runtime, &[asked.clone(), best.tokens].concat());
        }
    }
}
