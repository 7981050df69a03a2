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
    grammar::Constraining,
    output::note,
};

/// The options of every command that converts or runs a model.
#[derive(Args)]
#[command(next_help_heading = "Engine")]
pub struct Resources {
    /// The most memory that the process may take, as 384MiB, 1.5GB or 50% [default: three quarters
    /// of what is free]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Budget>,
    /// How many threads compute [default: one for each core, except a phone's little ones]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZero<usize>>,
    /// How to store weights that arrive as floats: f32, f16, bf16, q8_0, q5_0, q4_0 or q4_k_m
    /// [default: a GGUF file stays as it is, and a checkpoint gets 4 bits]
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

    /// Says so if `--memory` is lowered to what the system allows. An engine says this itself, so
    /// only the commands that load none call it.
    pub fn note_lowered_memory(&self) {
        self.memory.and_then(Budget::notice).inspect(|notice| note(format_args!("note: {notice}")));
    }
}

/// The options of every command that runs a model.
#[derive(Args)]
pub struct Running {
    #[command(flatten)]
    resources: Resources,
    /// How the KV cache is stored. q8 takes half the memory, and changes the answer slightly
    #[arg(long, value_name = "FORMAT", default_value = "f16", ignore_case = true)]
    kv_cache: KvCache,
    /// How a mixture chooses its experts. sticky favours those that the text has just used: it reads
    /// less, and changes the answer slightly
    #[arg(long, value_name = "RULE", default_value = "exact", ignore_case = true)]
    routing: RoutingRule,
    /// With --routing sticky, its bonus, from 0 to 2. More reads less, and strays further
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    sticky_strength: Option<f32>,
    /// With --routing sticky, the share of each layer's experts that it favours, from 0 to 1
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    sticky_size: Option<f32>,
    /// Use the predictor that train-predictor wrote into the pack. It changes the answer slightly
    #[arg(long)]
    predictor: bool,
    /// What computes the hottest weights. onnx is an NPU through ONNX Runtime, whose library
    /// ORT_DYLIB_PATH names, and gpu a GPU through wgpu. Both change the answer slightly [default: cpu]
    #[arg(long, value_name = "BACKEND", ignore_case = true)]
    #[expect(clippy::doc_markdown, reason = "this is help text")]
    dense: Option<DenseBackend>,
    /// The most that an accelerator takes: of --memory, or of a card's own [default: half of what is
    /// spare there]
    #[arg(long, value_name = "SIZE")]
    dense_memory: Option<Bytes>,
    /// What to keep in memory: forecast, lru, layer-lru, frequency, s3-fifo or static. How to read:
    /// look-ahead, no-prefetch, matrix-overlap or blocking. For a model with a predictor, the
    /// baselines llm-in-a-flash and mmap. Join several with + [default: what suits the model]
    #[arg(long, value_name = "NAME")]
    policy: Vec<Policy>,
    /// Follow a plan from `ganglion plan`, and take its memory [default: plan at once, from a cached
    /// profile of this machine]
    #[arg(long, value_name = "F.ron")]
    plan: Option<PathBuf>,
    #[arg(skip)]
    loaded_plan: OnceLock<bevy_ganglion::Result<Plan>>,
    /// Make flash as slow as in this device profile
    #[arg(long, value_name = "F.ron")]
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

impl Running {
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

    /// Whether the user has said how the engine is to schedule.
    pub fn has_schedule(&self) -> bool {
        self.plan.is_some() || !self.policy.is_empty()
    }

