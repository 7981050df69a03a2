//! `ganglion train-predictor`: writes a pack whose layers predict which of their neurons will fire.
//!
//! Three stages use the memory budget in turn: the exact model runs over the texts, each layer's
//! predictor is trained, and the written pack runs over the held-out text with its predictors. Data
//! passes between the stages in unnamed temporary files, so nothing is left behind however the
//! process ends.

mod collect;
mod fit;
mod job;
mod judge;
mod report;
mod texts;
mod watch;

use std::{num::NonZero, path::PathBuf};

use bevy_ganglion::Bytes;
use clap::{Args, builder::RangedU64ValueParser};
use ganglion_train::MIN_SAMPLES;

use crate::{
    failure::Result,
    loading::{self, Loading},
    options::Resources,
    output::{mebibytes, note},
};
use job::Job;
use report::Report;
use texts::Texts;
use watch::Watch;

/// Train neuron activation predictors for a ReLU model, for use with --predictor
#[derive(Args)]
pub struct TrainPredictor {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    model: PathBuf,
    /// Text file to train on. It should resemble the text that the model will process
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Where to write the pack
    #[arg(short, long, value_name = "FILE.pack")]
    output: PathBuf,
    /// Rank (hidden width) of each predictor [default: a quarter of the model's hidden size]
    #[arg(long, value_name = "N")]
    rank: Option<NonZero<usize>>,
    /// Target recall: the fraction of the active neurons that a predictor should find
    #[arg(long, value_name = "R", default_value_t = 0.95, value_parser = share)]
    recall: f64,
    /// Maximum number of tokens to train on, from the start of the text
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(MIN_SAMPLES as u64..))]
    tokens: usize,
    /// Text file to evaluate the predictors on [default: a part of --text that is held out of
    /// training]
    #[arg(long, value_name = "FILE")]
    held_out: Option<PathBuf>,
    /// Training seed. The same seed gives the same pack
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    resources: Resources,
}

impl TrainPredictor {
    pub fn execute(self) -> Result {
        let inputs = Texts::open(&self)?;
        let job = Job::new(&self)?;

        let collecting = Watch::new();
        let builder = job.apply(self.resources.apply(loading::builder(&self.model)));
        let loading = Loading::start(builder.observe(collecting.observer()))?;
        let texts = inputs.tokenize(loading.engine.tokenizer(), self.tokens)?;
        job.check_disk(&texts)?;
        let loading = loading.convert()?;
        // The conversion may have been to the same disk.
        job.check_disk(&texts)?;
        let source = fit::open_source(&loading.engine)?;
        let mut collected = collect::collect(loading.finish()?, &collecting, &job, &texts)?;

        let (size, alone) = fit::write(source, &mut collected, &job)?;
        note(format_args!("Wrote {} ({:.1} MiB)", self.output.display(), mebibytes(size)));

        let judgement = judge::judge(collected, &job, &texts.held_out)?;
        Report { job: &job, texts: &texts, size: Bytes(size), alone, judgement }.print(self.json)
    }
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or("give a fraction above 0 and up to 1, such as 0.95")
}
