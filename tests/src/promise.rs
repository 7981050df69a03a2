//! Promise 2: scheduling changes speed, never the answer.

#![expect(clippy::print_stderr, reason = "a test says what it skipped")]

use ganglion_flash::Backend;
use ganglion_runtime::{Counters, Executor};

use crate::{Model, Setup, score};

/// Of the clusters that do not fit in the least budget.
const SHARES: [f64; 4] = [0.0, 0.2, 0.6, 1.0];
/// Enough for some dozens of reads in the smallest model.
const OVERTAKING_TOKENS: usize = 12;

/// Scores `tokens` under many schedules, and compares each one's logits with those of the plainest, on
/// the model's pack.
///
/// Each back end meets each budget and each chunking. The other settings go round at rates of their
/// own, so that they come in many combinations.
pub fn assert_scheduling_changes_no_bit(model: &Model, tokens: &[u32]) {
    let expected = score(&mut model.start(on_one_thread(model, tokens, 1.0)), tokens).bits();
    assert!(expected == model.bits_of_pack(tokens), "the logits differ from the pack's");
    assert_eq!(expected.len(), tokens.len() * model.pack.manifest().architecture.vocab);

    let executors = [Executor::Pool, Executor::SingleThreaded, Executor::MultiThreaded];
    let policies = [
        "default",
        "lru",
        "no-prefetch",
        "layer-lru",
        "default",
        "frequency",
        "blocking",
        "s3-fifo",
        "default",
        "static",
        "matrix-overlap",
    ];
    let (mut case, mut workload) = (0, model.workload(tokens.len()));
    for backend in [Backend::Auto, Backend::Threads] {
        for (budget, share) in SHARES.into_iter().enumerate() {
            for (chunking, max_rows) in [tokens.len(), 7, 1].into_iter().enumerate() {
                case += 1;
                workload.threads = 1 + case % 4;
                let mut config = model.config(&workload, share);
                config.executor = executors[(budget + chunking) % 3];
                (config.plan.tuning.prefill_chunk, config.policy) =
                    (max_rows, policies[case % 11].parse().unwrap());
                (config.flash.backend, config.flash.shuffle) =
                    (backend, (case % 2 == 0).then_some(case as u64));
                let name = format!("share {share}, {config:?}");

                let mut runtime = model.start(config);
                for notice in runtime.notices() {
                    assert!(
                        std::env::var_os("CI").is_none(),
                        "a back end cannot be tested: {notice}"
                    );
                    eprintln!("skipped a back end: {notice}");
                }
                let outcome = score(&mut runtime, tokens);
                assert!(outcome.bits() == expected, "the logits differ with {name}");
                let counters = outcome.usage.lifetime;
                let streamed =
                    counters.evictions > 0 || counters.neuron_hits < counters.neuron_lookups;
                assert!(share > 0.2 || streamed, "nothing was evicted or missed with {name}");
                assert!(
                    share < 1.0 || counters.hits == counters.lookups,
                    "something was read with {name}"
                );
            }
        }
        assert_overtaking_changes_no_bit(model, tokens, backend, &expected);
    }
    assert_streaming_changes_no_bit(model, tokens, &expected);
}

/// The least budget, and some more, in which the weights that every token needs are read for each.
fn assert_streaming_changes_no_bit(model: &Model, tokens: &[u32], expected: &[u32]) {
    for (case, (share, rows)) in (0..).zip([(0.0, 1), (0.0, tokens.len()), (0.4, 7), (0.9, 3)]) {
        let mut setup = model.streaming(&model.workload(tokens.len()), share);
        (setup.plan.tuning.prefill_chunk, setup.flash.shuffle) = (rows, Some(case));
        let outcome = score(&mut model.start(setup), tokens);
        assert!(outcome.bits() == expected, "the logits differ with {share} of the fixed weights");
        let Counters { reads, lookups, hits, prefetches, useful_prefetches, .. } =
            outcome.usage.lifetime;
        // A token's embeddings take two reads at the most.
        let others = lookups - hits + prefetches - useful_prefetches + 2 * tokens.len() as u64;
        assert!(rows > 1 || reads > others, "no fixed weight was read");
    }
}

/// Whether a read overtakes another is elsewhere a matter of timing, and in a small dense model it
/// may never happen. One thread and a shuffled device leave it to the seed.
fn assert_overtaking_changes_no_bit(
    model: &Model,
    tokens: &[u32],
    backend: Backend,
    expected: &[u32],
) {
    let expected = &expected[..expected.len() / tokens.len() * OVERTAKING_TOKENS];
    let overtakes = |share| {
        let mut config = on_one_thread(model, tokens, share);
        (config.plan.tuning.prefill_chunk, config.flash.backend, config.flash.shuffle) =
            (1, backend, Some(1));
        let outcome = score(&mut model.start(config), &tokens[..OVERTAKING_TOKENS]);
        assert!(outcome.bits() == expected, "the logits differ with {backend}, share {share}");
        outcome.usage.lifetime.overtaken_reads > 0
    };
    // The least budget may have no slot for a second read.
    assert!(SHARES.into_iter().any(overtakes), "no read overtook another with {backend}");
}

fn on_one_thread(model: &Model, tokens: &[u32], share: f64) -> Setup {
    let mut workload = model.workload(tokens.len());
    workload.threads = 1;
    let mut config = model.config(&workload, share);
    config.executor = Executor::SingleThreaded;
    config
}
