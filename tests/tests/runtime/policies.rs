//! Whatever a policy does, it costs speed or gets an error.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::LazyLock,
};

use bevy_ecs::{prelude::*, schedule::ScheduleCleanupPolicy};
use ganglion_kernels::Format;
use ganglion_runtime::{
    Error, Executor, Guesses, Heat, Layer, LayerSet, Misses, NeuronCluster, Pass, Placement,
    Policy, PolicyApp, Prediction, Runtime, Stage, Task,
};
use ganglion_tests::{Expected, Model, SyntheticGguf, asset, run, score};
use proptest::prelude::*;

const TOKENS: usize = 12;

/// Models as packs and in place, some tokens, and their logits with the whole pack in memory.
static CASES: LazyLock<[(Model, Vec<u32>, Vec<u32>); 5]> = LazyLock::new(|| {
    let [granite, llama, mixed] = ["tiny-granite.gguf", "tiny-llama.gguf", "tiny-mixed.gguf"]
        .map(|name| Model::tiny(name, None));
    let large = SyntheticGguf { experts: Format::F32, neurons: 2304, alignment: 32, parts: 1 };
    [granite, llama, mixed, Model::in_place(&asset("tiny-llama.gguf")), Model::synthetic(&large)]
        .map(|model| {
            let tokens =
                Expected::read("tiny-llama/expected.safetensors").tokens[..TOKENS].to_vec();
            let bits = model.bits_of_pack(&tokens);
            (model, tokens, bits)
        })
});

fn start(model: &Model, share: f64, policy: Policy) -> Runtime {
    let mut config = model.config(&model.workload(32), share);
    config.policy = policy;
    model.start(config)
}

fn noise(of: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    of.hash(&mut hasher);
    hasher.finish()
}

/// Scores, orders, places and guesses at random, and checks that the cache keeps to its size.
fn random_policy(seed: u64) -> Policy {
    let roll = move |pass: &Pass, of: Entity| noise((seed, pass.layer(), pass.position(0), of));
    let heat = move |pass: Pass, mut clusters: Query<(Entity, &mut Heat)>| {
        for (cluster, mut heat) in &mut clusters {
            heat.0 = match seed % 4 {
                0 => f64::NEG_INFINITY,
                1 if pass.needed().any(|needed| needed == cluster) => f64::NEG_INFINITY,
                2 => [f64::NAN, -f64::NAN, f64::INFINITY, 0.0][roll(&pass, cluster) as usize % 4],
                _ => f64::from_bits(roll(&pass, cluster)),
            };
        }
    };
    let order = move |pass: Pass, mut misses: ResMut<Misses>| {
        misses.sort_by_key(|cluster| roll(&pass, cluster));
        misses.swap(0, seed as usize % 9);
    };
    let place = move |pass: Pass, mut clusters: Query<(Entity, &mut Placement)>| {
        for (cluster, mut placement) in &mut clusters {
            *placement = [Placement::Dense, Placement::Sparse][roll(&pass, cluster) as usize % 2];
        }
    };
    let guess = move |pass: Pass, all: Query<Entity>, mut guesses: ResMut<Guesses>| {
        // Any entity at all, cluster or not.
        guesses.extend(all.iter().filter(|&any| roll(&pass, any) % (1 + seed / 4 % 16) == 0));
        guesses.push(Entity::PLACEHOLDER);
        guesses.extend(pass.clusters(usize::MAX, usize::MAX));
        if roll(&pass, Entity::PLACEHOLDER) % 2 == 0 {
            guesses.defer();
        }
    };
    let audit = |pass: Pass, clusters: Query<(Entity, &NeuronCluster)>| {
        let cached = clusters.iter().filter(|&(entity, _)| pass.is_cached(entity));
        let bytes = cached.map(|(_, cluster)| cluster.bytes()).sum::<u64>();
        // A draft model apart, the cache is never empty during a step.
        assert!((1..=pass.cache_bytes()).contains(&bytes));
    };
    Policy::new("random", move |app| {
        app.replace(Stage::Retention, heat)
            .replace(Stage::ReadOrder, order)
            .replace(Stage::Placement, place)
            .replace(Stage::Prefetch, guess)
            .add_systems(Layer, audit.after(LayerSet::Merge));
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(80))]

    #[test]
    fn random_policies_give_the_same_logits(
        seed: u64,
        case in 0..CASES.len(),
        share in prop_oneof![Just(0.0), 0.0..0.9],
        max_rows in prop_oneof![Just(1), 2..=TOKENS],
        executor in prop::sample::select(&[Executor::Pool, Executor::SingleThreaded][..]),
        depth in prop_oneof![Just(1), Just(3), Just(64)],
        shuffle: Option<u64>,
        preload: bool,
        most_new_bytes in prop_oneof![Just(0), Just(usize::MAX)],
    ) {
        let (model, tokens, expected) = &CASES[case];
        let mut config = model.config(&model.workload(32), share);
        (config.policy, config.plan.tuning.prefill_chunk, config.executor) = (random_policy(seed), max_rows, executor);
        (config.plan.tuning.read_depth, config.config.flash.shuffle, config.config.preload) = (depth, shuffle, preload);
        config.most_new_bytes = most_new_bytes;
        let outcome = score(&mut model.start(config), tokens);
        prop_assert!(outcome.bits() == *expected);
        prop_assert!(outcome.usage.lifetime.evictions > 0 || share > 0.5);
    }
}

