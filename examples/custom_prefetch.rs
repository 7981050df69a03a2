//! A prefetcher that learns which experts of the next layer tend to follow each expert of this layer, and keeps the
//! counts in its own component. A replay compares it with the default and with no prefetching.
//!
//! `cargo run --release --example custom_prefetch [MODEL]`

use bevy_ecs::prelude::*;
use bevy_ganglion::prelude::*;

/// How often each of the next layer's experts was chosen after this cluster's was.
#[derive(Component, Default)]
struct Followers(Vec<f32>);

/// The first cluster of each expert that the last token used in the previous layer.
#[derive(Default, Resource)]
struct Leaders(Vec<Entity>);

fn learn(pass: Pass, mut leaders: ResMut<Leaders>, mut followers: Query<&mut Followers>) -> Result {
    let (layer, row) = (pass.layer(), pass.rows() - 1);
    for leader in leaders.0.drain(..).filter(|_| layer > 0) {
        let counts = &mut followers.get_mut(leader)?.into_inner().0;
        counts.resize(pass.experts(layer), 0.0);
        counts.iter_mut().for_each(|count| *count *= 0.95);
        pass.choices(row).for_each(|(expert, _)| counts[expert] += 1.0);
    }
    leaders
        .0
        .extend(pass.choices(row).flat_map(|(expert, _)| pass.clusters(layer, expert).first()));
    Ok(())
}

fn guess(
    pass: Pass,
    leaders: Res<Leaders>,
    followers: Query<&Followers>,
    mut guesses: ResMut<Guesses>,
) {
    let next = pass.layer() + 1;
    let votes = |expert: usize| -> f32 {
        let counts = leaders.0.iter().filter_map(|&leader| followers.get(leader).ok());
        counts.filter_map(|counts| counts.0.get(expert)).sum()
    };
    let mut experts: Vec<_> =
        (0..pass.experts(next)).map(|expert| (votes(expert), expert)).collect();
    experts.sort_by(|a, b| b.0.total_cmp(&a.0));
    for (_, expert) in experts.into_iter().take(pass.active(next).unwrap_or(1).div_ceil(2)) {
        guesses.extend(pass.clusters(next, expert));
    }
    guesses.defer();
}

fn followers_plugin(app: &mut App) {
    app.register_required_components::<NeuronCluster, Followers>()
        .init_resource::<Leaders>()
        .replace(Stage::Prefetch, (learn, guess).chain());
}

fn main() -> Result {
    let model = std::env::args().nth(1);
    let model = model.as_deref().unwrap_or("ibm-granite/granite-3.1-1b-a400m-instruct");
    eprintln!("Loading {model}. A hub model is downloaded the first time.");

    let followers = Policy::new("followers", followers_plugin);
    let (folder, builder) = (tempfile::tempdir()?, Engine::builder(model).memory(Bytes::mib(256)));
    let path = folder.path().join("run.npz");
    let engine = builder.policy(followers.clone()).record(&path).build()?;
    let request = Request::user("How does a sailing boat go upwind?").max_tokens(128);
    let live = engine.generate(request)?.finish()?.usage;
    engine.finish_recording()?;
    println!("Live, with followers: {:.1}% hits", 100.0 * live.cache_hit_rate());

    let phone = Device::from_ron(include_str!("../plans/oneplus-12.ron"))?;
    println!("Replayed on a simulated {phone}:");
    let recording = Recording::open(&path)?;
    for policy in ["no-prefetch".parse()?, followers, Policy::default()] {
        let replay = recording.replay(&policy, None, &phone)?;
        println!(
            "{:12} {:.1}% hits, {} prefetches, {} late, {} wasted, {:.1} tokens/s",
            policy.name(),
            100.0 * replay.decode_hit_rate(),
            replay.prefetches(),
            replay.late_prefetches(),
            replay.wasted_prefetches(),
            replay.decode_tokens_per_second(),
        );
    }
    Ok(())
}
