//! Models of bundles: what is read and cached by the neuron, and that none of it changes a bit.

use std::{
    fs,
    io::{Seek, SeekFrom, Write},
    sync::{Arc, Mutex},
    time::Duration,
};

use bevy_ecs::{
    schedule::{LogLevel, ScheduleBuildSettings},
    system::Query,
};
use ganglion_flash::{Backend, FlashModel};
use ganglion_model::{BundleRow, Pack, Quant};
use ganglion_runtime::{
    Counters, Error, Executor, Firing, Layer, Observer, Policy, PolicyApp, Stage, Task,
};
use ganglion_tests::{
    Expected, Model, Outcome, Setup, assert_scheduling_changes_no_bit, greedy, run, score, submit,
};

const WAYS: [&str; 11] = [
    "default",
    "by-neuron",
    "gate-first",
    "unbundled",
    "by-cluster",
    "no-cache+gate-first",
    "sparse-only+by-neuron+matrix-overlap",
    "no-cache+unbundled+blocking",
    "llm-in-a-flash",
    "mmap",
    "mmap+blocking",
];

fn case(name: &str, quant: Quant) -> (Model, Vec<u32>) {
    let tokens = Expected::read(&format!("{name}/expected.safetensors")).tokens;
    (Model::tiny(name, Some(quant)), tokens[..48].to_vec())
}

fn turbosparse() -> (Model, Vec<u32>) {
    case("tiny-turbosparse", Quant::Q4_0)
}

/// Settings that take a token a step, with room for a `share` of the clusters.
fn decoding(model: &Model, share: f64, policy: &str) -> Setup {
    let mut config = model.config(&model.workload(64), share);
    (config.plan.tuning.prefill_chunk, config.policy) = (1, policy.parse().unwrap());
    config
}

fn counters(model: &Model, config: Setup, tokens: &[u32]) -> Counters {
    score(&mut model.start(config), tokens).usage.lifetime
}

/// A device that takes `per_read` nanoseconds for any read, and `per_block` for each 4 KiB of it.
pub fn device(per_read: u64, per_block: u64) -> Option<FlashModel> {
    let row = |blocks: u64| {
        (4096 * blocks, 4096 * blocks * 1_000_000_000 / (per_read + blocks * per_block))
    };
    Some(FlashModel::new(Duration::ZERO, [row(1), row(256)]).unwrap())
}

fn write_at(mut file: &fs::File, bytes: &[u8], offset: u64) {
    file.seek(SeekFrom::Start(offset)).and_then(|_| file.write_all(bytes)).unwrap();
}

#[test]
fn each_sparse_family_has_the_same_logits_under_every_schedule() {
    for (name, quant) in [
        ("tiny-turbosparse", Quant::Q4_0),
        ("tiny-turbosparse-mixtral", Quant::Q8_0),
        ("tiny-bamboo", Quant::F16),
        ("tiny-prosparse", Quant::Q4KM),
    ] {
        let (model, tokens) = case(name, quant);
        assert_scheduling_changes_no_bit(&model, &tokens[..24]);
    }
}

#[test]
fn no_way_of_reading_or_caching_neurons_changes_a_bit() {
    let powerinfer = (Model::tiny("tiny-relu.powerinfer.gguf", None), turbosparse().1);
    let cases = [turbosparse(), case("tiny-turbosparse-mixtral", Quant::F32), powerinfer];
    for (index, (model, tokens)) in cases.into_iter().enumerate() {
        let expected = score(&mut model.start_with(64, 1.0), &tokens[..24]).bits();
        let ways = WAYS.into_iter().flat_map(|way| [(way, 0.0), (way, 0.6)]);
        for (case, (way, share)) in (index..).zip(ways) {
            let mut config = decoding(&model, share, way);
            config.plan.tuning.prefill_chunk = [1, 24, 5][case % 3];
            config.executor = [Executor::Pool, Executor::SingleThreaded][case / 4 % 2];
            config.flash.backend = [Backend::Auto, Backend::Threads][case / 2 % 2];
            config.plan.tuning.read_depth = [64, 64, 2, 64, 1][case % 5];
            config.flash.shuffle = (case % 7 < 2).then_some(case as u64);
            let name = format!("share {share}, {config:?}");
            let mut runtime = model.start(config);
            let settings = ScheduleBuildSettings {
                shuffle_seed: Some(case as u64),
                ambiguity_detection: LogLevel::Error,
                ..Default::default()
            };
            runtime.app_mut().get_schedule_mut(Layer).unwrap().set_build_settings(settings);
            assert!(score(&mut runtime, &tokens[..24]).bits() == expected, "with {name}");
        }
    }
}

