//! Runs the engine on a written pack, with half of its FFN cached, and says what it saw.

use std::{
    collections::HashSet,
    fmt,
    path::Path,
    sync::{Arc, Mutex},
};

use bevy_ganglion::{Observer, Reading, prelude::*};
use ganglion_benches::Outcome;
use ganglion_model::Pack;

use crate::{
    shape::Shape,
    tally::{Tally, line, percent},
};

/// The first warms the cache, and is not counted. Each ends in a word of its own, so that no reply
/// can repeat another.
const PROMPTS: [&str; 5] = [
    "Tell me a story about a river",
    "Explain how a bank earns money",
    "Write a Python function that sorts a list",
    "Multiply 17 by 23, and check the result",
    "You are an innkeeper, and a traveller arrives at night",
];
/// Room for a prompt and its reply. The cache would borrow any more than that.
const CONTEXT: usize = 192;
const UNPOISONED: &str = "counting does not panic";

pub struct Report {
    pub tally: Tally,
    /// All that was generated, in the warm-up too.
    pub tokens: Vec<u32>,
    budget: Bytes,
    /// The share of the FFN that the budget has room for.
    cached: f64,
    /// By reply.
    misses: Vec<f64>,
}

/// Decodes `reply_tokens` greedily after each of a few prompts.
pub fn measure(path: &Path, shape: Shape, reply_tokens: usize) -> Outcome<Report> {
    let ffn: u64 = Pack::open(path)?.manifest().layout.clusters().map(|c| c.extent.len).sum();
    let builder = Engine::builder(path).context(CONTEXT).no_drafts();
    let needs = builder.inspect()?.memory;
    let uncached = needs.pinned.0 - needs.streaming.0;
    let budget = Bytes(uncached + ffn / 2).min(Budget::Auto.resolve()?).max(needs.pinned);

    let tally = Arc::new(Mutex::new(Tally::new(shape)));
    let shared = Arc::clone(&tally);
    let observer = Observer::new(move |seen| shared.lock().expect(UNPOISONED).add(&seen));
    let engine = builder.memory(budget).policy(read_by_neuron()).observe(observer).build()?;

    let (mut tokens, mut misses) = (Vec::new(), Vec::new());
    for (index, prompt) in PROMPTS.into_iter().enumerate() {
        let prompt = engine.tokenizer().encode(prompt)?;
        if index > 0 {
            tally.lock().expect(UNPOISONED).start_reply(prompt.len());
        }
        let request = Request::tokens(prompt).sampling(Sampling::greedy()).ignore_end(true);
        let reply = engine.generate(request.max_tokens(reply_tokens))?.finish()?;
        tokens.extend(reply.tokens);
        if index > 0 {
            misses.push(1.0 - reply.usage.cache_hit_rate());
        }
    }
    let tally = tally.lock().expect(UNPOISONED).clone();
    Ok(Report { tally, tokens, budget, cached: (budget.0 - uncached) as f64 / ffn as f64, misses })
}

/// The default policy may find it quicker to read a whole cluster, whose neurons the cache then
/// does not keep. The misses would depend on the disk as well as the model.
fn read_by_neuron() -> Policy {
    Policy::new("by-neuron", |app| {
        app.replace(Stage::Reading, |mut readings: Query<&mut Reading>| {
            readings.iter_mut().for_each(|mut reading| *reading = Reading::Bundles);
        });
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tally, tokens, budget, cached, misses } = self;
        let distinct = HashSet::<_>::from_iter(tokens).len();
        line(f, "distinct tokens generated", format!("{distinct} of {}", tokens.len()))?;
        tally.fmt(f)?;
        line(
            f,
            "FFN cached",
            format!("{}, in a budget of {} MiB", percent(*cached), budget.0 >> 20),
        )?;
        let mean = percent(misses.iter().sum::<f64>() / misses.len() as f64);
        let each: Vec<_> = misses.iter().copied().map(percent).collect();
        line(f, "cache misses, by neuron", format!("{mean}, by reply {}", each.join(", ")))
    }
}
