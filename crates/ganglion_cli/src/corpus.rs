//! A text to score, cut into chunks.
//!
//! The text is tokenized without a chat template, and each chunk is run independently. Only the
//! second half of a chunk is scored, so each scored token has at least half a chunk of context.

use std::{
    num::NonZero,
    path::{Path, PathBuf},
};

use bevy_ganglion::{Bytes, EngineBuilder, Tokenizer};
use clap::{Args, builder::RangedU64ValueParser};

use crate::{
    failure::{Failure, Result},
    input::{self, TextInput},
    loading, process,
};

/// The options of the commands that score a text.
#[derive(Args)]
pub struct Corpus {
    /// Text file to score
    #[arg(long, value_name = "FILE", required = true)]
    text: Option<PathBuf>,
    /// Length of each chunk, in tokens
    #[arg(long, value_name = "N", default_value_t = 512)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(4..))]
    ctx: usize,
    /// Number of chunks to score, from the start of the text
    #[arg(long, value_name = "N", default_value = "8")]
    pub chunks: NonZero<usize>,
}

impl Corpus {
    pub fn open(&self) -> Result<TextInput> {
        TextInput::open(self.path())
    }

    /// A builder for `model`, with room for a chunk and the text.
    pub fn builder(&self, model: &Path) -> EngineBuilder {
        let text = input::token_memory(self.path(), self.wanted_tokens());
        let host = Bytes(process::OWN_MEMORY.0.saturating_add(text));
        loading::builder(model).context(self.ctx).host_memory(host)
    }

    fn path(&self) -> &Path {
        self.text.as_deref().expect("only `--kl-divergence-base` stands in for it")
    }

    fn wanted_tokens(&self) -> usize {
        self.ctx.saturating_mul(self.chunks.get())
    }

    /// The tokens of each chunk.
    pub fn chunks(&self, mut input: TextInput, tokenizer: &Tokenizer) -> Result<Vec<Vec<u32>>> {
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
        Ok(tokens.chunks(ctx).map(<[u32]>::to_vec).collect())
    }
}
