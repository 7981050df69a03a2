//! A rig for running models through the runtime, with every setting exposed.

mod expected;
mod promise;
mod synthetic;

use std::{
    ops::{Deref, DerefMut},
    path::{Path, PathBuf},
    sync::Arc,
};

use async_channel::Receiver;
pub use expected::Expected;
use ganglion_kernels::KvFormat;
use ganglion_model::{Cache, Conversion, GgufFile, ModelFile, Pack, ParseLimit, Quant, Source};
use ganglion_plan::{Bytes, Footprint, Plan, Workload};
use ganglion_runtime::{
    BUFFERS, Cancel, Candidate, Config, Error, FinishReason, Generation, Owner, Priority, Request,
    Routing, Runtime, Task, Update, Usage,
};
use ganglion_text::{Sampling, TextModel};
pub use promise::assert_scheduling_changes_no_bit;
pub use synthetic::SyntheticGguf;
use tempfile::TempDir;

/// The path of a file in `assets/`.
pub fn asset(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../assets").join(name)
}

/// What a runtime starts with: a plan, and the [`Config`] that this dereferences to.
#[derive(Clone, Debug)]
pub struct Setup {
    /// Where the memory goes.
    pub plan: Plan,
    /// All the rest.
    pub config: Config,
}

impl Setup {
    /// The default settings, with `plan`, and a cache that starts full so that reads can be counted.
    pub fn new(plan: Plan) -> Self {
        let mut config = Config::default();
        config.preload = true;
        Self { plan, config }
    }
}

impl Deref for Setup {
    type Target = Config;

    fn deref(&self) -> &Config {
        &self.config
    }
}

impl DerefMut for Setup {
    fn deref_mut(&mut self) -> &mut Config {
        &mut self.config
    }
}

/// A converted model.
pub struct Model {
    /// Its pack.
    pub pack: Pack,
    /// The file that it was converted from, if that is to run in place of the pack.
    pub in_place: Option<GgufFile>,
    /// Its tokenizer.
    pub text: Arc<TextModel>,
    /// What its workloads and settings are for.
    pub routing: Routing,
    _folder: Option<TempDir>,
}

impl Model {
    /// Converts a checkpoint on disk, into a pack that lasts as long as this.
    pub fn convert(path: &Path, quant: Option<Quant>) -> Self {
        let folder = TempDir::new().unwrap();
        let pack = Source::open(path)
            .unwrap()
            .convert(folder.path().join("model.pack"), conversion(quant));
        Self::new(pack.unwrap(), Some(folder))
    }

    /// Runs the GGUF file at `path` where it lies. It is converted too, for comparison.
    pub fn in_place(path: &Path) -> Self {
        let in_place = GgufFile::open(&[path.to_owned()], ParseLimit::NONE).unwrap();
        Self { in_place: Some(in_place.unwrap()), ..Self::convert(path, None) }
    }

    /// The same for a synthetic file, with a tiny model's tokenizer.
    pub fn synthetic(file: &SyntheticGguf) -> Self {
        let folder = TempDir::new().unwrap();
        let paths = file.write(folder.path());
        let pack = Source::open(&paths[0])
            .unwrap()
            .convert(folder.path().join("model.pack"), conversion(None));
        let in_place = GgufFile::open(&paths, ParseLimit::NONE).unwrap();
        let text = Self::tiny("tiny-llama.gguf", None).text;
        let (pack, in_place) = (pack.unwrap(), Some(in_place.unwrap()));
        Self { pack, in_place, text, routing: Routing::Exact, _folder: Some(folder) }
    }

    /// The logits of every position of `tokens` as bits, from its pack and with all of that in memory.
    pub fn bits_of_pack(&self, tokens: &[u32]) -> Vec<u32> {
        let (pack, text) = (self.pack.try_clone().unwrap(), Arc::clone(&self.text));
        let model = Self { pack, in_place: None, text, routing: self.routing, _folder: None };
        score(&mut model.start_with(tokens.len(), 1.0), tokens).bits()
    }

