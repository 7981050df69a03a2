//! What checking the weights costs in decoding, for first reads and for every read.
//!
//! `cargo run --release --example checksum_cost PACK [BUDGET] [TOKENS] [ROUNDS]`
//!
//! Every reply has a fresh engine and a prompt of one word, so that decoding makes the first reads.
//! The three ways take turns within a round, and each is compared with that round's unchecked reply.

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use bevy_ganglion::{EngineBuilder, prelude::*};
use ganglion_benches::{Outcome, argument, builder};

const USAGE: &str = "checksum_cost PACK [BUDGET] [TOKENS] [ROUNDS]";

const WAYS: [(&str, fn(EngineBuilder) -> EngineBuilder); 3] = [
    ("unchecked", EngineBuilder::skip_checksums),
    ("first reads", |default| default),
    ("every read", EngineBuilder::verify_every_read),
];

fn main() -> Outcome {
    let (budget, tokens) = (argument(2, Bytes::mib(384))?, argument(3, 64)?);
    let reply = |way: usize, seed: usize| -> Outcome<_> {
        let engine = WAYS[way].1(builder(USAGE, budget)?).build()?;
        let request = Request::raw("Once").sampling(Sampling::default().with_seed(seed as u64));
        Ok(engine.generate(request.max_tokens(tokens).ignore_end(true))?.finish()?)
    };
    // The first engine may have the machine to measure.
    reply(0, 0)?;

    println!("Tokens a second: {}", WAYS.map(|(name, _)| name).join(", "));
    let mut rounds = Vec::new();
    for round in 0..argument(4, 9)? {
        let (mut rates, mut texts) = ([0.0; WAYS.len()], Vec::new());
        for way in (round..).take(WAYS.len()).map(|turn| turn % WAYS.len()) {
            let completion = reply(way, round)?;
            rates[way] = completion.usage.decode_tokens_per_second();
            texts.push(completion.tokens);
        }
        if texts.iter().any(|text| *text != texts[0]) {
            return Err("checking the weights changed the text".into());
        }
        println!("round {}: {rates:.1?}", round + 1);
        rounds.push(rates);
    }
    for (way, (name, _)) in WAYS.iter().enumerate().skip(1) {
        let mut costs: Vec<_> = rounds.iter().map(|it| 100.0 * (1.0 - it[way] / it[0])).collect();
        costs.sort_by(f64::total_cmp);
        let quartile = |index: usize| costs.get(costs.len() * index / 4).ok_or("no round was run");
        let (low, median, high) = (quartile(1)?, quartile(2)?, quartile(3)?);
        println!("{name}: {median:.1}% slower at the median; quartiles {low:.1}% and {high:.1}%");
    }
    Ok(())
}
