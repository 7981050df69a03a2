//! What a JSON schema costs in decode speed: replies with it and without, in turn, of equal length.
//!
//! `cargo run --release --example grammar_cost MODEL [BUDGET] [PAIRS]`

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::time::{Duration, Instant};

use bevy_ganglion::{Completion, prelude::*};
use ganglion_benches::{Outcome, argument, builder};
use serde_json::{Value, json};

const USAGE: &str = "grammar_cost MODEL [BUDGET] [PAIRS]";
const PROMPT: &str = "Invent a character for a fantasy game. Reply in JSON, with a name, an age, a \
                      class, a story and a list of items, each with a name and a price.";
const MAX_TOKENS: usize = 128;

fn main() -> Outcome {
    let engine = builder(USAGE, argument(2, Bytes::mib(2048))?)?.context(1024).build()?;
    let grammar = Grammar::json_schema(&schema())?;
    let request = |seed| Request::user(PROMPT).sampling(Sampling::default().with_seed(seed));
    let constrained = |seed| request(seed).grammar(grammar.clone()).max_tokens(MAX_TOKENS);
    let free = |seed, tokens| request(seed).max_tokens(tokens).ignore_end(true);
    let reply = |request| -> Outcome<Completion> { Ok(engine.generate(request)?.finish()?) };

    reply(free(0, 8))?;
    let (plain, first) = (reply(free(0, 1))?, reply(constrained(0).max_tokens(1))?);
    let indexing = first.usage.prefill_time().saturating_sub(plain.usage.prefill_time());
    let start = Instant::now();
    engine.check(&constrained(0))?;
    println!("indexing tokens, once: {indexing:.1?}; checking a request: {:.1?}", start.elapsed());

    let (mut tokens, mut times, mut costs) = (0, [Duration::ZERO; 2], Vec::new());
    for seed in 1..=argument(3, 20)? {
        let with = reply(constrained(seed))?;
        if with.finish_reason == FinishReason::Stop {
            serde_json::from_str::<Value>(&with.text)?;
        }
        let without = reply(free(seed, with.tokens.len()))?;
        let pair = [with.usage.decode_time(), without.usage.decode_time()];
        tokens += with.tokens.len() - 1;
        times = [times[0] + pair[0], times[1] + pair[1]];
        costs.push(cost(pair));
    }
    costs.sort_by(f64::total_cmp);
    let median = costs.get(costs.len() / 2).ok_or(USAGE)?;
    let [with, without] = times.map(|time| tokens as f64 / time.as_secs_f64());
    println!("{tokens} tokens each: {with:.1} a second with the schema, and {without:.1} without");
    println!("cost: {:.1}% of decode speed, and {median:.1}% in the median pair", cost(times));
    Ok(())
}

/// The share of speed that is lost, in percent.
fn cost([with, without]: [Duration; 2]) -> f64 {
    100.0 * (1.0 - without.div_duration_f64(with))
}

/// A string with a `maxLength` is the dearest kind: no two of its positions have the same mask.
fn schema() -> Value {
    let object = |properties: Value| {
        let required: Vec<_> =
            properties.as_object().into_iter().flat_map(|it| it.keys()).collect();
        json!({
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": false,
        })
    };
    let item = object(json!({"name": {"type": "string"}, "price": {"type": "number"}}));
    object(json!({
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 1, "maximum": 999},
        "class": {"enum": ["warrior", "mage", "thief"]},
        "story": {"type": "string", "maxLength": 160},
        "items": {"type": "array", "items": item, "minItems": 1, "maxItems": 4},
    }))
}
