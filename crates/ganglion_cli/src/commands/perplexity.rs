//! `ganglion perplexity`: how well a model predicts a text.
//!
//! The text is tokenized as it stands and cut into chunks, each of which is run by itself. Only the
//! tokens after a chunk's middle are scored, so each has half a chunk of context or more.

use std::{num::NonZero, path::PathBuf};

use bevy_ganglion::{Bytes, Engine, Tokenizer};
use clap::{Args, builder::RangedU64ValueParser};
use serde_json::json;

use crate::{
    failure::{Failure, Result},
    input::{self, TextInput},
    loading::{self, Loading},
    options::Running,
    output::{self, note},
    process,
};

/// Measure how well a model predicts a text
#[derive(Args)]
pub struct Perplexity {
    /// A hub id, ollama:NAME, a folder, a GGUF file or a pack
    model: PathBuf,
    /// The file to score
    #[arg(long, value_name = "F")]
    text: PathBuf,
    /// The length of a chunk, in tokens
    #[arg(long, value_name = "N", default_value_t = 512)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(4..))]
    ctx: usize,
    /// How many chunks to score, from the start of the text
    #[arg(long, value_name = "N", default_value = "8")]
    chunks: NonZero<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: Running,
}

impl Perplexity {
    pub fn execute(self) -> Result {
        let input = TextInput::open(&self.text)?;
        let builder =
            loading::builder(&self.model).context(self.ctx).host_memory(self.host_memory());
        let loading = Loading::start(self.engine.apply(builder)?)?;
        let tokens = self.tokenize(input, loading.engine.tokenizer())?;
        let mut engine = loading.finish()?;

        let (mut losses, chunks) = (Losses::default(), self.chunks);
        for (done, chunk) in (1..).zip(tokens.chunks(self.ctx)) {
            losses.add(chunk, &mut engine)?;
            note(format_args!("chunk {done} of {chunks}: {:.4} so far", losses.perplexity()));
        }
        if !self.json {
            return output::print(format_args!("{:.4}\n", losses.perplexity()));
        }
        output::print_json(&json!({
            "perplexity": losses.perplexity(),
            "scored_tokens": losses.count,
            "accelerated_share": engine.accelerated_share(),
            "peak_rss_bytes": process::peak_resident(),
        }))
    }

    fn wanted_tokens(&self) -> usize {
        self.ctx.saturating_mul(self.chunks.get())
    }

    fn host_memory(&self) -> Bytes {
        let text = input::token_memory(&self.text, self.wanted_tokens());
        Bytes(process::OWN_MEMORY.0.saturating_add(text))
    }

    /// The tokens of all the chunks.
    fn tokenize(&self, mut input: TextInput, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let (wanted, ctx, chunks) = (self.wanted_tokens(), self.ctx, self.chunks);
        let tokens = input.tokens(tokenizer, wanted)?;
        if tokens.len() < wanted {
            let problem = format!(
                "it has {} tokens, and {chunks} chunks of {ctx} need {wanted}: \
                 give a longer text, or lower --chunks or --ctx",
                tokens.len()
            );
            return Err(Failure::in_file(input.name(), problem));
        }
        Ok(tokens)
    }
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
