//! An eviction policy for single neurons in one system. A replay compares it with the default and Belady's optimum.
//!
//! `cargo run --release --example neuron_eviction MODEL MEMORY`, for a model with a predictor.

use bevy_ganglion::{EngineBuilder, Result, prelude::*};

/// How many slots are looked at for each eviction.
const SAMPLES: usize = 8;

/// Runs once for each layer. It samples a few slots, and evicts the neuron with the lowest ratio of
/// hits to idle time.
fn evict_the_rarest(mut neurons: Single<&mut NeuronCache>, mut next: Local<usize>) {
    neurons.update_hits(|hits| hits + 1.0);
    while neurons.shortfall() > 0 {
        let worth = |slot| (neurons.heat(slot) + 1.0) / neurons.idle(slot) as f32;
        let samples = (*next..*next + SAMPLES).map(|slot| slot % neurons.slots());
        let rarest = samples.min_by(|&a, &b| worth(a).total_cmp(&worth(b)));
        *next = (*next + SAMPLES) % neurons.slots();
        // Evicting a neuron that this layer needs has no effect, so the loop then tries the next samples.
        neurons.evict(rarest.unwrap_or(0));
    }
}

/// The hit rate of a run under that policy, and then those of its replays.
pub fn compare(builder: EngineBuilder, path: &std::path::Path) -> Result<Vec<(String, f64)>> {
    let rarest = Policy::new("rarest", |app| {
        app.replace(Stage::NeuronRetention, evict_the_rarest);
    });
    let engine = builder.policy(rarest.clone()).record(path).build()?;
    let request = Request::user("How does a sailing boat go upwind?").max_tokens(64);
    let usage = engine.generate(request.sampling(Sampling::greedy()))?.finish()?.usage;
    engine.finish_recording()?;

    let (recording, mut rates) = (Recording::open(path)?, Vec::new());
    rates.push(("the run".to_owned(), usage.cache_hit_rate()));
    for policy in [rarest, Policy::default(), "belady".parse().expect("it is built in")] {
        let replay = recording.replay(&policy, None, &Device::default())?;
        rates.push((policy.name().to_owned(), replay.decode_hit_rate()));
    }
    Ok(rates)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, model, memory] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a model with a predictor, and a budget such as 3GiB".into());
    };
    let builder = Engine::builder(model.as_str()).memory(memory.parse::<Budget>()?);
    for (name, rate) in compare(builder, &tempfile::tempdir()?.path().join("run.npz"))? {
        println!("{name:8} {:.2}% hits", 100.0 * rate);
    }
    Ok(())
}
