//! `ganglion plan`: how to run a model on a device, and what to expect of it.

use std::{path::PathBuf, slice};

use bevy_ganglion::{Bytes, MemoryUse, PlanReport};
use clap::Args;
use ganglion_model::check_distinct;
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    loading::{self, DEFAULT_MODEL, Loading},
    options::GenerationOptions,
    output::{self, mebibytes, note},
};

/// Measure this machine, and find the fastest way to run a model within a memory budget
#[derive(Args)]
#[command(
    mut_arg("plan", |arg| arg.hide(true)),
    mut_arg("policy", |arg| arg.hide(true)),
    mut_arg("device", |arg| arg.help(
        "Plan for this device profile instead of this machine. If the profile lists no cores, plan \
         for this machine's CPU with the profile's flash"
    )),
)]
pub struct Plan {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    #[arg(default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// Write the plan to this file, for use with --plan
    #[arg(short, long, value_name = "FILE.ron")]
    output: Option<PathBuf>,
    /// Write this machine's device profile to this file, for use with --device
    #[arg(long, value_name = "FILE.ron", conflicts_with = "device")]
    save_device: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: GenerationOptions,
}

impl Plan {
    /// Rejects options that contradict each other.
    pub fn check_usage(&self) -> Result {
        if self.engine.running.has_schedule() {
            let problem =
                "`plan` makes a new plan for the default policy: leave out --plan and --policy";
            return Err(Failure::Usage(problem.into()));
        }
        if let (Some(plan), Some(device)) = (&self.output, &self.save_device)
            && check_distinct(plan, slice::from_ref(device)).is_err()
        {
            let both = format!("-o and --save-device both name {}", plan.display());
            return Err(Failure::Usage(format!("{both}: give each a file of its own")));
        }
        Ok(())
    }

    pub fn execute(self) -> Result {
        let outputs = [&self.output, &self.save_device].map(Option::as_deref);
        let report = Loading::start(self.engine.apply(loading::builder(&self.model))?)?.plan()?;
        report.notices.iter().for_each(|notice| note(format_args!("note: {notice}")));
        let texts = [report.plan.as_ron(), &report.device.to_ron()];
        for (path, text) in outputs.into_iter().zip(texts) {
            path.map(|path| output::replace_file(path, |file| file.write_all(text.as_bytes())))
                .transpose()?;
        }
        if self.json { print_json(&report) } else { print_table(&report) }
    }
}

fn parts(memory: MemoryUse) -> [(&'static str, &'static str, Bytes); 7] {
    [
        ("fixed_weight_bytes", "  fixed weights", memory.fixed_weights),
        ("hot_bytes", "  hot segment", memory.hot),
        ("cold_bytes", "  cold segment", memory.cold),
        ("stream_bytes", "  read buffers", memory.stream),
        ("accelerator_bytes", "  accelerator", memory.accelerator),
        ("spare_bytes", "  spare", memory.spare),
        ("other_bytes", "  other", memory.other),
    ]
}

fn print_json(report: &PlanReport) -> Result {
    let (forecast, sticky) = (report.forecast, report.sticky_forecast);
    let mut object = json!({
        "predicted_decode_tok_s": forecast.decode_tokens_per_second,
        "bottleneck": forecast.bottleneck.to_string(),
        "predicted_cache_hit_rate": forecast.hit_rate,
        "predicted_flash_bytes_per_token": forecast.flash_bytes.round() as u64,
        "predicted_compute_s": forecast.compute_seconds,
        "predicted_flash_s": forecast.flash_seconds,
        "predicted_sticky_decode_tok_s": sticky.map(|it| it.decode_tokens_per_second),
        "predicted_sticky_flash_bytes_per_token": sticky.map(|it| it.flash_bytes.round() as u64),
        "device": report.target,
        "watched_tokens": report.watched_tokens,
        "context": report.context,
        "memory_bytes": report.plan.memory().0,
    });
    parts(report.memory).into_iter().for_each(|(key, _, bytes)| object[key] = bytes.0.into());
    output::print_json(&object)
}

fn print_table(report: &PlanReport) -> Result {
    let (forecast, memory, context) = (report.forecast, report.plan.memory(), report.context);
    let mut rows = vec![
        ("Device", report.target.clone()),
        ("Memory", format!("{memory}, with a context of up to {context} tokens")),
    ];
    let used = parts(report.memory).into_iter().filter(|&(.., bytes)| bytes > Bytes(0));
    rows.extend(used.map(|(_, label, bytes)| (label, format!("{:.1} MiB", mebibytes(bytes.0)))));
    rows.extend(report.settings.iter().cloned());
    let alone = if report.memory.accelerator > Bytes(0) { ", on the CPU alone" } else { "" };
    let (read, hits) = (mebibytes(forecast.flash_bytes as u64), 100.0 * forecast.hit_rate);
    rows.extend([
        ("Predicted decode", format!("{:.1} tokens/s{alone}", forecast.decode_tokens_per_second)),
        ("  compute", format!("{:.1} ms per token", 1e3 * forecast.compute_seconds)),
        (
            "  flash",
            format!(
                "{:.1} ms per token, to read {read:.0} MiB at a hit rate of {hits:.0}%",
                1e3 * forecast.flash_seconds
            ),
        ),
        ("Bottleneck", forecast.bottleneck.to_string()),
    ]);
    rows.extend(report.sticky_forecast.map(|it| {
        output::sticky_row(it.decode_tokens_per_second, mebibytes(it.flash_bytes as u64))
    }));
    output::print_table(&rows)
}