    /// The instruction set that was asked for, or else the best that this CPU has.
    pub fn kernels(&self) -> Result<Kernels> {
        let Some(name) = &self.kernels else { return Ok(Kernels::detect()) };
        Kernels::available().find(|set| set.name() == name).ok_or_else(|| {
            let names = Kernels::available().map(Kernels::name).collect::<Vec<_>>().join(", ");
            let problem = format!("there is no instruction set called {name} here");
            Failure::Error(format!("{problem}: choose from {names}"))
        })
    }
}

/// What an option's file holds. A command may build several engines, and the file may be a pipe.
fn read_once<'a, T: Clone>(
    path: Option<&'a PathBuf>,
    loaded: &OnceLock<bevy_ganglion::Result<T>>,
    load: impl FnOnce(&'a PathBuf) -> bevy_ganglion::Result<T>,
) -> bevy_ganglion::Result<Option<T>> {
    path.map(|path| loaded.get_or_init(|| load(path)).clone()).transpose()
}

/// The options of every command that generates.
#[derive(Args)]
pub struct Generating {
    #[command(flatten)]
    pub running: Running,
    /// The most tokens in a prompt and its reply [default: as many as the model and the budget
    /// allow, and at least 512]
    #[arg(long, value_name = "N")]
    ctx: Option<NonZero<usize>>,
    /// Draft tokens ahead with a smaller model or an assistant, with the model's own `head`, or by
    /// `lookup` in the text so far. This changes the speed, never the text [default: head where it
    /// pays, or else lookup; none for `bench`, a recording or an accelerator]
    #[arg(long, value_name = "MODEL|head|lookup|none")]
    draft: Option<PathBuf>,
    /// Fill the cache of weights before the first prompt, and not behind the first replies
    #[arg(long)]
    preload: bool,
    /// Keep computed prompts in this folder, for later requests and runs. It will hold what people wrote
    #[arg(long, value_name = "DIR")]
    prompt_cache: Option<PathBuf>,
    /// The most that the folder may take. With 0 it is only read [default: 8GiB]
    #[arg(long, value_name = "SIZE", requires = "prompt_cache")]
    prompt_cache_size: Option<Bytes>,
}

impl Generating {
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
pub struct Recorded {
    /// Write down which clusters each token needs, for `replay` and for numpy.load
    #[arg(long, value_name = "F")]
    pub record: Option<PathBuf>,
    /// Also record each router's input and scores
    #[arg(long, requires = "record")]
    record_inputs: bool,
}

impl Recorded {
    pub fn apply(&self, builder: EngineBuilder) -> EngineBuilder {
        self.record.iter().fold(builder, EngineBuilder::record).record_inputs(self.record_inputs)
    }
}

/// The options that shape a reply.
#[derive(Args)]
#[command(next_help_heading = "Reply")]
pub struct Replying {
    /// Instructions for the model, as a system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens to generate [default: until the model stops, or the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// The temperature. 0 always takes the likeliest token [default: the model's, or 0.7]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// Keep this many of the likeliest tokens. 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens that hold this share of the probability. 1 keeps all
    /// [default: the model's, or 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep the tokens that are at least this likely, relative to the likeliest. 0 keeps all
    /// [default: the model's, or 0]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Make recent tokens less likely. 1 changes nothing [default: the model's, or 1]
    #[arg(long, value_name = "R")]
    repeat_penalty: Option<f32>,
    /// Make the reply's tokens less likely to come again, from -2 to 2 [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// The same, for each time that a token has come [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// The same seed gives the same text [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply just before this string. May be given more than once
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Have a model that thinks first answer at once
    #[arg(long)]
    no_think: bool,
    #[command(flatten)]
    pub form: Constraining,
}

impl Replying {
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

/// A request for the reply to `chat`. Without a template its messages are run together, raw.
pub fn chat_or_raw(chat: Chat, tokenizer: &Tokenizer) -> Request {
    if tokenizer.has_template() {
        return Request::chat(chat);
    }
    Request::raw(chat.messages.iter().map(Message::plain_text).collect::<Vec<_>>().join("\n"))
}

/// Says so if [`chat_or_raw`] will have no template to use.
pub fn note_missing_template(tokenizer: &Tokenizer) {
    if !tokenizer.has_template() {
        note("note: the model has no chat template, so the prompt is run raw");
    }
}
