//! The training job's settings, and checks that the model, the memory budget and the disk allow it.
//! The checks need no weights, so they run before any download.

use std::{fmt::Display, num::NonZero, path::PathBuf, thread};

use bevy_ganglion::{Bytes, EngineBuilder};
use ganglion_flash::Uncached;
use ganglion_kernels::{Format, InputBlock, KvFormat};
use ganglion_model::{Architecture, CONVERSION_BYTES, Manifest, Output, Pack, Predictor, Source};
use ganglion_plan::{Footprint, Workload};
use ganglion_runtime::BUFFERS;
use ganglion_train::{Options, Shape, memory_needed};

use super::{TrainPredictor, texts::Texts};
use crate::{
    failure::{Failure, Result},
    input, loading, process,
};

/// The number of tokens that are run together, unless the model's context is shorter.
const CHUNK: usize = 512;

pub struct Job {
    pub model: String,
    pub output: PathBuf,
    /// For each layer.
    pub shapes: Vec<Shape>,
    pub vocab: usize,
    pub chunk: usize,
    pub options: Options,
    budget: Bytes,
    /// What the process holds in all three stages.
    host: Bytes,
    /// The size of the model's weights, without predictors.
    weights: u64,
}

impl Job {
    pub fn new(command: &TrainPredictor) -> Result<Self> {
        let TrainPredictor { model, output, resources, recall, seed, .. } = command;
        let source = Source::open(model)?;
        let builder = resources.apply(loading::builder(model));
        let manifest = match builder.inspect()?.pack {
            Some(pack) => Pack::open(pack)?.manifest().clone(),
            None => source.manifest(resources.quant)?,
        };
        let architecture = &manifest.architecture;
        source.check_output(Output::Pack(architecture), output)?;
        architecture.check_trainable(&model.to_string_lossy())?;

        let Architecture { hidden: inputs, vocab, context, .. } = *architecture;
        let layers = architecture.layers.iter();
        let shapes: Vec<_> =
            layers.map(|layer| Shape { inputs, neurons: layer.ffn.neurons }).collect();
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = resources.threads.map_or(cores, |threads| threads.get().min(cores));
        let rank = choose_rank(command.rank, &shapes)?;
        resources.note_lowered_memory();
        let budget = resources.memory.unwrap_or_default().resolve();
        let samples: usize = shapes.iter().map(|shape| 2 * shape.held_bytes()).sum();
        let logits = Uncached::WINDOW_BYTES + vocab * size_of::<f32>();
        let host = process::OWN_MEMORY.0 + (samples + logits) as u64;
        let this = Self {
            model: model.display().to_string(),
            output: output.clone(),
            shapes,
            vocab,
            chunk: CHUNK.min(context),
            options: Options { recall: *recall, seed: *seed, threads, ..Options::new(rank) },
            budget: budget.map_err(|why| Failure::Error(format!("{why}: give --memory a size")))?,
            host: Bytes(host.saturating_add(Texts::memory(command))),
            weights: manifest.weight_bytes(),
        };
        let running = this.apply(builder).inspect()?.memory.least;
        this.check_budget(running, manifest, command)?;
        Ok(this)
    }

    /// Applies the settings that the collection and evaluation engines share.
    pub fn apply(&self, builder: EngineBuilder) -> EngineBuilder {
        let builder = builder.memory(self.budget).host_memory(self.host);
        builder.context(self.chunk).threads(self.options.threads)
    }

    /// Where scratch files go. The system's temporary folder is often memory.
    pub fn folder(&self) -> PathBuf {
        self.output.with_file_name(".")
    }

    pub fn scratch_failed(&self, cause: impl Display) -> Failure {
        Failure::Error(format!(
            "cannot use a scratch file beside {}: {cause}. Check its folder and its disk, then try \
             again",
            self.output.display()
        ))
    }

    pub fn layer_failed(&self, layer: usize, error: ganglion_train::Error) -> Failure {
        match error {
            ganglion_train::Error::Cancelled => Failure::Interrupted,
            ganglion_train::Error::Scratch(cause) => self.scratch_failed(cause),
            _ => Failure::in_file(&self.model, format_args!("in layer {layer}, {error}")),
        }
    }

