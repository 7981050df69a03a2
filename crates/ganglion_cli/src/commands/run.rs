//! `ganglion run`: one prompt, one reply.

use std::path::PathBuf;

use bevy_ganglion::{
    Bytes, Completion, Error, ErrorKind, FinishReason, Message, PreparedEngine, Request, Trace,
};
use clap::{Args, builder::RangedU64ValueParser};
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    interrupt,
    loading::{self, DEFAULT_MODEL, Loading},
    options::{GenerationOptions, RecordOptions, ReplyOptions, note_missing_template},
    output::{self, mebibytes, note},
    process,
    prompt::PromptInput,
};

/// Generate a reply to one prompt
#[derive(Args)]
pub struct Run {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    #[arg(default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// The prompt. Text piped to standard input is appended to it
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from this file
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    /// Use the prompt verbatim, special tokens included, without applying the chat template
    #[arg(long, conflicts_with_all = ["system", "no_think"])]
    raw: bool,
    /// Keep generating after an end-of-sequence token
    #[arg(long)]
    ignore_eos: bool,
    /// Sample N replies in one batch (at most 16), and print the one with the highest mean
    /// log-probability
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=Request::MAX_BEST_OF as u64))]
    best_of: Option<usize>,
    /// Print one JSON object at the end, instead of streaming the text
    #[arg(long)]
    json: bool,
    /// Write a timeline of the run: a Perfetto trace, or an HTML report if the name ends in .html.
    /// Can be repeated
    #[arg(long, value_name = "FILE.json|FILE.html")]
    trace: Vec<PathBuf>,
    /// Size of the trace buffer, which counts towards the memory budget
    #[arg(long, value_name = "SIZE", default_value = "16MiB", requires = "trace")]
    trace_memory: Bytes,
    #[command(flatten)]
    recorded: RecordOptions,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    engine: GenerationOptions,
}

impl Run {
    pub fn execute(mut self) -> Result {
        let sampling = self.reply.sampling()?;
        let (builder, replies) = (loading::builder(&self.model), self.best_of.unwrap_or(1));
        let (builder, grammar) = self.reply.form.apply(builder, self.engine.budget(), replies)?;
        let input = PromptInput::open(self.prompt.take(), self.prompt_file.as_deref(), self.raw)?;
        let is_structured = grammar.is_some();
        let mut builder = self.recorded.apply(self.engine.apply(builder)?);
        if !self.trace.is_empty() {
            builder = builder.trace(self.trace_memory);
        }
        let loading = Loading::start(builder)?;
        let request = self.request(input, &loading.engine)?;
        let request = self.reply.limit(request).sampling(sampling).ignore_end(self.ignore_eos);
        let request = self.best_of.into_iter().fold(request, Request::best_of);
        let request = grammar.into_iter().fold(request, Request::grammar);
        loading.engine.check(&request)?;
        if self.best_of > Some(1) && sampling.or(loading.engine.tokenizer().sampling()).is_greedy()
        {
            note("note: with --temp 0 all the candidates are identical, so only one is computed");
        }

        let engine = loading.finish()?;
        let reply = engine.generate(request)?;
        let completion = interrupt::cancelling(reply.canceller(), || {
            if self.json { Ok(reply.finish()?) } else { output::stream(&engine, reply) }
        })?;

        // Writing the trace uses page cache, which fits in the budget only after the engine is
        // dropped.
        let (trace, context) = (engine.trace(), engine.context());
        let recorded = engine.finish_recording();
        drop(engine);
        trace.iter().try_for_each(|trace| write_trace(trace, &self.trace))?;
        if self.json {
            print_json(&completion, sampling.seed)?;
        } else {
            note_statistics(&completion, sampling.seed, context);
        }
        if is_structured && completion.finish_reason == FinishReason::Length {
            note(
                "note: the reply was cut short, so it does not fit its schema or grammar: raise -n or --ctx",
            );
        }
        output::note_slow_reads(completion.usage.slow_reads());
        recorded?;
        match completion.finish_reason {
            FinishReason::Cancelled => Err(Failure::Interrupted),
            _ => Ok(()),
        }
    }

