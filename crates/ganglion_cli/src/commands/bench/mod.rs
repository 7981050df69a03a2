//! `ganglion bench`: a model's speed on this device, beside what the hardware could deliver.

mod limits;
mod report;
mod rounds;
mod workload;

use std::{
    num::NonZero,
    path::{Path, PathBuf},
    time::Duration,
};

use bevy_ganglion::{Engine, EngineBuilder, PreparedEngine, Request, Routing, Sampling, Usage};
use clap::{Args, builder::RangedU64ValueParser};
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    input::TextInput,
    loading::{self, DEFAULT_MODEL, Loading},
    options::{GenerationOptions, RecordOptions},
    output::{self, mebibytes, note},
    process,
};
use report::{GpuReport, Latency, Report, ratio};
use rounds::Summary;

const PROMPT: &str = include_str!("prompt.txt");
const PROMPT_TOKENS: usize = 128;
/// A buffer below this may lie largely in the CPU's cache.
const TRUSTED_BUFFER_BYTES: usize = 128 << 20;

/// Benchmark prefill and decode, and compare them with this machine's memory and flash bandwidth
#[derive(Args)]
pub struct Bench {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    #[arg(default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// Prompt length in tokens. The prompt is truncated or repeated to fit [default: 128, or the
    /// length of --prompt-file]
    #[arg(long, value_name = "N")]
    prefill: Option<NonZero<usize>>,
    /// Number of tokens to generate
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(2..))]
    max_tokens: usize,
    /// Text file to use as the prompt [default: a built-in text]
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// Benchmark the conversations in this JSON Lines file, instead of a single prompt
    #[arg(long, value_name = "FILE.jsonl", conflicts_with_all = ["prefill", "prompt_file"])]
    workload: Option<PathBuf>,
    /// Number of times to run the workload, each in a new engine
    #[arg(long, value_name = "N", default_value = "3", requires = "workload")]
    repeat: NonZero<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    recorded: RecordOptions,
    #[command(flatten)]
    engine: GenerationOptions,
}

impl Bench {
    pub fn execute(self) -> Result {
        self.workload.as_ref().map_or_else(|| self.time_prompt(), |path| self.time_workload(path))
    }

    fn builder(&self) -> Result<EngineBuilder> {
        self.engine.apply(loading::builder(&self.model).preload().no_drafts())
    }

    fn time_workload(&self, path: &Path) -> Result {
        let (cases, mut rounds) = (workload::read(path)?, Vec::new());
        // Recording slows the engine, so it gets an untimed round of its own.
        if self.recorded.record.is_some() {
            let engine = Loading::start(self.recorded.apply(self.builder()?))?.finish()?;
            rounds::run(&engine, &cases, self.max_tokens)?;
            engine.finish_recording()?;
        }
        for _ in 0..self.repeat.get() {
            let engine = Loading::start(self.builder()?)?.finish()?;
            rounds.push(rounds::run(&engine, &cases, self.max_tokens)?);
        }
        output::note_slow_reads(rounds.iter().flatten().flatten().map(Usage::slow_reads).sum());

        let all =
            Summary::new("all", &rounds.iter().map(|round| round.concat()).collect::<Vec<_>>());
        let of_case =
            |index: usize| rounds.iter().map(|round| round[index].clone()).collect::<Vec<_>>();
        let mut each: Vec<_> = cases
            .iter()
            .enumerate()
            .map(|(index, case)| Summary::new(&case.name, &of_case(index)))
            .collect();
        if self.json {
            return output::print_json(
                &json!({"rounds": rounds.len(), "all": all, "conversations": each}),
            );
        }
        each.push(all);
        note(format_args!("Means of {} rounds, with 95% confidence intervals:", rounds.len()));
        Summary::print_table(&each)
    }

