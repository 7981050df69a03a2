//! Runs a workload several times, and computes confidence intervals for its figures.

use bevy_ganglion::{Engine, Message, Request, Sampling, Usage};
use serde::Serialize;

use super::{report::ratio, workload::Case};
use crate::{
    failure::{Failure, Result},
    output::{self, mebibytes},
};

/// The usage of each reply of each case.
pub type Round = Vec<Vec<Usage>>;

/// Runs the cases one after another, greedily. `max_tokens` applies to cases that set no limit of
/// their own.
pub fn run(engine: &Engine, cases: &[Case], max_tokens: usize) -> Result<Round> {
    let converse = |case: &Case| {
        let (mut chat, mut usages) = (case.chat.clone(), Vec::new());
        let mut follow_ups = case.follow_ups.iter();
        loop {
            let request = Request::chat(chat.clone()).sampling(Sampling::greedy());
            let reply = engine.generate(request.max_tokens(case.max_tokens.unwrap_or(max_tokens)));
            let reply = reply.and_then(|reply| reply.finish());
            let reply = reply
                .map_err(|error| Failure::in_file(format!("conversation {}", case.name), error))?;
            usages.push(reply.usage);
            let Some(next) = follow_ups.next() else { return Ok(usages) };
            chat.messages.extend([reply.turn(), Message::user(next)]);
        }
    };
    cases.iter().map(converse).collect()
}

/// The figures of one conversation, or of all.
#[derive(Serialize)]
pub struct Summary {
    name: String,
    prefill_tok_s: Estimate,
    decode_tok_s: Estimate,
    flash_mib_per_token: Estimate,
    cache_hit_rate: Estimate,
}

impl Summary {
    /// Summarises `rounds`, each of which holds the usage of the replies to include.
    pub fn new(name: &str, rounds: &[Vec<Usage>]) -> Self {
        let estimate = |part: fn(&Usage) -> f64, whole: fn(&Usage) -> f64| {
            let of =
                |all: &Vec<Usage>| ratio(all.iter().map(part).sum(), all.iter().map(whole).sum());
            Estimate::of(&rounds.iter().map(of).collect::<Vec<_>>())
        };
        fn decoded(usage: &Usage) -> f64 {
            usage.generated_tokens().saturating_sub(1) as f64
        }
        Self {
            name: name.into(),
            prefill_tok_s: estimate(
                |usage| (usage.prompt_tokens() - usage.reused_tokens()) as f64,
                |usage| usage.prefill_time().as_secs_f64(),
            ),
            decode_tok_s: estimate(decoded, |usage| usage.decode_time().as_secs_f64()),
            flash_mib_per_token: estimate(|usage| mebibytes(usage.decode_flash_bytes()), decoded),
            cache_hit_rate: estimate(|usage| usage.cache_hit_rate() * decoded(usage), decoded),
        }
    }

    pub fn print_table(all: &[Self]) -> Result {
        let header =
            ["Conversation", "Prefill, tokens/s", "Decode, tokens/s", "MiB/token", "Hit rate, %"];
        let row = |summary: &Self| {
            vec![
                summary.name.escape_debug().to_string(),
                summary.prefill_tok_s.cell(1.0),
                summary.decode_tok_s.cell(1.0),
                summary.flash_mib_per_token.cell(1.0),
                summary.cache_hit_rate.cell(100.0),
            ]
        };
        let rows = [header.map(String::from).to_vec()].into_iter().chain(all.iter().map(row));
        output::print_columns(&rows.collect::<Vec<_>>())
    }
}

/// A mean, and half the width of its 95% confidence interval. One sample has none.
#[derive(Serialize)]
struct Estimate {
    mean: f64,
    ci95: Option<f64>,
}

impl Estimate {
    fn of(samples: &[f64]) -> Self {
        let count = samples.len() as f64;
        let mean = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        let error = || (squares / (count - 1.0) / count).sqrt();
        Self { mean, ci95: (samples.len() > 1).then(|| student_975(samples.len() - 1) * error()) }
    }

    fn cell(&self, scale: f64) -> String {
        let margin = self.ci95.map(|margin| format!(" ± {:.1}", scale * margin));
        format!("{:.1}{}", scale * self.mean, margin.unwrap_or_default())
    }
}

/// The 97.5th percentile of Student's t. Past the table it is a series in `1 / freedom`.
fn student_975(freedom: usize) -> f64 {
    let table = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262];
    let inverse = 1.0 / freedom as f64;
    let series = 1.96 + inverse * (2.3723 + inverse * (2.8225 + inverse * 2.556));
    table.get(freedom - 1).copied().unwrap_or(series)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_follow_students_t() {
        // A standard error of 1, and then the percentiles in any table of the distribution.
        assert!((Estimate::of(&[9.0, 11.0]).ci95.unwrap() - 12.706).abs() < 1e-9);
        assert!(Estimate::of(&[9.0]).ci95.is_none());
        for (freedom, percentile) in [(10, 2.228), (20, 2.086), (120, 1.980)] {
            assert!((student_975(freedom) - percentile).abs() < 1e-3);
        }
    }
}
