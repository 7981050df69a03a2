//! The logits that `llama-perplexity --kl-divergence-base` saves, and how far an engine strays from them.
//!
//! | Field | Contents, all little-endian |
//! |---|---|
//! | Header | `_logits_`, and as 32-bit numbers the length of a chunk, of the vocabulary, and the number of chunks |
//! | Tokens | 32 bits for each token of each chunk |
//! | Rows | One for each position from a chunk's middle to its last but one: two floats, `scale` and `floor`, and 16 bits for each token of the vocabulary, whose number is rounded up to even. A log-probability is `floor + scale * code` |

use std::{
    fmt::Display,
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use bytemuck::Pod;

use super::quality::{likeliest, scored_part};
use crate::{Bytes, Engine, Error, ErrorKind, Result, engine::reply::scores::log_sum_exp};

const MAGIC: &[u8; 8] = b"_logits_";
const HEADER_BYTES: u64 = 20;
/// llama.cpp leaves lower log-probabilities out of a divergence, since its codes do not reach them.
const MIN_LOG_PROBABILITY: f32 = -16.0;

/// A file of logits that llama.cpp saved for a text, for checking that an engine computes the same predictions.
#[derive(Debug)]
pub struct BaseLogits {
    file: File,
    path: PathBuf,
    context: usize,
    vocab: usize,
    /// How many chunks it has the tokens of.
    stated_chunks: usize,
    /// How many of those have all their rows.
    whole_chunks: usize,
}

/// How an engine's prediction of one token compares with that in some [`BaseLogits`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The index in its chunk of the last token that the model had seen.
    pub position: usize,
    /// The natural logarithm of the probability that the engine gave the next token.
    pub log_probability: f64,
    /// The same log-probability according to the file. If the file only records that it was below the
    /// row's floor, this is the lower of the floor and the engine's value.
    pub base_log_probability: f64,
    /// The Kullback-Leibler divergence from the file's prediction, in nats, as llama.cpp sums it.
    pub kl_divergence: f64,
    /// Whether the engine's top token is also a top token in the file, whose rounding can create ties.
    pub agrees: bool,
}