    fn time_prompt(&self) -> Result {
        let loading = Loading::start(self.recorded.apply(self.builder()?))?;
        let request = self.request(&loading.engine)?;
        let loading = loading.convert()?;
        let (threads, budget) = (loading.engine.threads(), loading.engine.memory());
        let file = loading.engine.weights_path().unwrap_or(&self.model).to_owned();

        let dram_limit = measure_memory(&loading.engine)?;
        let flash_before = measure_flash(&file)?;
        process::reset_peak();
        let engine = loading.finish()?;
        let (usage, latencies) = generate(&engine, request.clone())?;
        let gpu = GpuReport::of(&engine);
        drop(engine);
        let peak_rss_bytes = process::peak_resident();
        let flash_after = measure_flash(&file)?;
        let sticky = if usage.decode_flash_bytes() > 0 { self.try_sticky(request)? } else { None };
        let steps = latencies.len() as f64;
        let mib_per_token = |usage: Usage| ratio(mebibytes(usage.decode_flash_bytes()), steps);

        let rate = |bytes: u64| ratio(bytes as f64 / 1e9, usage.decode_time().as_secs_f64());
        let (dram, flash) = (rate(usage.decode_weight_bytes()), rate(usage.decode_flash_bytes()));
        let report = Report {
            kernels: self.engine.running.kernels()?.name(),
            threads,
            memory_bytes: budget.0,
            peak_rss_bytes,
            prefill_tokens: usage.prompt_tokens(),
            prefill_tok_s: usage.prefill_tokens_per_second(),
            decode_tokens: usage.generated_tokens(),
            decode_tok_s: usage.decode_tokens_per_second(),
            dram_gb_s: dram,
            dram_limit_gb_s: dram_limit,
            dram_share: ratio(dram, dram_limit),
            flash_gb_s: flash,
            flash_limit_before_gb_s: flash_before,
            flash_limit_after_gb_s: flash_after,
            flash_share: ratio(flash, flash_before.midpoint(flash_after)),
            flash_mib_per_token: mib_per_token(usage),
            cache_hit_rate: usage.cache_hit_rate(),
            drafted_tokens: usage.drafted_tokens(),
            accepted_tokens: usage.accepted_tokens(),
            sticky_decode_tok_s: sticky.map(|usage| usage.decode_tokens_per_second()),
            sticky_flash_mib_per_token: sticky.map(mib_per_token),
            latency: Latency::of(latencies),
            gpu,
        };
        if self.json { output::print_json(&report) } else { report.print_table() }
    }

    /// Runs `request` with sticky routing, if the model has experts and the budget room for it.
    fn try_sticky(&self, request: Request) -> Result<Option<Usage>> {
        let builder = self.builder()?.routing(Routing::STICKY);
        let has_experts = builder.inspect().is_ok_and(|info| info.experts > 1);
        if self.engine.running.routing()? != Routing::Exact || !has_experts {
            return Ok(None);
        }
        process::release_heap();
        let has_room = |Loading { engine, .. }: &Loading| {
            engine.check(&request).is_ok_and(|len| len + self.max_tokens <= engine.context())
        };
        let Some(loading) = Loading::start(builder).ok().filter(has_room) else { return Ok(None) };
        Ok(Some(generate(&loading.convert()?.engine.load()?, request)?.0))
    }

    /// A greedy request that ignores end tokens, so that it always reaches its full length.
    fn request(&self, engine: &PreparedEngine) -> Result<Request> {
        let (text, usual_len) = match &self.prompt_file {
            Some(path) => (TextInput::open(path)?.prose()?, None),
            None => (PROMPT.trim_end().to_owned(), Some(PROMPT_TOKENS)),
        };
        let tokens = engine.tokenizer().encode(&text)?;
        let len = self.prefill.map(NonZero::get).or(usual_len).unwrap_or(tokens.len());
        let (reply, context) = (self.max_tokens, engine.context());
        if len.saturating_add(reply) > context {
            return Err(Failure::Error(format!(
                "a prompt of {len} tokens and a reply of {reply} do not fit a context of \
                 {context}: lower --prefill or -n, or raise --ctx or --memory"
            )));
        }
        let request = Request::tokens(tokens.into_iter().cycle().take(len).collect::<Vec<_>>());
        engine.check(&request)?;
        Ok(request.sampling(Sampling::greedy()).max_tokens(reply).ignore_end(true))
    }
}

/// Returns the usage, and the latency of each token after the first.
fn generate(engine: &Engine, request: Request) -> Result<(Usage, Vec<Duration>)> {
    let mut reply = engine.generate(request)?;
    let pieces = reply.by_ref().map_while(Result::ok);
    let latencies = pieces.filter_map(|piece| piece.latency()).skip(1).collect();
    let usage = reply.finish()?.usage;
    engine.finish_recording()?;
    output::note_slow_reads(usage.slow_reads());
    Ok((usage, latencies))
}

/// The memory bandwidth in GB/s, measured in the part of the budget that is free before the model
/// is loaded.
fn measure_memory(engine: &PreparedEngine) -> Result<f64> {
    let taken = process::resident().unwrap_or(0) + process::OWN_MEMORY.0;
    let spare = engine.memory().0.saturating_sub(taken).max(1 << 20);
    let buffer = spare.min(limits::MEMORY_BUFFER_BYTES as u64) as usize;
    if buffer < TRUSTED_BUFFER_BYTES {
        note("note: with so small a budget, CPU caches may inflate the measured memory bandwidth");
    }
    let rate = limits::memory_bandwidth(buffer, engine.threads());
    Ok(rate.map_err(|cause| Failure::Error(format!("cannot measure the memory: {cause}")))? / 1e9)
}

/// The flash bandwidth in GB/s.
fn measure_flash(file: &Path) -> Result<f64> {
    let rate = limits::flash_bandwidth(file);
    Ok(rate.map_err(|cause| Failure::io("read", file.display(), cause))? / 1e9)
}
