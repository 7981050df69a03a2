//! An eviction (retention) policy in one system: keep the experts that the router has recently weighted most.
//!
//! `cargo run --release --example custom_eviction [MODEL]`

use bevy_ganglion::prelude::*;

/// The factor by which an expert's heat, its score for staying cached, decays per token.
const DECAY: f64 = 0.97;

/// Runs once for each layer. The engine then evicts the coldest clusters, as far as it has to.
fn keep_the_weighty(pass: Pass, mut heats: Query<&mut Heat>) {
    let layer = pass.layer();
    for row in 0..pass.rows() {
        for expert in 0..pass.experts(layer) {
            let chosen = pass.choices(row).find(|&(chosen, _)| chosen == expert);
            for &cluster in pass.clusters(layer, expert) {
                if let Ok(mut heat) = heats.get_mut(cluster) {
                    heat.0 = DECAY * heat.0 + chosen.map_or(0.0, |(_, weight)| weight.into());
                }
            }
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args().nth(1);
    let model = model.as_deref().unwrap_or("ibm-granite/granite-3.1-1b-a400m-instruct");
    eprintln!("Loading {model}. A hub model is downloaded the first time.");

    let weighty = Policy::new("weighty", |app| {
        app.replace(Stage::Retention, keep_the_weighty);
    });
    for policy in ["lru".parse()?, weighty, Policy::default()] {
        let name = policy.name().to_owned();
        let engine = Engine::builder(model).memory(Bytes::mib(384)).policy(policy).build()?;
        let request = Request::user("How does a sailing boat go upwind?").max_tokens(96);
        let usage = engine.generate(request)?.finish()?.usage;
        let (hits, speed) = (100.0 * usage.cache_hit_rate(), usage.decode_tokens_per_second());
        println!("{name:8} {hits:.1}% hits, {speed:.1} tokens/s");
    }
    Ok(())
}
