//! What checking the weights costs in decoding, for first reads and for every read.
//!
//! `cargo run --release --example checksum_cost PACK [BUDGET] [TOKENS] [ROUNDS]`
//!
//! Every reply has a fresh engine and a prompt of one word, so that decoding makes the first reads.
//! A shared machine's speed drifts by more than the cost from one reply to the next, so a round's
//! engines take turns token by token. The second is the first again, and shows the noise that is left.

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::{
    env, thread,
    time::{Duration, Instant},
};

use ganglion_benches::{OWN_MEMORY, Outcome, argument};
use ganglion_model::Pack;
use ganglion_plan::Bytes;
use ganglion_runtime::{Task, Verify};
use ganglion_tests::{Model, Setup, greedy, submit};
use ganglion_text::Sampling;

const USAGE: &str = "usage: checksum_cost PACK [BUDGET] [TOKENS] [ROUNDS]";

const WAYS: [(&str, Verify); 4] = [
    ("unchecked", Verify::Never),
    ("unchecked again", Verify::Never),
    ("first reads", Verify::FirstRead),
    ("every read", Verify::EveryRead),
];

/// Long enough for the last engine's workers to stop spinning.
const PAUSE: Duration = Duration::from_millis(3);

fn main() -> Outcome {
    let model = Model::new(Pack::open(env::args_os().nth(1).ok_or(USAGE)?)?, None);
    let (budget, tokens) = (argument(2, Bytes::mib(384))?, argument(3, 64)?);

    println!("Tokens a second: {}", WAYS.map(|(name, _)| name).join(", "));
    let mut rounds = Vec::new();
    for round in 0..argument(4, 9)? {
        let rates = decode(&model, budget, tokens, round)?;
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

/// Each way's tokens/s, after the first.
fn decode(model: &Model, budget: Bytes, tokens: usize, round: usize) -> Outcome<[f64; WAYS.len()]> {
    let (prompt, mut generation) = (model.text.encode_raw("Once")?, greedy(tokens));
    generation.sampling = Sampling::default().with_seed(round as u64);
    let mut workload = model.workload(512.max(prompt.len() + tokens));
    (workload.threads, workload.reserved) = (thread::available_parallelism()?.get(), OWN_MEMORY);
    let plan = workload.plan(budget)?;

    let mut engines = Vec::new();
    for way in (round..).take(WAYS.len()).map(|turn| turn % WAYS.len()) {
        let mut config = Setup::new(plan.clone());
        config.verify = WAYS[way].1;
        let mut runtime = model.start(config);
        let (updates, _) = submit(&mut runtime, &prompt, Task::Generate(generation.clone()));
        runtime.step();
        engines.push((way, runtime, updates));
    }
    let mut times = [Duration::ZERO; WAYS.len()];
    for _ in 1..tokens {
        for (way, runtime, _) in &mut engines {
            thread::sleep(PAUSE);
            let started = Instant::now();
            runtime.step();
            times[*way] += started.elapsed();
        }
    }
    let replies = engines.iter().map(|(.., updates)| ganglion_tests::Outcome::collect(updates));
    let replies = replies.collect::<Result<Vec<_>, _>>()?;
    if replies.iter().any(|reply| reply.tokens != replies[0].tokens) {
        return Err("checking the weights changed the text".into());
    }
    Ok(times.map(|time| (tokens - 1) as f64 / time.as_secs_f64()))
}
