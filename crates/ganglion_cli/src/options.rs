//! The groups of options that several commands share.

use std::{num::NonZero, path::PathBuf, sync::OnceLock};

use bevy_ganglion::{
    Budget, Bytes, Chat, Conversation, Dense, Device, EngineBuilder, KvCacheFormat, Message, Plan,
    Policy, Quant, Request, Routing, Sampling, Sticky, Tokenizer,
};
use clap::{Args, ValueEnum};
use ganglion_flash::Backend;
use ganglion_kernels::Kernels;

use crate::{
    failure::{Failure, Result},
    grammar::GrammarOptions,
    output::note,
};

/// The options of every command that converts or runs a model.
#[derive(Args)]
#[command(next_help_heading = "Engine")]
pub struct Resources {
    /// Memory budget: the peak memory of the whole process, such as 384MiB, 1.5GB or 50% [default:
    /// 75% of free memory]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Budget>,
    /// Number of compute threads [default: one per core, except a phone's efficiency cores]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZero<usize>>,
    /// Format in which to store floating-point weights: f32, f16, bf16, q8_0, q5_0, q4_0 or q4_k_m
    /// [default: a GGUF file keeps its own types, and safetensors are quantized to 4 bits]
    #[arg(long, value_name = "FORMAT")]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    pub quant: Option<Quant>,
}

impl Resources {
    pub fn apply(&self, builder: EngineBuilder) -> EngineBuilder {
        let builder = builder.memory(self.memory.unwrap_or_default());
        let builder =
            self.threads.map(NonZero::get).into_iter().fold(builder, EngineBuilder::threads);
        self.quant.into_iter().fold(builder, EngineBuilder::quant)
    }

    /// Prints a note if `--memory` is lowered to the system's limit. An engine reports this itself,
    /// so only the commands that load no engine call this.
    pub fn note_lowered_memory(&self) {
        self.memory.and_then(Budget::notice).inspect(|notice| note(format_args!("note: {notice}")));
    }
}

/// The options of every command that runs a model.
#[derive(Args)]
pub struct EngineOptions {
    #[command(flatten)]
    resources: Resources,
    /// Storage format of the KV cache. q8 takes about half the memory, and changes the output
    /// slightly
    #[arg(long, value_name = "FORMAT", default_value = "f16", ignore_case = true)]
    kv_cache: KvCache,
    /// How a mixture-of-experts model selects experts. sticky favours recently used experts, which
    /// reads less from flash and changes the output slightly
    #[arg(long, value_name = "RULE", default_value = "exact", ignore_case = true)]
    routing: RoutingRule,
    /// With --routing sticky, the bonus given to recently used experts, from 0 to 2. Higher values
    /// read less, and diverge more from the exact model [default: 0.66]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    sticky_strength: Option<f32>,
    /// With --routing sticky, the fraction of each layer's experts to favour, from 0 to 1 [default:
    /// 0.25]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    sticky_size: Option<f32>,
    /// Skip the neurons that the pack's trained predictor (from train-predictor) expects to be
    /// inactive. Changes the output slightly
    #[arg(long)]
    predictor: bool,
    /// Offload matrix products to an accelerator. onnx runs the most used weights on an NPU through
    /// ONNX Runtime (set ORT_DYLIB_PATH to its library), and gpu uses a GPU through wgpu. Both
    /// change the output slightly [default: cpu]
    #[arg(long, value_name = "BACKEND", ignore_case = true)]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    dense: Option<DenseBackend>,
    /// Maximum memory for the accelerator, taken from --memory or from a discrete GPU's own memory
    /// [default: half of what is spare there]
    #[arg(long, value_name = "SIZE")]
    dense_memory: Option<Bytes>,
    /// Weight cache and I/O policy. Eviction: forecast, lru, layer-lru, frequency, s3-fifo or
    /// static. Prefetch and overlap: look-ahead, no-prefetch, matrix-overlap or blocking. Baselines
    /// for a model with a predictor: llm-in-a-flash or mmap. Combine names with +, as in
    /// lru+no-prefetch [default: forecast+look-ahead, or a sparse model's own]
    #[arg(long, value_name = "NAME")]
    policy: Vec<Policy>,
    /// Use a plan written by `ganglion plan`, including its memory budget [default: plan at
    /// startup, from a cached profile of this machine]
    #[arg(long, value_name = "FILE.ron")]
    plan: Option<PathBuf>,
    #[arg(skip)]
    loaded_plan: OnceLock<bevy_ganglion::Result<Plan>>,
    /// Simulate slower storage: throttle reads to the flash speed in this device profile
    #[arg(long, value_name = "FILE.ron")]
    device: Option<PathBuf>,
    #[arg(skip)]
    loaded_device: OnceLock<bevy_ganglion::Result<Device>>,