    /// Reads the prompt, and fails early if the part read so far is already too long.
    fn request(&self, mut input: PromptInput, engine: &PreparedEngine) -> Result<Request> {
        if !self.raw {
            note_missing_template(engine.tokenizer());
        }
        loop {
            let request = match input.text()? {
                text if text.is_empty() => Request::tokens([]),
                text if self.raw => Request::raw(text),
                text => self.reply.request_for(&[Message::user(text)], engine.tokenizer()),
            };
            let is_too_long =
                |error: &Error| matches!(error.kind(), ErrorKind::PromptTooLong { .. });
            match (engine.check(&request), input.unfinished()) {
                (Ok(_), None) => return Ok(request),
                (Ok(_), Some(part)) => part.read_more()?,
                (Err(error), Some(part)) if is_too_long(&error) => {
                    return Err(Failure::in_file(
                        part.name(),
                        format!("counting only its first part, {error}"),
                    ));
                }
                (Err(error), _) => return Err(error.into()),
            }
        }
    }
}

fn write_trace(trace: &Trace, paths: &[PathBuf]) -> Result {
    for path in paths {
        let ends_in = |end: &str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(end));
        let is_page = ends_in("html") || ends_in("htm");
        output::replace_file(path, |file| {
            if is_page { trace.write_html(file) } else { trace.write_chrome(file) }
        })?;
    }
    if let dropped @ 1.. = trace.dropped() {
        note(format_args!(
            "note: the trace had no room for {dropped} records: raise --trace-memory"
        ));
    }
    Ok(())
}

fn print_json(completion: &Completion, seed: u64) -> Result {
    let usage = &completion.usage;
    let candidates = completion.candidates.iter().map(|candidate| {
        json!({
            "seed": candidate.seed,
            "text": candidate.text,
            "thinking": candidate.thinking,
            "token_count": candidate.tokens.len(),
            "finish_reason": candidate.finish_reason.as_str(),
            "mean_log_probability": candidate.mean_log_probability,
        })
    });
    output::print_json(&json!({
        "text": completion.text,
        "thinking": completion.thinking,
        "prompt_tokens": completion.prompt_tokens,
        "reused_tokens": usage.reused_tokens(),
        "tokens": completion.tokens,
        "finish_reason": completion.finish_reason.as_str(),
        "prefill_tok_s": usage.prefill_tokens_per_second(),
        "decode_tok_s": usage.decode_tokens_per_second(),
        "peak_rss_bytes": process::peak_resident(),
        "flash_bytes": usage.lifetime_flash_bytes(),
        "cache_hit_rate": usage.cache_hit_rate(),
        "decode_flash_bytes": usage.decode_flash_bytes(),
        "drafted_tokens": usage.drafted_tokens(),
        "accepted_tokens": usage.accepted_tokens(),
        "seed": seed,
        "candidates": candidates.collect::<Vec<_>>(),
        "winner": completion.winner,
    }))
}

fn note_statistics(
    Completion { usage, finish_reason, candidates, winner, .. }: &Completion,
    seed: u64,
    context: usize,
) {
    let (prompt, reply) = (usage.prompt_tokens(), usage.generated_tokens());
    let all: usize = candidates.iter().map(|candidate| candidate.tokens.len()).sum();
    let among = if all > reply { format!(", of {all} sampled") } else { String::new() };
    let cached = match usage.reused_tokens() {
        0 => String::new(),
        reused => format!(", {reused} of them cached and the rest"),
    };
    note(format_args!(
        "\nprompt: {prompt} tokens{cached} at {:.1} tokens/s; \
         reply: {reply} tokens{among} at {:.1} tokens/s; seed {seed}",
        usage.prefill_tokens_per_second(),
        usage.decode_tokens_per_second(),
    ));
    if let Some((index, best)) = winner.map(|index| (index, &candidates[index])) {
        note(format_args!(
            "best of {}: candidate {index} won, with seed {} and mean log-probability {:.3}",
            candidates.len(),
            best.seed,
            best.mean_log_probability,
        ));
    }
    let peak =
        process::peak_resident().map(|peak| format!("; peak memory {:.0} MiB", mebibytes(peak)));
    note(format_args!(
        "flash: {:.0} MiB read; cache hit rate {:.0}%{}",
        mebibytes(usage.lifetime_flash_bytes()),
        100.0 * usage.cache_hit_rate(),
        peak.unwrap_or_default(),
    ));
    if let drafted @ 1.. = usage.drafted_tokens() {
        note(format_args!("drafts: {} of {drafted} tokens accepted", usage.accepted_tokens()));
    }
    if *finish_reason == FinishReason::Length && prompt + reply >= context {
        note(format_args!("note: the reply stopped at the end of the context, {context} tokens"));
    }
}
