//! What the cache keeps, and what it reads ahead.

use ganglion_runtime::{Counters, Task};
use ganglion_tests::{Model, greedy, run};

/// What decoding took, with room for `share` of the clusters and a context that is all but full.
fn decode(model: &Model, share: f64, policy: &str) -> Counters {
    let mut config = model.config(&model.workload(128), share);
    config.policy = policy.parse().unwrap();
    let prompt: Vec<u32> = (10..107).collect();
    run(&mut model.start(config), &prompt, Task::Generate(greedy(31))).unwrap().usage.decode
}

#[test]
fn the_default_policy_beats_lru_when_a_token_needs_more_than_the_cache_holds() {
    // A token needs all of the dense model, and a quarter of the mixture.
    for (name, share) in [("tiny-llama.gguf", 0.75), ("tiny-granite.gguf", 0.2)] {
        let model = Model::tiny(name, None);
        let [lru, default] = ["lru+no-prefetch", "no-prefetch"]
            .map(|policy| decode(&model, share, policy).hit_rate());
        assert!(default > lru + 0.1, "{name}: {lru} and {default}");
    }
}

#[test]
fn a_dense_model_is_read_ahead_without_waste() {
    let counters = decode(&Model::tiny("tiny-llama.gguf", None), 0.75, "default");
    let misses = counters.lookups - counters.hits;
    assert!(counters.useful_prefetches > misses * 9 / 10, "{counters:?}");
    assert!(counters.useful_prefetches > counters.prefetches * 9 / 10, "{counters:?}");
}

#[test]
fn the_next_router_guesses_better_than_chance() {
    let counters = decode(&Model::tiny("tiny-granite.gguf", None), 0.3, "default");
    // By chance, 3 experts of 12.
    assert!(counters.useful_prefetches > counters.prefetches * 2 / 5, "{counters:?}");
}