    #[arg(long, hide = true)]
    kernels: Option<String>,
    #[arg(long, hide = true)]
    io: Option<Io>,
    #[arg(long, hide = true)]
    max_rows: Option<usize>,
    #[arg(long, hide = true)]
    dense_share: Option<f32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvCache {
    F16,
    Q8,
}

#[derive(Clone, Copy, ValueEnum)]
enum RoutingRule {
    Exact,
    Sticky,
}

#[derive(Clone, Copy, ValueEnum)]
enum DenseBackend {
    Cpu,
    Onnx,
    Gpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum Io {
    Uring,
    Threads,
    /// Threads that read through the page cache.
    Buffered,
}

impl EngineOptions {
    pub fn apply(&self, builder: EngineBuilder) -> Result<EngineBuilder> {
        let format = match self.kv_cache {
            KvCache::F16 => KvCacheFormat::F16,
            KvCache::Q8 => KvCacheFormat::Q8,
        };
        let kernels = self.kernels()?;
        let builder = self.resources.apply(builder).kv_cache(format).configure(|config| {
            (config.kernels, config.dense.share) = (kernels, self.dense_share);
            (config.flash.backend, config.flash.direct) = match self.io {
                None => (Backend::Auto, true),
                Some(Io::Uring) => (Backend::IoUring, true),
                Some(Io::Threads) => (Backend::Threads, true),
                Some(Io::Buffered) => (Backend::Threads, false),
            };
        });
        let builder = self.max_rows.into_iter().fold(builder, EngineBuilder::prefill_chunk);
        let builder = builder.trained_predictor(self.predictor).routing(self.routing()?);
        let dense = self.dense.map(|backend| match backend {
            DenseBackend::Cpu => Dense::Cpu,
            DenseBackend::Onnx => Dense::Onnx,
            DenseBackend::Gpu => Dense::Gpu,
        });
        let builder = dense.into_iter().fold(builder, EngineBuilder::dense);
        let builder = self.dense_memory.into_iter().fold(builder, EngineBuilder::dense_memory);
        let builder = self.policy.iter().cloned().fold(builder, EngineBuilder::policy);
        let builder = self.plan()?.into_iter().fold(builder, EngineBuilder::plan);
        let device = read_once(self.device.as_ref(), &self.loaded_device, Device::load)?;
        Ok(device.into_iter().fold(builder, EngineBuilder::simulate))
    }

    pub fn routing(&self) -> Result<Routing> {
        let (strength, size, usual) = (self.sticky_strength, self.sticky_size, Sticky::default());
        match self.routing {
            RoutingRule::Exact if strength.or(size).is_none() => Ok(Routing::Exact),
            RoutingRule::Exact => Err(Failure::Usage(
                "--sticky-strength and --sticky-size need --routing sticky".into(),
            )),
            RoutingRule::Sticky => Ok(Routing::Sticky(Sticky {
                strength: strength.unwrap_or(usual.strength),
                size: size.unwrap_or(usual.size),
            })),
        }
    }

    fn plan(&self) -> bevy_ganglion::Result<Option<Plan>> {
        read_once(self.plan.as_ref(), &self.loaded_plan, Plan::load)
    }

    /// Whether `--plan` or `--policy` was given.
    pub fn has_schedule(&self) -> bool {
        self.plan.is_some() || !self.policy.is_empty()
    }

