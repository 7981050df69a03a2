//! A usual prompt, reply and queue beside ones ten times as long: how time and memory grow, and how
//! the work does.
//!
//! `cargo run --release --example scaling MODEL [BUDGET] [TINY_REQUESTS]`
//!
//! Memory is the peak over what the loaded engine holds, so give a budget that the model fits in
//! with room to spare. In a smaller one the cache gives way, and nothing grows.

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::time::{Duration, Instant};

use bevy_ganglion::prelude::*;
use ganglion_benches::{Dice, Outcome, argument, builder, peak, reset_peak, resident};
use ganglion_model::{Architecture, LayerSpec, Pack};

const USAGE: &str = "scaling MODEL [BUDGET] [TINY_REQUESTS]";
const FACTOR: usize = 10;
const CONTEXT: usize = 4096;

/// Requests that are all sent at once. Lengths are in tokens.
#[derive(Clone, Copy)]
struct Load {
    requests: usize,
    prompt: usize,
    reply: usize,
}

fn main() -> Outcome {
    let (budget, tiny) = (argument(2, Bytes::mib(2048))?, argument(3, 400)?);
    // This converts the model, if that has yet to be done.
    drop(builder(USAGE, budget)?.build()?);
    let pack = Pack::open(builder(USAGE, budget)?.inspect()?.pack.ok_or("the model has no pack")?)?;
    let model = &pack.manifest().architecture;
    let context = model.context.min(CONTEXT);
    let usual = context / (FACTOR + 1);
    let cases: [(&str, &dyn Fn(usize) -> Load); 4] = [
        ("Prompt", &|times| Load { requests: 1, prompt: usual * times, reply: 1 }),
        ("Reply", &|times| Load { requests: 1, prompt: 1, reply: usual / 2 * times }),
        ("Queue", &|times| Load { requests: 16 * times, prompt: 32, reply: 16 }),
        ("Queue of tiny requests", &|times| Load { requests: tiny * times, prompt: 1, reply: 1 }),
    ];

    println!("| Ten times the | From: requests × (prompt + reply) | Work | Time | Memory |");
    println!("|---|---|---|---|---|");
    for (name, load) in cases {
        let mut figures = Vec::new();
        for load in [load(1), load(FACTOR)] {
            let engine = builder(USAGE, budget)?.context(context).preload().build()?;
            let (time, memory) = load.run(&engine, model.vocab)?;
            figures.push([load.work(model), time.as_secs_f64(), memory.0 as f64]);
        }
        let [work, time, memory] = [0, 1, 2].map(|figure| figures[1][figure] / figures[0][figure]);
        let Load { requests, prompt, reply } = load(1);
        println!(
            "| {name} | {requests} × ({prompt} + {reply}) | {work:.1}× | {time:.1}× | {memory:.1}× |"
        );
    }
    Ok(())
}

impl Load {
    /// Prompts are random tokens, so that they share next to nothing.
    fn run(self, engine: &Engine, vocab: usize) -> Outcome<(Duration, Bytes)> {
        let mut dice = Dice::new(0);
        let mut request = |prompt, reply| {
            let tokens: Vec<_> = (0..prompt).map(|_| dice.below(vocab / 2) as u32).collect();
            engine.generate(Request::tokens(tokens).max_tokens(reply).ignore_end(true))
        };
        // The first reply builds the schedules and faults the code in.
        request(1, 2)?.finish()?;
        reset_peak()?;
        let (before, start) = (resident()?, Instant::now());
        let replies = (0..self.requests).map(|_| request(self.prompt, self.reply));
        for reply in replies.collect::<Result<Vec<_>, _>>()? {
            if reply.finish()?.tokens.len() != self.reply {
                return Err("a reply was cut short".into());
            }
        }
        Ok((start.elapsed(), Bytes(peak()?.0.saturating_sub(before.0))))
    }

    /// In multiplications: each position's with the weights, and with the positions before it.
    fn work(self, model: &Architecture) -> f64 {
        let (hidden, positions) = (model.hidden, self.prompt + self.reply - 1);
        let layer = |LayerSpec { mixer, ffn, .. }: &LayerSpec| {
            let width = mixer.width(hidden);
            let (keys, pairs) = mixer.attention().map_or((width, 0), |attention| {
                let seen = |position: usize| position.min(attention.window.unwrap_or(position));
                (attention.kv_heads * attention.head_dim, (1..=positions).map(seen).sum())
            });
            let neurons = ffn.neurons * ffn.routing.map_or(1, |routing| routing.active);
            positions * hidden * (2 * width + 2 * keys + 3 * neurons) + 2 * width * pairs
        };
        let each =
            model.layers.iter().map(layer).sum::<usize>() + self.reply * hidden * model.vocab;
        self.requests as f64 * each as f64
    }
}
