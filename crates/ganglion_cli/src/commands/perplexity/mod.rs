//! `ganglion perplexity`: how well a model predicts a text.

mod base;

use std::path::PathBuf;

use bevy_ganglion::{Engine, EngineBuilder, ErrorKind, lab::Reference};
use clap::Args;
use serde_json::json;

use crate::{
    corpus::Corpus,
    failure::{Failure, Result},
    loading::Loading,
    options::EngineOptions,
    output::{self, note},
    process,
};

/// Measure a model's perplexity on a text
#[derive(Args)]
#[command(mut_arg("text", |it| it.required(false).required_unless_present("kl_divergence_base")))]
pub struct Perplexity {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    model: PathBuf,
    #[command(flatten)]
    corpus: Corpus,
    /// Compare the model with the logits that `llama-perplexity --kl-divergence-base` saved in this
    /// file, and report the KL divergence. The text comes from the file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["text", "ctx"])]
    kl_divergence_base: Option<PathBuf>,
    /// Print one JSON object. If an option changes the model's output (such as --kv-cache q8), also
    /// run the exact model and report the KL divergence from it
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineOptions,
}

impl Perplexity {
    pub fn execute(self) -> Result {
        if let Some(path) = &self.kl_divergence_base {
            return self.compare_with_base(path, self.corpus.chunks.get());
        }
        let input = self.corpus.open()?;
        let builder = self.engine.apply(self.corpus.builder(&self.model))?;
        let exact = (self.json && builder.changes_answer()).then(|| builder.exact());
        let loading = Loading::start(builder)?;
        let chunks = self.corpus.chunks(input, loading.engine.tokenizer())?;
        let (loading, reference) = match exact {
            None => (loading, None),
            Some(exact) => {
                // The budget has room for one tokenizer.
                drop(loading.convert()?);
                let reference = score_exactly(exact, &chunks)?;
                process::release_heap();
                (Loading::start(self.engine.apply(self.corpus.builder(&self.model))?)?, reference)
            }
        };
        let mut engine = loading.finish()?;

        let mut object = if let Some(mut reference) = reference {
            let quality = reference.compare(&mut engine)?;
            json!({
                "perplexity": quality.perplexity,
                "scored_tokens": quality.scored_tokens,
                "kl_divergence": quality.kl_divergence,
                "top1_agreement": quality.top1_agreement,
            })
        } else {
            let (mut losses, count) = (Losses::default(), chunks.len());
            for (done, chunk) in (1..).zip(&chunks) {
                losses.add(chunk, &mut engine)?;
                note(format_args!("chunk {done} of {count}: {:.4} so far", losses.perplexity()));
            }
            if !self.json {
                return output::print(format_args!("{:.4}\n", losses.perplexity()));
            }
            json!({"perplexity": losses.perplexity(), "scored_tokens": losses.count})
        };
        object["accelerated_share"] = engine.accelerated_share().into();
        object["peak_rss_bytes"] = process::peak_resident().into();
        output::print_json(&object)
    }
}

/// The exact model's logits, unless the budget is too small for that model.
fn score_exactly(exact: EngineBuilder, chunks: &[Vec<u32>]) -> Result<Option<Reference>> {
    let prepared = match exact.prepare() {
        Err(error) if matches!(error.kind(), ErrorKind::BudgetTooSmall { .. }) => {
            note(format_args!(
                "note: the KL divergence is skipped, since the exact model cannot run: {error}"
            ));
            return Ok(None);
        }
        prepared => prepared?,
    };
    process::release_heap();
    note("Scoring with the exact model first");
    Ok(Some(Reference::new(&mut prepared.load()?, chunks.iter().map(Vec::as_slice))?))
}

/// The negative log-likelihoods of the tokens scored so far.
#[derive(Default)]
struct Losses {
    sum: f64,
    count: usize,
}

impl Losses {
    fn add(&mut self, chunk: &[u32], engine: &mut Engine) -> Result {
        // The last token is only ever predicted.
        for logits in engine.score(&chunk[..chunk.len() - 1], chunk.len() / 2)? {
            let logits = logits?;
            let next = chunk[logits.position() + 1];
            self.sum -= logits.log_probability(next).ok_or_else(|| {
                Failure::Error(format!("token {next} is outside the model's vocabulary"))
            })?;
            self.count += 1;
        }
        Ok(())
    }

    fn perplexity(&self) -> f64 {
        (self.sum / self.count as f64).exp()
    }
}