    /// The instruction set that was asked for, or else the best that this CPU has.
    pub fn kernels(&self) -> Result<Kernels> {
        let Some(name) = &self.kernels else { return Ok(Kernels::detect()) };
        Kernels::available().find(|set| set.name() == name).ok_or_else(|| {
            let names = Kernels::available().map(Kernels::name).collect::<Vec<_>>().join(", ");
            let problem = format!("this CPU has no kernels called {name}");
            Failure::Error(format!("{problem}: choose from {names}"))
        })
    }
}

/// Loads an option's file only once, because a command may build several engines and the file may
/// be a pipe.
fn read_once<'a, T: Clone>(
    path: Option<&'a PathBuf>,
    loaded: &OnceLock<bevy_ganglion::Result<T>>,
    load: impl FnOnce(&'a PathBuf) -> bevy_ganglion::Result<T>,
) -> bevy_ganglion::Result<Option<T>> {
    path.map(|path| loaded.get_or_init(|| load(path)).clone()).transpose()
}

/// The options of every command that generates.
#[derive(Args)]
pub struct GenerationOptions {
    #[command(flatten)]
    pub running: EngineOptions,
    /// Context length: the maximum number of tokens in the prompt and reply together [default: as
    /// many as the model and the memory budget allow, and at least 512]
    #[arg(long, value_name = "N")]
    ctx: Option<NonZero<usize>>,
    /// Source of draft tokens for speculative decoding: a draft model with the same vocabulary,
    /// `head` for the model's own multi-token prediction (MTP) head, `lookup` for n-gram lookup in
    /// the text so far, or `none`. Changes the speed, never the output [default: head if it is
    /// expected to be faster, otherwise lookup; none for `bench`, with --record or with an
    /// accelerator]
    #[arg(long, value_name = "MODEL|head|lookup|none")]
    draft: Option<PathBuf>,
    /// Fill the weight cache before the first prompt, instead of in the background during the first
    /// replies
    #[arg(long)]
    preload: bool,
    /// Save the KV cache of prompts in this folder, for reuse by later requests and runs. The files
    /// contain users' prompts, so keep the folder private
    #[arg(long, value_name = "DIR")]
    prompt_cache: Option<PathBuf>,
    /// Maximum size of the prompt cache. 0 makes it read-only [default: 8GiB]
    #[arg(long, value_name = "SIZE", requires = "prompt_cache")]
    prompt_cache_size: Option<Bytes>,
}

impl GenerationOptions {
    /// The budget that the options ask for, if that can be worked out.
    pub fn budget(&self) -> Option<Bytes> {
        match self.running.plan().ok()? {
            Some(plan) => Some(plan.memory()),
            None => self.running.resources.memory.unwrap_or_default().resolve().ok(),
        }
    }

