//! A replay finds what the run did.

use std::{sync::Arc, time::Duration};

use bevy_ecs::system::Single;
use ganglion_flash::FlashModel;
use ganglion_model::Quant;
use ganglion_plan::{DeviceProfile, Origin};
use ganglion_runtime::{
    Counters, Error, NeuronCache, Policy, PolicyApp, Record, Replayed, Stage, Task, Usage, replay,
};
use ganglion_tests::{Model, Outcome, greedy, submit};
use ganglion_trace::recording::{
    Choice, ClusterShape, Geometry, LayerRecord, LayerShape, Recording, Row, Step,
};

const MB: u64 = 1_000_000;

/// Flash takes 1 ms a megabyte after a latency of 0.5 ms, and compute 0.1 ms a megabyte.
fn device() -> DeviceProfile {
    let flash = FlashModel::new(Duration::from_micros(500), [(4096, 1000 * MB)]).unwrap();
    DeviceProfile::new("round figures", Origin::Assumed, flash, 1e10)
}

fn play(recording: &Arc<Recording>, policy: &str, bytes: Option<u64>) -> Replayed {
    replay(recording, &policy.parse().unwrap(), bytes, &device()).unwrap()
}

fn cache_counts(counters: Counters) -> [u64; 5] {
    let Counters { lookups, hits, evictions, prefetches, useful_prefetches, .. } = counters;
    [lookups, hits, evictions, prefetches, useful_prefetches]
}

/// Records a reply of this many `tokens`, with reads shuffled by `seed`. Before the step of each of the
/// `changes`, the cache gets that share of the model, or with `None` the engine suspends and resumes.
fn record_run(
    model: &Model,
    (policy, seed): (Policy, u64),
    record: Record,
    tokens: usize,
    changes: &[(usize, Option<f64>)],
) -> Usage {
    let setup = |share| model.config(&model.workload(96), share);
    let mut config = setup(0.5);
    (config.record, config.policy, config.flash.shuffle) = (Some(record), policy, Some(seed));
    let mut runtime = model.start(config);
    let prompt: Vec<u32> = (10..36).collect();
    let (updates, _) = submit(&mut runtime, &prompt, Task::Generate(greedy(tokens)));
    for step in 0..tokens {
        match changes.iter().find(|&&(at, _)| at == step) {
            Some(&(_, Some(share))) => runtime.set_plan(setup(share).plan),
            Some((_, None)) => (runtime.suspend(), runtime.resume()).1,
            None => {}
        }
        runtime.step();
    }
    while runtime.step() {}
    runtime.finish_recording().unwrap();
    Outcome::collect(&updates).unwrap().usage
}

#[test]
fn a_replay_has_every_hit_of_the_run_under_each_policy() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.npz");
    for name in ["tiny-granite.gguf", "tiny-llama.gguf", "tiny-mixed.gguf"] {
        let model = Model::tiny(name, None);
        let live = Policy::names().filter(|&name| name != "belady" && name != "default");
        for (policy, seed) in live.zip(0..) {
            let record = Record { path: path.clone(), model: "tiny".into(), inputs: seed % 2 == 0 };
            let changes = [(4, Some(0.1)), (6, Some(1.0)), (9, Some(0.4)), (11, None)];
            let usage = record_run(&model, (policy.parse().unwrap(), seed), record, 14, &changes);
            let replayed = play(&Arc::new(Recording::open(&path).unwrap()), policy, None);
            assert_eq!(
                cache_counts(replayed.all),
                cache_counts(usage.lifetime),
                "{name}, {policy}"
            );
            assert_eq!(replayed.decode.hit_rate(), usage.decode.hit_rate(), "{name}, {policy}");
            assert!(usage.decode.hits > 0 && usage.decode.hits < usage.decode.lookups);
        }
    }
}

/// Evicts the neurons that have gone unused for longest.
fn evict_idlest(mut neurons: Single<&mut NeuronCache>) {
    let mut slots: Vec<_> = (0..neurons.slots()).collect();
    slots.sort_by_key(|&slot| u32::MAX - neurons.idle(slot));
    slots.into_iter().for_each(|slot| _ = neurons.evict(slot));
}

#[test]
fn a_replay_of_a_model_with_a_predictor_has_every_hit_of_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.npz");
    let idlest = Policy::new("idlest", |app| _ = app.replace(Stage::NeuronRetention, evict_idlest));
    let named = ["default", "gate-first", "unbundled", "by-cluster", "no-cache", "llm-in-a-flash"];
    let policies = named.map(|name| name.parse::<Policy>().unwrap());
    let neurons =
        |it: Counters| [it.neuron_lookups, it.neuron_hits, it.neurons_predicted, it.open_gates];
    for name in ["tiny-turbosparse", "tiny-turbosparse-mixtral"] {
        let (model, mut hits) = (Model::tiny(name, Some(Quant::Q4_0)), Vec::new());
        let own = [idlest.clone(), policies[5].clone().and(idlest.clone())];
        for (policy, seed) in policies.iter().chain(&own).zip(0..) {
            let record = Record { path: path.clone(), model: "tiny".into(), inputs: false };
            let changes = [(15, Some(0.1)), (30, Some(0.4)), (40, None)];
            let run = record_run(&model, (policy.clone(), seed), record, 60, &changes).lifetime;
            let case = policy.name();
            let recording = Arc::new(Recording::open(&path).unwrap());
            let replayed = replay(&recording, policy, None, &device()).unwrap().all;
            assert_eq!(neurons(replayed), neurons(run), "{name}, {case}");
            assert_eq!(cache_counts(replayed), cache_counts(run), "{name}, {case}");
            assert!(run.neuron_hits < run.neuron_lookups, "{name}, {case}");
            assert!(
                play(&recording, "belady", None).all.neuron_hits >= run.neuron_hits,
                "{name}, {case}"
            );
            hits.push(run.neuron_hits);
        }
        assert_ne!(hits[5], hits[7], "the policy changed no eviction in {name}");
    }
}