#[test]
fn the_cold_segment_turns_misses_into_hits_whatever_the_timing() {
    let (model, tokens) = turbosparse();
    let hits = |policy, shuffle| {
        let mut config = decoding(&model, 0.7, policy);
        (config.flash.simulate, config.flash.shuffle) = (device(1000, 1000), shuffle);
        let counters = counters(&model, config, &tokens);
        (counters.neuron_hits, counters.neuron_lookups)
    };
    let (cached, lookups) = hits("llm-in-a-flash", None);
    assert!(hits("no-cache", None).0 < lookups / 4 && lookups / 2 < cached && cached < lookups);
    assert_eq!(hits("llm-in-a-flash", Some(1)), (cached, lookups));
    // Neurons are kept however they were read.
    assert!(hits("llm-in-a-flash+by-cluster", None).0 > lookups / 2);
    assert_eq!(hits("default", Some(2)), hits("default", None));
}

#[test]
fn up_and_down_rows_are_read_only_behind_an_open_gate() {
    let (model, tokens) = turbosparse();
    let of = |policy| counters(&model, decoding(&model, 0.0, policy), &tokens);
    let (apart, phased) = (of("no-cache+unbundled"), of("no-cache+gate-first"));
    let misses = apart.neuron_lookups - apart.neuron_hits;
    let embeddings = tokens.len() as u64;
    assert_eq!(apart.reads, 3 * misses + embeddings);
    // The one cluster that is in memory has open gates too, but no more than it has hits.
    let second_reads = phased.reads - misses - embeddings;
    assert!(second_reads < misses * 9 / 10);
    assert!((phased.open_gates - phased.neuron_hits..=phased.open_gates).contains(&second_reads));
}

#[test]
fn the_devices_break_even_chooses_between_neurons_merged_reads_and_clusters() {
    let (model, tokens) = case("tiny-turbosparse", Quant::Q8_0);
    let on = |simulate, policy| {
        let mut config = decoding(&model, 0.0, policy);
        config.flash.simulate = simulate;
        counters(&model, config, &tokens[..16])
    };
    let (quick, slow) = (device(0, 10_000), device(100_000, 1));
    let (scattered, merged) = (on(quick.clone(), "by-neuron"), on(slow.clone(), "by-neuron"));
    assert!(merged.reads < scattered.reads && merged.flash_bytes > scattered.flash_bytes);

    // A cluster that is read whole is a miss of the cluster cache's.
    let read_whole = |counters: Counters| counters.lookups - counters.hits;
    assert_eq!(read_whole(merged), 0);
    assert!(read_whole(on(slow, "default")) > read_whole(on(quick, "default")));
}

#[test]
fn a_relu_model_without_a_predictor_skips_the_neurons_whose_gate_is_zero() {
    let (model, tokens) = case("tiny-bamboo", Quant::F32);
    let seen = counters(&model, decoding(&model, 1.0, "default"), &tokens);
    assert_eq!(seen.neurons_predicted, seen.neurons_offered);
    assert!(0 < seen.neurons_fired && seen.neurons_fired < seen.open_gates);
    assert!(seen.open_gates < seen.neurons_offered * 3 / 4);
}

#[test]
fn an_observer_sees_each_row_in_each_of_its_experts() {
    let (model, tokens) = case("tiny-turbosparse-mixtral", Quant::F32);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let mut config = model.config(&model.workload(64), 0.3);
    let log = Arc::clone(&seen);
    config.observer = Some(Observer::new(move |seen| {
        assert!(
            seen.fired.iter().zip(seen.predicted).all(|(fired, predicted)| fired & !predicted == 0)
        );
        let fired: u32 = seen.fired.iter().map(|word| word.count_ones()).sum();
        log.lock().unwrap().push(((seen.layer, seen.position), u64::from(fired)));
    }));
    let fired = counters(&model, config, &tokens).neurons_fired;
    let (mut places, counts): (Vec<_>, Vec<_>) = seen.lock().unwrap().iter().copied().unzip();
    places.sort_unstable();
    let layers = 0..model.pack.manifest().architecture.layers.len();
    let twice = layers.flat_map(|layer| (0..tokens.len()).flat_map(move |at| [(layer, at); 2]));
    assert_eq!((places, counts.iter().sum()), (twice.collect(), fired));
}