    pub fn apply(&self, builder: EngineBuilder) -> Result<EngineBuilder> {
        let builder = self.running.apply(builder)?;
        let builder = self.ctx.map(NonZero::get).into_iter().fold(builder, EngineBuilder::context);
        let builder = if self.preload { builder.preload() } else { builder };
        let builder = self.prompt_cache.iter().fold(builder, EngineBuilder::prompt_cache);
        let builder =
            self.prompt_cache_size.into_iter().fold(builder, EngineBuilder::prompt_cache_size);
        Ok(match &self.draft {
            Some(draft) if draft == "head" => builder.draft_by_head(),
            Some(draft) if draft == "lookup" => builder.draft_by_lookup(),
            Some(draft) if draft == "none" => builder.no_drafts(),
            Some(draft) => builder.draft_model(draft),
            None => builder,
        })
    }
}

/// The options of the commands that can record.
#[derive(Args)]
pub struct RecordOptions {
    /// Record which weight clusters each token uses, for `ganglion replay` or numpy.load
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Also record each router's input and scores
    #[arg(long, requires = "record")]
    record_inputs: bool,
}

impl RecordOptions {
    pub fn apply(&self, builder: EngineBuilder) -> EngineBuilder {
        self.record.iter().fold(builder, EngineBuilder::record).record_inputs(self.record_inputs)
    }
}

/// The options that shape a reply.
#[derive(Args)]
#[command(next_help_heading = "Reply")]
pub struct ReplyOptions {
    /// System prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Maximum number of tokens to generate [default: until the model stops or the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Sampling temperature. 0 is greedy decoding [default: the model's, or 0.7]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// Sample from the K most likely tokens. 0 disables this [default: the model's, or 40]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Nucleus sampling: sample from the most likely tokens whose probabilities add up to P. 1
    /// disables this [default: the model's, or 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens whose probability is below P times that of the most likely token. 0 disables
    /// this [default: the model's, or 0]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Repetition penalty for recent tokens. 1 disables it [default: the model's, or 1]
    #[arg(long, value_name = "R")]
    repeat_penalty: Option<f32>,
    /// Penalty for any token that already appears in the reply, from -2 to 2 [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Penalty for each time that a token already appears in the reply, from -2 to 2 [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Sampling seed. The same seed gives the same output [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Stop generating at this string, which is left out of the reply. Can be repeated
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Turn off reasoning, so that a reasoning model answers directly
    #[arg(long)]
    no_think: bool,
    #[command(flatten)]
    pub form: GrammarOptions,
}

impl ReplyOptions {
    /// The sampler's settings, with a new seed unless one was given.
    pub fn sampling(&self) -> Result<Sampling> {
        // A seed of 32 bits survives a JSON reader that has only doubles.
        let random = || Sampling::default().with_random_seed().seed >> 32;
        let sampling = Sampling::default().with_seed(self.seed.unwrap_or_else(random));
        let sampling = self.temp.into_iter().fold(sampling, Sampling::with_temperature);
        let sampling = self.top_k.into_iter().fold(sampling, Sampling::with_top_k);
        let sampling = self.top_p.into_iter().fold(sampling, Sampling::with_top_p);
        let sampling = self.min_p.into_iter().fold(sampling, Sampling::with_min_p);
        let sampling =
            self.repeat_penalty.into_iter().fold(sampling, Sampling::with_repetition_penalty);
        let sampling =
            self.presence_penalty.into_iter().fold(sampling, Sampling::with_presence_penalty);
        let sampling =
            self.frequency_penalty.into_iter().fold(sampling, Sampling::with_frequency_penalty);
        sampling.validate().map(|()| sampling).map_err(|error| Failure::Usage(error.to_string()))
    }

    /// A request for the reply to `turns`.
    pub fn request_for(&self, turns: &[Message], tokenizer: &Tokenizer) -> Request {
        let messages = self.system.iter().map(Message::system).chain(turns.iter().cloned());
        chat_or_raw(Chat::new(messages), tokenizer)
    }

    /// A conversation with the system message and the limits, and no turn yet.
    pub fn conversation(&self) -> Conversation {
        let mut conversation = Conversation::new(self.system.iter().map(Message::system));
        conversation.max_tokens = self.max_tokens;
        conversation.stops.clone_from(&self.stop);
        conversation.thinking = self.no_think.then_some(false);
        conversation
    }

    /// Adds the limits to a request.
    pub fn limit(&self, request: Request) -> Request {
        let request = self.max_tokens.into_iter().fold(request, Request::max_tokens);
        let request = if self.no_think { request.thinking(false) } else { request };
        self.stop.iter().fold(request, Request::stop)
    }
}

/// A request for the reply to `chat`. If the model has no chat template, the messages are joined
/// into a raw prompt.
pub fn chat_or_raw(chat: Chat, tokenizer: &Tokenizer) -> Request {
    if tokenizer.has_template() {
        return Request::chat(chat);
    }
    Request::raw(chat.messages.iter().map(Message::plain_text).collect::<Vec<_>>().join("\n"))
}

/// Prints a note if [`chat_or_raw`] will have no template to use.
pub fn note_missing_template(tokenizer: &Tokenizer) {
    if !tokenizer.has_template() {
        note("note: the model has no chat template, so the prompt is used as raw text");
    }
}
