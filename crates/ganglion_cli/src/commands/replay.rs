//! `ganglion replay`: simulates cache policies on a recording, and compares them with the optimum.

use std::{path::PathBuf, str::FromStr};

use bevy_ganglion::{Bytes, Device, Policy, Recording, Replay as Outcome};
use clap::Args;
use serde_json::{Value, json};

use crate::{
    failure::{Failure, Result},
    output::{self, mebibytes, note},
};

const OPTIMUM: &str = "belady";
const USUAL_POLICIES: [&str; 7] =
    ["lru", "layer-lru", "frequency", "s3-fifo", "static", "default", OPTIMUM];
const USUAL_PERCENTAGES: [f64; 5] = [5.0, 10.0, 15.0, 20.0, 25.0];

/// Simulate weight cache policies on a recorded run, without the model
#[derive(Args)]
pub struct Replay {
    /// A recording written by --record, or an expert routing trace in CSV
    #[arg(value_name = "FILE")]
    recording: PathBuf,
    /// Cache size to simulate: a size such as 4000MiB, a percentage of all the clusters such as
    /// 10%, or `recorded` for the sizes in the recording. Can be repeated [default: recorded, or 5%
    /// to 25% for a CSV trace]
    #[arg(long, value_name = "SIZE")]
    cache: Vec<CacheSize>,
    /// Policy to simulate: any that `run` accepts, or belady, the offline optimum. Can be repeated
    /// [default: every eviction policy]
    #[arg(long, value_name = "NAME")]
    policy: Vec<Policy>,
    /// Device profile from which to simulate stall time and tokens/s
    #[arg(long, value_name = "FILE.ron")]
    device: Option<PathBuf>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Plot hit rate against cache size to an SVG file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy)]
enum CacheSize {
    RecordOptions,
    Percent(f64),
    Fixed(Bytes),
}

impl FromStr for CacheSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix('%').map(|number| number.trim().parse()) {
            Some(Ok(percent)) if percent > 0.0 && percent <= 100.0 => Ok(Self::Percent(percent)),
            Some(_) => Err("give a percentage above 0% and up to 100%, such as 12.5%".into()),
            None if text.trim().eq_ignore_ascii_case("recorded") => Ok(Self::RecordOptions),
            None => text.parse::<Bytes>().map(Self::Fixed).map_err(|error| error.to_string()),
        }
    }
}

impl Replay {
    pub fn execute(self) -> Result {
        let device = self.device.as_ref().map(Device::load).transpose()?;
        let (recording, clock) =
            (Recording::open(&self.recording)?, device.clone().unwrap_or_default());
        let (policies, asked) = self.policies()?;

        let (mut outcomes, mut records) = (Vec::new(), Vec::new());
        for cache in self.caches(&recording) {
            for (index, policy) in policies.iter().enumerate() {
                let outcome = recording.replay(policy, cache, &clock);
                let outcome =
                    outcome.map_err(|error| Failure::in_file(self.recording.display(), error))?;
                records.extend((index < asked).then(|| record(&outcome, device.is_some())));
                outcomes.push(outcome);
            }
        }
        if let Some(path) = &self.plot {
            let plot = Outcome::plot(recording.model(), &outcomes);
            output::replace_file(path, |file| file.write_all(plot.as_bytes()))?;
        }
        if device.is_some() || outcomes.iter().any(|outcome| outcome.prefetches() > 0) {
            note(format_args!("note: times and late prefetches are simulated: {clock}"));
        }
        match (self.json, self.csv) {
            (true, _) => output::print_json(&records),
            (_, true) => print_csv(&records),
            _ => print_table(&outcomes, device.is_some()),
        }
    }