#[test]
fn a_policy_with_commands_and_a_run_condition_runs() {
    #[derive(Component)]
    struct Seen;

    let mark = |mut commands: Commands, pass: Pass| {
        pass.needed().for_each(|cluster| _ = commands.entity(cluster).insert(Seen));
    };
    let policy = Policy::new("marking", move |app| {
        app.replace(Stage::Retention, mark.run_if(|pass: Pass| pass.layer() == 1));
    });
    let (model, tokens, expected) = &CASES[0];
    let mut runtime = start(model, 0.2, policy);
    assert!(score(&mut runtime, tokens).bits() == *expected);
    let world = runtime.app_mut().world_mut();
    let mut seen = world.query_filtered::<&NeuronCluster, With<Seen>>();
    assert!(seen.iter(world).count() > 0 && seen.iter(world).all(|cluster| cluster.layer() == 1));
}

#[test]
fn a_policy_that_despawns_a_cluster_or_fails_stops_the_engine_and_is_named() {
    fn vandal(mut commands: Commands, pass: Pass) {
        pass.needed().for_each(|cluster| commands.entity(cluster).despawn());
    }
    fn quitter() -> Result {
        Err("out of ideas".into())
    }
    let (model, tokens, _) = &CASES[0];
    let stop = |policy| {
        let mut runtime = start(model, 0.2, policy);
        let stopped = catch_unwind(AssertUnwindSafe(|| score(&mut runtime, tokens)));
        *stopped.unwrap_err().downcast::<String>().unwrap()
    };
    let message = stop(Policy::new("vandal", |app| _ = app.replace(Stage::Retention, vandal)));
    assert!(message.contains("failed"), "{message}");
    let message = stop(Policy::new("quitter", |app| _ = app.replace(Stage::Prefetch, quitter)));
    assert!(message.contains("quitter` failed: out of ideas"), "{message}");
}

#[test]
fn a_queue_that_is_never_computed_is_an_error_and_not_an_answer() {
    let (model, tokens, _) = &CASES[0];
    let mut runtime = model.start_with(32, 1.0);
    let (set, only) = (LayerSet::DenseCompute, ScheduleCleanupPolicy::RemoveSystemsOnly);
    runtime.app_mut().remove_systems_in_set(Layer, set, only).unwrap();
    assert!(matches!(run(&mut runtime, tokens, Task::Score { from: 0 }), Err(Error::Policy(_))));
}

#[test]
fn a_replaced_predictor_decides_the_answer_or_is_refused() {
    let (model, tokens, expected) = &CASES[0];
    let predict = |keep: usize, shift: usize| {
        let system = move |pass: Pass, mut prediction: ResMut<Prediction>| {
            for row in 0..pass.rows() {
                let scores = pass.router_scores(row).unwrap();
                assert_eq!(pass.token(row), Some(tokens[pass.position(row).unwrap().1]));
                assert!(pass.router_input(row).unwrap().len() > scores.len());
                for (rank, (expert, weight)) in pass.choices(row).take(keep).enumerate() {
                    assert_eq!(
                        scores.iter().filter(|&&score| score > scores[expert]).count(),
                        rank
                    );
                    prediction.choose(row, expert + shift, weight);
                }
            }
        };
        let policy = Policy::new("top", move |app| _ = app.replace(Stage::Predict, system));
        run(&mut start(model, 0.2, policy), tokens, Task::Score { from: 0 })
    };
    assert!(predict(usize::MAX, 0).unwrap().bits() == *expected);
    assert!(predict(1, 0).unwrap().bits() != *expected);
    assert!(predict(1, 1000).unwrap_err().to_string().contains("the predictor chose experts"));
}

#[test]
fn a_policy_that_needs_the_future_or_has_no_such_name_is_refused() {
    let (model, ..) = &CASES[0];
    let mut config = model.config(&model.workload(32), 0.2);
    config.policy = "Belady".parse().unwrap();
    let refused = model.try_start(None, config);
    assert!(matches!(refused, Err(Error::OfflinePolicy(_))));
    let unknown = "lru+fifo".parse::<Policy>().unwrap_err().to_string();
    assert!(unknown.contains("\"fifo\"") && unknown.contains("s3-fifo"), "{unknown}");
}

#[test]
fn the_manual_shows_the_real_graph() {
    let diagram = CASES[0].0.start_with(32, 0.2).layer_diagram().unwrap();
    let manual = fs::read_to_string(asset("../docs/architecture.md")).unwrap().replace('\r', "");
    assert!(manual.contains(&format!("```mermaid\n{diagram}```")), "it should have:\n{diagram}");
}