    /// What it runs from.
    pub fn file(&self) -> &dyn ModelFile {
        self.in_place.as_ref().map_or(&self.pack, |file| file)
    }

    /// Converts one of the tiny models in `assets/`.
    pub fn tiny(name: &str, quant: Option<Quant>) -> Self {
        Self::convert(&asset(name), quant)
    }

    /// Converts one of the checkpoints in `assets/families/`, with the tokenizer that they share.
    pub fn family(name: &str, quant: Quant) -> Self {
        Self::convert(family_folder(name).path(), Some(quant))
    }

    /// A model from the hub, through the user's cache of packs.
    pub fn real(id: &str, quant: Option<Quant>) -> Self {
        let (source, cache) = (Source::open(id).unwrap(), Cache::from_env().unwrap());
        let found = cache.find(&source, quant).unwrap();
        Self::new(found.unwrap_or_else(|| cache.convert(&source, conversion(quant)).unwrap()), None)
    }

    /// Wraps an open pack, and the folder that it is in if that is to be deleted.
    pub fn new(pack: Pack, folder: Option<TempDir>) -> Self {
        let text = Arc::new(TextModel::from_files(&pack.text_files().unwrap()).unwrap());
        Self { pack, in_place: None, text, routing: Routing::Exact, _folder: folder }
    }

    /// Running this model on one thread, with its own context.
    pub fn workload_with(&self, kv: KvFormat) -> Workload {
        let manifest = self.file().manifest();
        let footprint = Footprint::of_file(self.file(), kv)
            .keeping_routes(&manifest.architecture, self.routing != Routing::Exact);
        Workload::new(manifest, footprint, BUFFERS)
    }

    /// Running this model on two threads, with a context of `context`.
    pub fn workload(&self, context: usize) -> Workload {
        let mut workload = self.workload_with(KvFormat::F16);
        (workload.context, workload.threads) = (Some(context), 2);
        workload
    }

    /// Settings that pin the fixed weights, with room for a `share` of the clusters beyond the least, from 0 to 1.
    ///
    /// The pool is set to the byte, since a tiny model fits in the rounding of a real budget.
    pub fn config(&self, workload: &Workload, share: f64) -> Setup {
        let mut plan = workload.plan(Bytes::mib(1 << 14)).unwrap();
        if share < 1.0 {
            let (footprint, parts) =
                (Footprint::of_file(self.file(), plan.kv), workload.breakdown());
            let others = (footprint.whole_cache() - footprint.least_cache()) as f64 * share;
            plan.pool = plan.step_bytes(plan.decode)
                + parts.kv_cache.to_usize()
                + parts.cache.to_usize()
                + others as usize;
            (plan.holds_model, plan.holds_table) = (false, false);
        }
        let mut setup = Setup::new(plan);
        setup.routing = self.routing;
        setup
    }

    /// Settings for the least budget, to the byte, plus room for a `share` of the fixed weights that it
    /// leaves on flash.
    pub fn streaming(&self, workload: &Workload, share: f64) -> Setup {
        let mut setup = self.config(workload, 0.0);
        let footprint = Footprint::of_file(self.file(), setup.plan.kv);
        setup.plan.pool += ((footprint.fixed - footprint.least_fixed) as f64 * share) as usize;
        (setup.plan.pins_fixed, setup.plan.tuning.stream) = (false, Bytes(0));
        setup
    }

    /// Loads the model.
    pub fn start(&self, setup: Setup) -> Runtime {
        self.try_start(None, setup).unwrap()
    }

    /// Loads the model and any `draft` model, if they can be.
    pub fn try_start(&self, draft: Option<&Self>, setup: Setup) -> Result<Runtime, Error> {
        let (draft, text) = (draft.map(Self::file), Arc::clone(&self.text));
        Runtime::new(self.file(), draft, text, setup.plan, setup.config)
    }

    /// Loads the model with a context of `context`, and room for a `share` of its clusters.
    pub fn start_with(&self, context: usize, share: f64) -> Runtime {
        self.start(self.config(&self.workload(context), share))
    }
}

