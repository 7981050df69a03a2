//! How far the 8-bit KV cache, or an accelerator, moves a model's predictions.
//!
//! `cargo run --release --example kv_divergence -- MODEL TEXT_FILE [onnx]`
//!
//! Prints the mean KL divergence from the exact distribution, over the second halves of the text's
//! first 8 chunks of 512 tokens. With `onnx` the cache has 16 bits, and ONNX Runtime is given all the
//! work that it can take.

#![expect(clippy::print_stdout, reason = "a report")]

use std::{env, error::Error, fs};

use bevy_ganglion::{Dense, Engine, KvCacheFormat, lab::Reference};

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

    let mut reference = Reference::new(&mut exact, tokens.chunks_exact(CHUNK).take(8))?;
    let quality = reference.compare(&mut lossy)?;
    println!("{:.5} nats, over {} positions", quality.kl_divergence, quality.scored_tokens);
    println!("{:.0}% of the work was accelerated", 100.0 * lossy.accelerated_share());
    lossy.notices().iter().for_each(|notice| println!("note: {notice}"));
    Ok(())
}
