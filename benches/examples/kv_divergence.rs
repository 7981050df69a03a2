//! How far the 8-bit KV cache, or an accelerator, moves a model's predictions.
//!
//! `cargo run --release --example kv_divergence -- MODEL TEXT_FILE [onnx]`
//!
//! Prints the mean KL divergence from the exact distribution, over the second halves of the text's
//! first 8 chunks of 512 tokens. With `onnx` the cache has 16 bits, and ONNX Runtime is given all the
//! work that it can take.

#![expect(clippy::print_stdout, reason = "a report")]

use std::{env, error::Error, fs};

use bevy_ganglion::{Dense, Engine, KvCacheFormat, Logits};

const CHUNK: usize = 512;

fn main() -> Result<(), Box<dyn Error>> {
    let builder = |model: &String| Engine::builder(model.as_str()).context(CHUNK);
    let (model, text, lossy) = match &env::args().collect::<Vec<_>>()[..] {
        [_, model, text] => {
            (builder(model), text.clone(), builder(model).kv_cache(KvCacheFormat::Q8))
        }
        [_, model, text, dense] if dense == "onnx" => {
            let all = builder(model).configure(|config| config.dense.share = Some(1.0));
            (builder(model), text.clone(), all.dense(Dense::Onnx))
        }
        _ => return Err("usage: kv_divergence MODEL TEXT_FILE [onnx]".into()),
    };
    let (mut exact, mut lossy) = (model.build()?, lossy.build()?);
    let tokens = exact.tokenizer().encode(&fs::read_to_string(text)?)?;

    let mut divergences = Vec::new();
    for chunk in tokens.chunks_exact(CHUNK).take(8) {
        for (p, q) in exact.score(chunk, CHUNK / 2)?.zip(lossy.score(chunk, CHUNK / 2)?) {
            let (p, q) = (p?, q?);
            divergences.push(
                log_softmax(&p).zip(log_softmax(&q)).map(|(p, q)| p.exp() * (p - q)).sum::<f64>(),
            );
        }
    }
    let count = divergences.len();
    println!("{:.5} nats, over {count} positions", divergences.iter().sum::<f64>() / count as f64);
    println!("{:.0}% of the work was accelerated", 100.0 * lossy.accelerated_share());
    lossy.notices().iter().for_each(|notice| println!("note: {notice}"));
    Ok(())
}

fn log_softmax(logits: &Logits) -> impl Iterator<Item = f64> {
    let values = logits.values();
    let offset = logits.log_probability(0).unwrap_or(f64::NAN) - f64::from(values[0]);
    values.iter().map(move |&value| f64::from(value) + offset)
}