/// One layer of eight neurons, and a step for each of those that is needed in turn. The cache holds
/// the cluster that it always does, and three neurons.
fn neuron_recording(needed: &[u32]) -> Arc<Recording> {
    let cluster =
        |neurons| ClusterShape { bytes: MB, slot_bytes: MB, neurons, ..Default::default() };
    let layer =
        LayerShape { experts: 1, bundle_bytes: MB as usize, gate_bytes: 1, ..Default::default() };
    let geometry = Geometry {
        layers: vec![layer],
        clusters: vec![cluster(1); 8],
        read_rates: vec![(4096, MB)],
        ..Geometry::default()
    };
    let step = |(position, neuron)| Step {
        rows: vec![Row { sequence: 0, position, token: None }],
        decode: true,
        layers: vec![LayerRecord {
            choices: vec![Choice { row: 0, expert: 0, weight: 1.0 }],
            predicted: vec![1_u64 << neuron],
            open: vec![1_u64 << neuron],
            ..LayerRecord::default()
        }],
        ..Step::default()
    };
    Arc::new(Recording { geometry, steps: (0..).zip(needed).map(step).collect(), tuning: None })
}

#[test]
fn single_neurons_have_the_textbook_faults_too() {
    let recording = neuron_recording(&[7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]);
    let faults = |policy: Policy| {
        let all = replay(&recording, &policy, Some(4 * MB + MB / 2), &device()).unwrap().all;
        all.neuron_lookups - all.neuron_hits
    };
    let lru = Policy::new("lru", |app| _ = app.replace(Stage::NeuronRetention, evict_idlest));
    assert_eq!(faults("llm-in-a-flash+no-prefetch".parse::<Policy>().unwrap().and(lru)), 12);
    // One fewer than the book's 9, since page 4 is needed once, and need not be kept at all.
    assert_eq!(faults("belady".parse().unwrap()), 8);
}

/// One layer of experts of a megabyte, and a step for each list of those that its token chose.
fn recording(steps: &[&[u32]]) -> Arc<Recording> {
    let cluster =
        |expert| ClusterShape { layer: 0, expert, bytes: MB, slot_bytes: MB, class: 0, neurons: 0 };
    let geometry = Geometry {
        layers: vec![LayerShape {
            experts: 8,
            active: steps[0].len(),
            fixed_bytes: 2 * MB,
            ..LayerShape::default()
        }],
        clusters: (0..8).map(cluster).collect(),
        ..Geometry::default()
    };
    let step = |(position, experts): (u32, &&[u32])| {
        let choices =
            experts.iter().map(|&expert| Choice { row: 0, expert, weight: 1.0 }).collect();
        Step {
            rows: vec![Row { sequence: 0, position, token: None }],
            decode: true,
            cache_bytes: None,
            cold_share: None,
            layers: vec![LayerRecord { choices, ..LayerRecord::default() }],
        }
    };
    Arc::new(Recording { geometry, steps: (0..).zip(steps).map(step).collect(), tuning: None })
}

#[test]
fn the_textbook_reference_string_has_the_textbook_faults() {
    // Silberschatz, Galvin and Gagne, Operating System Concepts: 12 and 9 faults with three frames.
    let pages = [7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1].map(|page| [page]);
    let recording = recording(&pages.each_ref().map(|page| &page[..]));
    let reads = |policy| play(&recording, policy, Some(3 * MB)).all.flash_bytes / MB;
    assert_eq!(["lru", "layer-lru", "belady"].map(reads), [12, 12, 9]);
}

#[test]
fn a_scan_flushes_lru_but_not_the_policies_that_count() {
    let pages = [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 0].map(|page| [page]);
    let recording = recording(&pages.each_ref().map(|page| &page[..]));
    let hits = |policy| play(&recording, policy, Some(4 * MB)).all.hits;
    assert_eq!(["lru", "s3-fifo", "frequency", "static"].map(hits), [2, 3, 3, 3]);
}

#[test]
fn more_overlap_hides_more_of_the_reads() {
    // Each step has 0.2 ms of attention. The first reads four experts, which land after 1.5, 2.5,
    // 3.5 and 4.5 ms. The second has two hits, and two misses that land after 1.5 and 2.5 ms.
    let recording = recording(&[&[0, 1, 2, 3], &[2, 3, 4, 5]]);
    let micros = |policy| {
        let Replayed { decode_time, decode_stall, .. } = play(&recording, policy, Some(8 * MB));
        [decode_time, decode_stall].map(|time| (time.as_secs_f64() * 1e6).round() as u64)
    };
    assert_eq!(micros("blocking"), [400 + 4900 + 2900, 4500 + 2500]);
    assert_eq!(micros("matrix-overlap"), [400 + 4900 + 2700, 4500 + 2300]);
    assert_eq!(micros("default"), [400 + 4600 + 2600, 4200 + 2200]);
}

#[test]
fn a_cache_of_no_size_or_no_use_is_refused() {
    let refusal = |bytes| replay(&recording(&[&[0]]), &Policy::default(), bytes, &device());
    assert!(matches!(refusal(None), Err(Error::NoCacheSize)));
    assert!(matches!(refusal(Some(MB - 1)), Err(Error::CacheTooSmall { .. })));
}
