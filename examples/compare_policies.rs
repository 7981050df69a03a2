//! Records one run, and replays it with each built-in eviction policy at four cache sizes, beside Belady's optimum.
//!
//! `cargo run --release --example compare_policies [MODEL]` writes `compare_policies.svg`.

use std::{error::Error, fs};

use bevy_ganglion::prelude::*;

const QUESTIONS: [&str; 3] = [
    "How does a sailing boat go upwind?",
    "Write a Python function that merges two sorted lists.",
    "You keep an inn on a mountain pass. Greet a traveller who arrives in a storm.",
];

fn main() -> Result<(), Box<dyn Error>> {
    let model = std::env::args().nth(1);
    let model = model.as_deref().unwrap_or("ibm-granite/granite-3.1-1b-a400m-instruct");
    eprintln!("Loading {model}. A hub model is downloaded the first time.");

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.npz");
    let engine = Engine::builder(model).memory(Bytes::mib(384)).record(&path).build()?;
    for question in QUESTIONS {
        engine.generate(Request::user(question).max_tokens(96))?.finish()?;
    }
    engine.finish_recording()?;

    let (recording, mut replays) = (Recording::open(&path)?, Vec::new());
    let percentages = [10, 20, 35, 50];
    println!("Hits in decoding, with {percentages:?} percent of the clusters cached:");
    for name in ["lru", "layer-lru", "frequency", "s3-fifo", "static", "default", "belady"] {
        print!("{name:10}");
        for percent in percentages {
            let cache = Bytes(recording.whole_cache().0 * percent / 100);
            let replay = recording.replay(&name.parse()?, Some(cache), &Device::default())?;
            print!("{:7.1}%", 100.0 * replay.decode_hit_rate());
            replays.push(replay);
        }
        println!();
    }
    fs::write("compare_policies.svg", Replay::plot(model, &replays))?;
    println!("Wrote compare_policies.svg");
    Ok(())
}