impl BaseLogits {
    /// Opens the file. If llama.cpp did not finish writing it, only its complete [chunks](Self::chunks) are used.
    ///
    /// # Errors
    ///
    /// If it cannot be read, is of another kind, or has no whole chunk.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable =
            |cause| problem(path, ErrorKind::NotFound, format_args!("cannot read it: {cause}"));
        let (mut file, mut header) = (File::open(path).map_err(unreadable)?, Vec::new());
        (&mut file).take(HEADER_BYTES).read_to_end(&mut header).map_err(unreadable)?;
        let Some((&[context, vocab, chunks], [])) =
            header.strip_prefix(MAGIC).map(|sizes| sizes.as_chunks::<4>())
        else {
            let message = "it is not a file that `llama-perplexity --kl-divergence-base` wrote";
            return Err(problem(path, ErrorKind::InvalidInput, message));
        };
        let [context, vocab, chunks] =
            [context, vocab, chunks].map(|it| i32::from_le_bytes(it).max(0) as usize);
        let len = file.metadata().map_err(unreadable)?.len();
        let mut base = Self {
            file,
            path: path.to_owned(),
            context,
            vocab,
            stated_chunks: chunks,
            whole_chunks: 0,
        };
        if context >= 3 && vocab > 0 {
            let whole = len.saturating_sub(base.rows_at(0)) / base.chunk_bytes();
            base.whole_chunks = whole.min(chunks as u64) as usize;
        }
        if base.chunks() == 0 {
            let message = "it has the logits of no whole chunk: let `llama-perplexity` finish one";
            return Err(problem(path, ErrorKind::Damaged, message));
        }
        Ok(base)
    }

    /// The number of tokens in a chunk.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The number of chunks that can be compared.
    pub fn chunks(&self) -> usize {
        self.whole_chunks
    }

    /// The memory that [comparing](Self::compare) a chunk needs, in addition to the engine's.
    pub fn memory(&self) -> Bytes {
        (8 * self.vocab + 2 * self.context * size_of::<Comparison>()).into()
    }

    /// The tokens of a `chunk`, as llama.cpp's tokenizer made them.
    ///
    /// # Errors
    ///
    /// If there is no such chunk, or the file cannot be read.
    pub fn tokens(&mut self, chunk: usize) -> Result<Vec<u32>> {
        if chunk >= self.chunks() {
            return Err(problem(
                &self.path,
                ErrorKind::InvalidInput,
                format_args!("it has no chunk {chunk}"),
            ));
        }
        let mut tokens = vec![0; self.context];
        self.read(HEADER_BYTES + 4 * chunk as u64 * self.context as u64, &mut tokens)?;
        Ok(tokens)
    }

    /// Scores a `chunk` with an `engine`, and compares each prediction after its middle.
    ///
    /// # Errors
    ///
    /// As [`tokens`](Self::tokens) and [`Engine::score`], or if the model has another vocabulary.
    pub fn compare(&mut self, engine: &mut Engine, chunk: usize) -> Result<Vec<Comparison>> {
        let (first, mut text) = (self.tokens(0)?[0], self.tokens(chunk)?);
        // A text that starts with BOS has that in place of each chunk's first token.
        if engine.tokenizer().is_control(first)
            && engine.tokenizer().encode("")?.starts_with(&[first])
        {
            text[0] = first;
        }
        let (tokens, from) = scored_part(&text);
        let (mut codes, mut base) = (vec![0_u16; self.row_bytes() / 2], vec![0.0; self.vocab]);
        let starts = (self.rows_at(chunk)..).step_by(self.row_bytes());
        let compare = |(row, start): (Result<crate::Logits>, u64)| {
            let row = row?;
            let (logits, next) = (row.values(), text[row.position() + 1] as usize);
            if logits.len() != self.vocab || next >= self.vocab {
                let (ours, theirs) = (logits.len(), self.vocab);
                let message = format_args!(
                    "it is for another model: its vocabulary has {theirs} tokens, not {ours}"
                );
                return Err(problem(&self.path, ErrorKind::InvalidInput, message));
            }
            self.read(start, &mut codes)?;
            let [scale, floor]: [f32; 2] =
                bytemuck::pod_read_unaligned(bytemuck::cast_slice(&codes[..4]));
            base.iter_mut()
                .zip(&codes[4..])
                .for_each(|(it, &code)| *it = floor + scale * f32::from(code));
            let total = log_sum_exp(logits);
            let terms = base.iter().zip(logits).filter(|it| *it.0 > MIN_LOG_PROBABILITY);
            let terms = terms.map(|(&base, &own)| (f64::from(base), f64::from(own) - total));
            let (own, theirs) = (f64::from(logits[next]) - total, f64::from(base[next]));
            Ok(Comparison {
                position: row.position(),
                log_probability: own,
                base_log_probability: if codes[4 + next] == 0 { theirs.min(own) } else { theirs },
                kl_divergence: terms.map(|(base, own)| base.exp() * (base - own)).sum(),
                agrees: likeliest(logits).map(|it| base[it]) == likeliest(&base).map(|it| base[it]),
            })
        };
        engine.score(tokens, from)?.zip(starts).map(compare).collect()
    }

    fn row_bytes(&self) -> usize {
        2 * self.vocab.next_multiple_of(2) + 8
    }

    fn chunk_bytes(&self) -> u64 {
        ((self.context - 1 - self.context / 2) as u64).saturating_mul(self.row_bytes() as u64)
    }

    fn rows_at(&self, chunk: usize) -> u64 {
        HEADER_BYTES
            + 4 * self.stated_chunks as u64 * self.context as u64
            + chunk as u64 * self.chunk_bytes()
    }

    fn read<T: Pod>(&mut self, at: u64, out: &mut [T]) -> Result<()> {
        let read = self
            .file
            .seek(SeekFrom::Start(at))
            .and_then(|_| self.file.read_exact(bytemuck::cast_slice_mut(out)));
        read.map_err(|cause| {
            problem(&self.path, ErrorKind::System, format_args!("cannot read it: {cause}"))
        })
    }
}

fn problem(path: &Path, kind: ErrorKind, message: impl Display) -> Error {
    Error::new(kind, message).about(&path.to_string_lossy())
}
