//! The same conversations over and over, disturbed differently each time. It fails if a reply
//! changes, the budget is passed, or memory, threads or descriptors grow.
//!
//! `cargo run --release --example soak MODEL [MINUTES] [BUDGET] [SEED]`

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

mod round;
mod transcript;

use std::{
    fmt, fs,
    time::{Duration, Instant},
};

use bevy_ganglion::prelude::*;
use ganglion_benches::{Outcome, anonymous, argument, builder, mib, peak, resident, threads};
use round::Soak;

const USAGE: &str = "soak MODEL [MINUTES] [BUDGET] [SEED]";
const CONTEXT: usize = 1024;
/// Enough for a first and a last third of more than one.
const MIN_ROUNDS: usize = 6;
const REPORTS: u32 = 10;
/// What the heap may gain by where its blocks happen to lie.
const HEAP_SLACK: Bytes = Bytes::mib(1);

fn main() -> Outcome {
    let length = Duration::try_from_secs_f64(argument(2, 30.0)? * 60.0)?;
    let budget = argument(3, Bytes::mib(384))?;
    let context = builder(USAGE, budget)?.inspect()?.longest_context.min(CONTEXT);
    let builder = builder(USAGE, budget)?.context(context);
    let least = builder.inspect()?.memory.least;
    let engine = builder.build()?;
    let mut soak = Soak::new(&engine, least, argument(4, 0)?)?;
    println!("Budgets from {least} to {budget}, and a context of {context}");

    let (start, mut samples, mut next_report) = (Instant::now(), Vec::new(), Duration::ZERO);
    while start.elapsed() < length || samples.len() < MIN_ROUNDS {
        soak.round()?;
        let sample = Sample::at_rest(&engine, budget)?;
        samples.push(sample);
        if start.elapsed() >= next_report {
            let minutes = start.elapsed().as_secs_f64() / 60.0;
            println!("{minutes:5.1} min, round {:3}: {sample}", samples.len());
            next_report += length / REPORTS;
        }
    }

    let third = samples.len() / 3;
    let (first, last) = (Sample::median(&samples[..third]), Sample::median(&samples[2 * third..]));
    println!("{} rounds in {:.0?}: {}", samples.len(), start.elapsed(), soak.tally);
    println!("{} replies were compared with an earlier one, and none differed", soak.compared());
    println!("Median of the first third: {first}\nMedian of the last third:  {last}");
    println!("Peak: {} resident", mib(peak()?));
    let faults = [
        (last.anonymous.0 > first.anonymous.0 + HEAP_SLACK.0, "memory has grown"),
        (last.threads > first.threads, "there are more threads"),
        (last.descriptors > first.descriptors, "there are more descriptors"),
        (peak()? > budget, "the process has been over its budget"),
    ];
    faults.into_iter().try_for_each(|(found, fault)| if found { Err(fault.into()) } else { Ok(()) })
}

/// What the process holds between two rounds.
#[derive(Clone, Copy)]
struct Sample {
    /// With the cache as the round has left it.
    running: Bytes,
    /// With no cached weights. This and the rest are the same each time, unless something leaks.
    anonymous: Bytes,
    threads: usize,
    descriptors: usize,
}

impl Sample {
    fn at_rest(engine: &Engine, budget: Bytes) -> Outcome<Self> {
        // A new request frees the KV caches of the conversations that have been dropped.
        engine.set_memory(budget)?;
        engine.generate(Request::raw("Hello").max_tokens(2).ignore_end(true))?.finish()?;
        let running = resident()?;
        engine.suspend()?;
        let sample = Self {
            running,
            anonymous: anonymous()?,
            // The kernel starts and ends io_uring's workers as it likes.
            threads: threads()?.iter().filter(|thread| !thread.name.starts_with("iou-")).count(),
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
        };
        engine.resume()?;
        Ok(sample)
    }

    fn median(samples: &[Self]) -> Self {
        fn middle<T: Ord>(samples: &[Sample], of: fn(&Sample) -> T) -> T {
            let mut values: Vec<_> = samples.iter().map(of).collect();
            values.sort();
            values.swap_remove(samples.len() / 2)
        }
        Self {
            running: middle(samples, |it| it.running),
            anonymous: middle(samples, |it| it.anonymous),
            threads: middle(samples, |it| it.threads),
            descriptors: middle(samples, |it| it.descriptors),
        }
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { running, anonymous, threads, descriptors } = *self;
        write!(f, "{} resident, {} anonymous when suspended, ", mib(running), mib(anonymous))?;
        write!(f, "{threads} threads, {descriptors} descriptors")
    }
}