#[test]
fn the_text_survives_changes_of_budget_that_empty_the_cold_segment() {
    let (model, tokens) = turbosparse();
    let task = || Task::Generate(greedy(40));
    let expected = run(&mut model.start_with(64, 1.0), &tokens[..8], task()).unwrap().tokens;
    let mut runtime = model.start(decoding(&model, 0.7, "by-neuron"));
    let (updates, _) = submit(&mut runtime, &tokens[..8], task());
    let mut shares = [0.1, 0.8, 1.0, 0.6].into_iter().cycle();
    while (0..5).all(|_| runtime.step()) {
        runtime.set_plan(decoding(&model, shares.next().unwrap(), "default").plan);
        if updates.len() % 3 == 0 {
            runtime.suspend();
            runtime.resume();
        }
    }
    assert_eq!(Outcome::collect(&updates).unwrap().tokens, expected);
}

#[test]
fn a_damaged_or_missing_bundle_fails_its_request_and_is_not_cached() {
    let (model, tokens) = turbosparse();
    let expected = score(&mut model.start_with(64, 1.0), &tokens[..8]).bits();
    let path = model.pack.path().unwrap();
    let (whole, file) =
        (fs::read(path).unwrap(), fs::File::options().write(true).open(path).unwrap());
    for (way, row) in [
        ("by-neuron", BundleRow::Down),
        ("gate-first", BundleRow::Gate),
        ("unbundled", BundleRow::Up),
    ] {
        let mut runtime = model.start(decoding(&model, 0.7, way));
        let mut attempt = || run(&mut runtime, &tokens[..8], Task::Score { from: 0 });
        let mut damaged = whole.clone();
        for cluster in model.pack.manifest().layout.clusters() {
            let bundle = cluster.bundle().unwrap();
            let starts =
                (0..cluster.neurons).map(|at| cluster.extent.offset as usize + at * bundle.bytes());
            starts.for_each(|start| damaged[start + bundle.range(row).start] ^= 1);
        }
        write_at(&file, &damaged, 0);
        assert!(matches!(attempt(), Err(Error::Damaged { .. })), "{way}");
        file.set_len(model.pack.manifest().layout.fixed.padded_end()).unwrap();
        assert!(matches!(attempt(), Err(Error::Read { .. })), "{way}");
        write_at(&file, &whole, 0);
        assert!(attempt().unwrap().bits() == expected, "{way}");
    }
}

#[test]
fn neurons_are_read_from_a_pack_inside_another_file_and_from_one_in_parts() {
    let (model, tokens) = turbosparse();
    let expected = score(&mut model.start_with(64, 1.0), &tokens[..8]).bits();
    let (bytes, file) =
        (fs::read(model.pack.path().unwrap()).unwrap(), tempfile::tempfile().unwrap());
    write_at(&file, &bytes, 4095);
    let inner = Model::new(Pack::from_file(file, 4095, bytes.len() as u64).unwrap(), None);
    let folder = tempfile::tempdir().unwrap();
    let parts = model.pack.split(folder.path().join("model.pack"), 20 << 10).unwrap();
    let split = Model::new(Pack::open(&parts[0]).unwrap(), Some(folder));
    for (model, way) in [(&inner, "by-neuron"), (&inner, "mmap"), (&split, "by-neuron")] {
        assert!(
            score(&mut model.start(decoding(model, 0.3, way)), &tokens[..8]).bits() == expected,
            "{way}"
        );
    }
}

#[test]
fn a_model_that_fits_is_whole_again_soon_after_a_suspension() {
    let (model, tokens) = turbosparse();
    let mut runtime = model.start(decoding(&model, 1.0, "by-neuron"));
    runtime.suspend();
    runtime.resume();
    score(&mut runtime, &tokens[..12]);
    // The embedding table comes back in the background.
    while runtime.fill() {}
    let refilled = score(&mut runtime, &tokens[..1]).usage.lifetime;
    assert!(refilled.reads > 0);
    assert_eq!(refilled.prefetches, model.pack.manifest().layout.clusters().count() as u64);
    assert_eq!(score(&mut runtime, &tokens[12..24]).usage.lifetime.reads, refilled.reads);
}

#[test]
fn a_policy_that_overwrites_what_it_is_told_changes_no_bit() {
    let (model, tokens) = turbosparse();
    let forget =
        |mut all: Query<&mut Firing>| all.iter_mut().for_each(|mut it| *it = Firing::default());
    let mut config = decoding(&model, 0.5, "default");
    config.policy = Policy::new("forgetful", move |app| _ = app.replace(Stage::Reading, forget));
    let expected = score(&mut model.start_with(64, 1.0), &tokens[..8]).bits();
    assert!(score(&mut model.start(config), &tokens[..8]).bits() == expected);
}