fn conversion(quant: Option<Quant>) -> Conversion<'static> {
    Conversion { quant, ..Conversion::default() }
}

/// All that came of a request.
#[derive(Debug)]
pub struct Outcome {
    /// The tokens that were generated.
    pub tokens: Vec<u32>,
    /// Their text.
    pub text: String,
    /// A row for each position that was scored.
    pub logits: Vec<Vec<f32>>,
    /// Why it ended.
    pub reason: FinishReason,
    /// What it took.
    pub usage: Usage,
    /// What a best-of chose among.
    pub candidates: Vec<Candidate>,
    /// Which of those it chose.
    pub winner: Option<usize>,
}

impl Outcome {
    /// Reads the updates of a request that has ended.
    pub fn collect(updates: &Receiver<Update>) -> Result<Self, Error> {
        let (mut tokens, mut all, mut rows) = (Vec::new(), String::new(), Vec::new());
        let (mut candidates, mut winner) = (Vec::<Candidate>::new(), None);
        loop {
            match updates.try_recv().expect("a request ends with its outcome") {
                Update::Token { id, text, .. } => {
                    tokens.push(id);
                    all += &text;
                }
                Update::Logits { logits, .. } => rows.push(logits),
                Update::Judged { candidates: judged, winner: index } => {
                    tokens.clone_from(&judged[index].tokens);
                    (candidates, winner) = (judged, Some(index));
                }
                Update::Finished { text, reason, usage, .. } => {
                    return Ok(Self {
                        tokens,
                        text: all + &text,
                        logits: rows,
                        reason,
                        usage: *usage,
                        candidates,
                        winner,
                    });
                }
                Update::Failed(error) => return Err(error),
                other => panic!("unexpected {other:?}"),
            }
        }
    }

    /// The logits as their bits, so that equality is exact.
    pub fn bits(&self) -> Vec<u32> {
        self.logits.iter().flatten().map(|logit| logit.to_bits()).collect()
    }
}

/// Queues a request, and returns where its updates go and its flag.
pub fn submit(runtime: &mut Runtime, prompt: &[u32], task: Task) -> (Receiver<Update>, Cancel) {
    submit_as(runtime, prompt, task, Priority::Normal, None)
}

/// Queues a request with a priority, as a turn of `owner`'s conversation.
pub fn submit_as(
    runtime: &mut Runtime,
    prompt: &[u32],
    task: Task,
    priority: Priority,
    owner: Option<&Owner>,
) -> (Receiver<Update>, Cancel) {
    let ((updates, receiver), cancel) = (async_channel::unbounded(), Cancel::default());
    let (prompt, owner) = (prompt.to_vec(), owner.cloned());
    runtime.submit(Request {
        prompt,
        task,
        updates,
        cancel: cancel.clone(),
        priority,
        owner,
        client: None,
    });
    (receiver, cancel)
}

/// Runs one request to its end.
pub fn run(runtime: &mut Runtime, prompt: &[u32], task: Task) -> Result<Outcome, Error> {
    let (updates, _) = submit(runtime, prompt, task);
    while runtime.step() {}
    Outcome::collect(&updates)
}

/// The logits of every position of `tokens`.
pub fn score(runtime: &mut Runtime, tokens: &[u32]) -> Outcome {
    run(runtime, tokens, Task::Score { from: 0 }).unwrap()
}

/// Exactly `count` greedy tokens.
pub fn greedy(count: usize) -> Generation {
    let mut generation = Generation::default();
    (generation.sampling, generation.max_tokens, generation.ignore_end) =
        (Sampling::greedy(), Some(count), true);
    generation
}

/// A whole copy of one of the checkpoints in `assets/families/`.
pub fn family_folder(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let own = ["config.json", "model.safetensors"].map(|file| (format!("families/{name}"), file));
    let shared = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"];
    for (from, file) in own.into_iter().chain(shared.map(|file| ("tiny-llama".to_owned(), file))) {
        std::fs::copy(asset(&from).join(file), folder.path().join(file)).unwrap();
    }
    folder
}