    /// The policies to run, and how many of them were requested. Tables and plots always add the
    /// optimum.
    fn policies(&self) -> Result<(Vec<Policy>, usize)> {
        let parse = |name: &str| name.parse().map_err(|error| Failure::Usage(format!("{error}")));
        let mut policies = self.policy.clone();
        if policies.is_empty() {
            policies = USUAL_POLICIES.into_iter().map(parse).collect::<Result<_>>()?;
        }
        let (asked, is_seen) = (policies.len(), self.plot.is_some() || !(self.json || self.csv));
        if is_seen && policies.iter().all(|policy| policy.name() != OPTIMUM) {
            policies.push(parse(OPTIMUM)?);
        }
        Ok((policies, asked))
    }

    fn caches(&self, recording: &Recording) -> Vec<Option<Bytes>> {
        let sizes = match (self.cache.is_empty(), recording.has_cache_sizes()) {
            (false, _) => &self.cache[..],
            (true, true) => &[CacheSize::RecordOptions],
            (true, false) => &USUAL_PERCENTAGES.map(CacheSize::Percent),
        };
        let whole = recording.whole_cache().0 as f64;
        let bytes = |size: &CacheSize| match *size {
            CacheSize::RecordOptions => None,
            CacheSize::Percent(percent) => Some(Bytes((whole * percent / 100.0) as u64)),
            CacheSize::Fixed(bytes) => Some(bytes),
        };
        sizes.iter().map(bytes).collect()
    }
}

fn record(outcome: &Outcome, timed: bool) -> Value {
    json!({
        "policy": outcome.policy(),
        "cache_bytes": outcome.cache().0,
        "hit_rate": outcome.hit_rate(),
        "decode_hit_rate": outcome.decode_hit_rate(),
        "decode_misses": outcome.decode_misses(),
        "decode_tokens": outcome.decode_tokens(),
        "flash_bytes": outcome.flash_bytes(),
        "decode_flash_bytes": outcome.decode_flash_bytes(),
        "prefetches": outcome.prefetches(),
        "late_prefetches": outcome.late_prefetches(),
        "wasted_prefetches": outcome.wasted_prefetches(),
        "decode_stall_s": timed.then(|| outcome.decode_stall().as_secs_f64()),
        "decode_tok_s": timed.then(|| outcome.decode_tokens_per_second()),
    })
}

/// Nothing needs quotes, since the only text is the names of built-in policies.
fn print_csv(records: &[Value]) -> Result {
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        number => number.to_string(),
    };
    let records = || records.iter().filter_map(Value::as_object);
    let header = records().take(1).map(|record| record.keys().cloned().collect::<Vec<_>>());
    let mut lines = header.chain(records().map(|record| record.values().map(cell).collect()));
    lines.try_for_each(|cells| output::print(format_args!("{}\n", cells.join(","))))
}

fn print_table(outcomes: &[Outcome], timed: bool) -> Result {
    let header = [
        "Policy",
        "Cache, MiB",
        "Hit rate",
        "In decode",
        "Read, MiB",
        "Per token",
        "Prefetches",
        "Late",
        "Wasted",
        "Stall per token, ms",
        "Tokens/s",
    ];
    let mut rows = vec![header.map(String::from).to_vec()];
    for outcome in outcomes {
        let tokens = outcome.decode_tokens().max(1) as f64;
        rows.push(vec![
            outcome.policy().into(),
            format!("{:.0}", mebibytes(outcome.cache().0)),
            format!("{:.1}%", 100.0 * outcome.hit_rate()),
            match outcome.decode_tokens() {
                0 => "-".into(),
                _ => format!("{:.1}%", 100.0 * outcome.decode_hit_rate()),
            },
            format!("{:.0}", mebibytes(outcome.flash_bytes())),
            format!("{:.1}", mebibytes(outcome.decode_flash_bytes()) / tokens),
            outcome.prefetches().to_string(),
            outcome.late_prefetches().to_string(),
            outcome.wasted_prefetches().to_string(),
            format!("{:.1}", 1e3 * outcome.decode_stall().as_secs_f64() / tokens),
            format!("{:.1}", outcome.decode_tokens_per_second()),
        ]);
    }
    rows.iter_mut().for_each(|row| row.truncate(header.len() - if timed { 0 } else { 2 }));
    output::print_columns(&rows)
}