    pub fn check_disk(&self, Texts { training, held_out }: &Texts) -> Result {
        let token: u64 = self.shapes.iter().map(|shape| shape.sample_bytes() as u64).sum();
        let logits = (self.vocab * size_of::<f32>()) as u64;
        let scratch = training.len() as u64 * token + held_out.len() as u64 * (token + logits);
        let needed = scratch + self.weights + self.predictor_bytes();
        // A file system that cannot tell may report no size at all.
        let stats = fs4::statvfs(self.folder()).ok().filter(|stats| stats.total_space() > 0);
        match stats.map(|stats| stats.available_space()).filter(|&free| free < needed) {
            None => Ok(()),
            Some(free) => Err(Failure::Error(format!(
                "{} and its scratch files need {} MiB, and their disk has {} MiB free. Free some \
                 space, write to another disk, or lower --tokens",
                self.output.display(),
                needed.div_ceil(1 << 20),
                free >> 20
            ))),
        }
    }

    /// `running` is the model's minimum budget without predictors.
    fn check_budget(&self, running: Bytes, manifest: Manifest, command: &TrainPredictor) -> Result {
        let tokens = input::most_tokens(&command.text, command.tokens);
        let layers = self.shapes.iter().map(|&shape| memory_needed(shape, tokens, &self.options));
        let training = self.host.0.saturating_add(CONVERSION_BYTES + layers.max().unwrap_or(0));
        let judging =
            running.0.saturating_add(self.predictor_bytes() + self.predictor_overhead(manifest));
        let least = Bytes::mib(training.max(judging).div_ceil(1 << 20));
        if self.budget >= least {
            return Ok(());
        }
        Err(Failure::Error(format!(
            "a memory budget of {} is too small: training predictors of rank {} for this model \
             needs at least {least}. Try --memory {least}",
            self.budget, self.options.rank
        )))
    }

    /// The memory that an engine needs to use predictors, besides their weights.
    fn predictor_overhead(&self, mut manifest: Manifest) -> u64 {
        let least = |manifest: &Manifest| {
            let footprint = Footprint::of_manifest(manifest, KvFormat::F16);
            let mut workload = Workload::new(manifest, footprint, BUFFERS);
            (workload.context, workload.threads) = (Some(self.chunk), self.options.threads);
            workload.least_memory().0
        };
        let (without, predictor) = (least(&manifest), Predictor::trained(self.options.rank));
        let layers = &mut manifest.architecture.layers;
        layers.iter_mut().for_each(|layer| layer.ffn.predictor = Some(predictor));
        // Both figures are rounded to a mebibyte.
        least(&manifest).saturating_sub(without) + Bytes::mib(1).0
    }

    /// The predictors' size in a pack. Their biases count twice, since an engine copies them.
    fn predictor_bytes(&self) -> u64 {
        let matrix = |rows: usize, cols: usize| {
            let row = InputBlock::count(cols) * Format::Q8_0.block_bytes() + 2 * size_of::<f32>();
            rows.next_multiple_of(InputBlock::LEN) as u64 * row as u64
        };
        let rank = self.options.rank;
        self.shapes.iter().map(|it| matrix(rank, it.inputs) + matrix(it.neurons, rank)).sum()
    }
}

fn choose_rank(asked: Option<NonZero<usize>>, shapes: &[Shape]) -> Result<usize> {
    let most = shapes.iter().map(|shape| shape.neurons).min().unwrap_or(1);
    let usual = shapes.first().map_or(1, |shape| shape.inputs.div_ceil(4));
    match asked.map(NonZero::get) {
        None => Ok(usual.next_multiple_of(InputBlock::LEN).min(most)),
        Some(rank) if rank <= most => Ok(rank),
        Some(rank) => Err(Failure::Usage(format!(
            "--rank {rank} is more than the {most} neurons that a predictor chooses among: lower it"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scratch_that_the_disk_has_no_room_for_is_refused() {
        let job = |neurons| Job {
            model: "model".into(),
            output: std::env::temp_dir().join("out.pack"),
            shapes: vec![Shape { inputs: 64, neurons }],
            vocab: 100,
            chunk: CHUNK,
            options: Options::new(1),
            budget: Bytes(0),
            host: Bytes(0),
            weights: 0,
        };
        let texts = Texts { training: vec![0; 2000], held_out: vec![0; 200] };
        assert!(job(256).check_disk(&texts).is_ok());
        let refused = job(1 << 48).check_disk(&texts);
        assert!(matches!(refused, Err(Failure::Error(why)) if why.contains("MiB free")));
    }
}
