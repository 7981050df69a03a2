//! How far the 8-bit KV cache moves a model's predictions.
//!
//! `cargo run --release --example kv_divergence -- MODEL TEXT_FILE`
//!
//! Prints the mean KL divergence from the 16-bit cache's distribution, over the second halves of
//! the text's first 8 chunks of 512 tokens.

#![expect(clippy::print_stdout, reason = "a report")]

use std::{env, error::Error, fs};

use bevy_ganglion::{Engine, KvCacheFormat, Logits};

const CHUNK: usize = 512;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, text] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: kv_divergence MODEL TEXT_FILE".into());
    };
    let engine = |format| Engine::builder(model.as_str()).context(CHUNK).kv_cache(format).build();
    let (mut exact, mut lossy) = (engine(KvCacheFormat::F16)?, engine(KvCacheFormat::Q8)?);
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
    Ok(())
}

fn log_softmax(logits: &Logits) -> impl Iterator<Item = f64> {
    let values = logits.values();
    let offset = logits.log_probability(0).unwrap_or(f64::NAN) - f64::from(values[0]);
    values.iter().map(move |&value| f64::from(value) + offset)
}
