//! Eight conversations together, beside the same ones in turn, in the same budget.
//!
//! `cargo run --release --example eight_at_once PACK [BUDGET] [TOKENS] [ROUNDS] [DEVICE.ron]`

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::{
    env,
    time::{Duration, Instant},
};

use bevy_ganglion::{Completion, EngineBuilder, Reply, prelude::*};
use ganglion_benches::{Outcome, argument, builder, conversations};

const USAGE: &str = "eight_at_once PACK [BUDGET] [TOKENS] [ROUNDS] [DEVICE.ron]";

fn main() -> Outcome {
    let (budget, tokens) = (argument(2, Bytes::mib(384))?, argument(3, 128)?);
    let device = env::args_os().nth(5).map(Device::load).transpose()?;
    let engine = || -> Outcome<Engine> {
        let builder = builder(USAGE, budget)?;
        Ok(device.clone().into_iter().fold(builder, EngineBuilder::simulate).build()?)
    };
    println!("In turn, then together: tokens/s with prefill; decoding; MiB read per token");
    for round in 1..=argument(4, 3)? {
        let alone = in_turn(engine()?, tokens)?;
        let batched = together(engine()?, tokens)?;
        if !alone.replies.iter().zip(&batched.replies).all(|(a, b)| a.tokens == b.tokens) {
            return Err("a conversation said something else in the batch".into());
        }
        let columns = [Run::overall, Run::decoding, Run::reading].map(|rate| {
            let (alone, batched) = (rate(&alone), rate(&batched));
            format!("{alone:9.1} {batched:7.1} ({:.2}x)", batched / alone)
        });
        println!("round {round} {}; the texts are equal", columns.concat());
    }
    Ok(())
}

struct Run {
    replies: Vec<Completion>,
    time: Duration,
    decode_time: Duration,
}

impl Run {
    fn tokens(&self) -> usize {
        self.replies.iter().map(|reply| reply.tokens.len()).sum()
    }

    fn overall(&self) -> f64 {
        self.tokens() as f64 / self.time.as_secs_f64()
    }

    fn decoding(&self) -> f64 {
        self.tokens().saturating_sub(self.replies.len()) as f64 / self.decode_time.as_secs_f64()
    }

    /// Loading and prefill included.
    fn reading(&self) -> f64 {
        let bytes = self.replies.iter().map(|reply| reply.usage.lifetime_flash_bytes()).max();
        bytes.unwrap_or(0) as f64 / f64::from(1 << 20) / self.tokens() as f64
    }
}

fn in_turn(engine: Engine, tokens: usize) -> Outcome<Run> {
    let (cast, start) = (conversations(tokens), Instant::now());
    let replies: Vec<_> =
        cast.iter().map(|it| engine.reply(it)?.finish()).collect::<Result<_, _>>()?;
    let decode_time = replies.iter().map(|reply| reply.usage.decode_time()).sum();
    Ok(Run { replies, time: start.elapsed(), decode_time })
}

/// Decoding is counted from the first token of any, so it includes what is left of the prefills.
fn together(engine: Engine, tokens: usize) -> Outcome<Run> {
    let (cast, start) = (conversations(tokens), Instant::now());
    let replies: Vec<_> = cast.iter().map(|it| engine.reply(it)).collect::<Result<_, _>>()?;
    let replies: Vec<_> = replies.into_iter().map(Reply::finish).collect::<Result<_, _>>()?;
    let time = start.elapsed();
    let first = replies.iter().map(|reply| reply.usage.prefill_time()).min().unwrap_or_default();
    Ok(Run { replies, time, decode_time: time.saturating_sub(first) })
}
