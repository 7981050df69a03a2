//! How far an engine's predictions diverge from the exact model's.
//!
//! Two engines may not fit in memory together, so the exact one's logits wait in a temporary file.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, Write},
    path::Path,
};

use ganglion_model::Cache;
use ganglion_runtime::Task;

use crate::{
    Dense, Engine, EngineBuilder, Error, ErrorKind, KvCacheFormat, Policy, Result, Routing,
    engine::reply::scores::log_sum_exp,
};

/// An engine's logits for some texts, to compare other engines with.
///
/// Each text is run separately, and only its second half is scored, so that every scored token has at
/// least half the text as context. The logits take four bytes per scored token per vocabulary entry.
/// They are kept in a temporary file in the cache folder, which is deleted when this is dropped.
#[derive(Debug)]
pub struct Reference {
    texts: Vec<Vec<u32>>,
    vocab: usize,
    logits: File,
}

/// How an engine compares with a [`Reference`]. Each figure is a mean over the scored tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Quality {
    /// How many tokens were scored.
    pub scored_tokens: usize,
    /// The engine's own perplexity on them.
    pub perplexity: f64,
    /// The Kullback-Leibler divergence of its predictions from the reference's, in nats.
    pub kl_divergence: f64,
    /// How often its likeliest token was the reference's, from 0 to 1.
    pub top1_agreement: f64,
    /// The bytes read from flash per token. Only [`Reference::compare_by_token`] measures this.
    pub flash_bytes_per_token: Option<f64>,
}

impl EngineBuilder {
    /// A builder for the same model and budget, without any setting that can change the output.
    ///
    /// It has no sticky routing, 8-bit KV cache, trained predictor, accelerator or policy, and no plan,
    /// trace or recording.
    pub fn exact(&self) -> Self {
        let mut exact = self.duplicate().routing(Routing::Exact).kv_cache(KvCacheFormat::F16);
        exact.budget = exact.plan.take().map_or(exact.budget, |plan| plan.memory().into());
        (exact.config.policy, exact.has_policy) = (Policy::default(), false);
        (exact.config.record, exact.trace_memory) = (None, None);
        exact.trained_predictor(false).dense(Dense::Cpu)
    }

    /// Whether a setting that changes the answer is on. A policy is taken not to.
    #[doc(hidden)]
    pub fn changes_answer(&self) -> bool {
        self.config.routing != Routing::Exact
            || self.kv_cache != KvCacheFormat::F16
            || self.config.trained_predictor
            || self.dense_request().is_some()
    }
}

impl Reference {
    /// Scores `texts` of tokens with an `engine`, which is usually an [exact](EngineBuilder::exact) one.
    ///
    /// # Errors
    ///
    /// If there is no text, one has fewer than 3 tokens or more than the context holds, or the file
    /// cannot be written.
    pub fn new(
        engine: &mut Engine,
        texts: impl IntoIterator<Item: Into<Vec<u32>>>,
    ) -> Result<Self> {
        let texts: Vec<Vec<u32>> = texts.into_iter().map(Into::into).collect();
        if texts.iter().map(Vec::len).min().unwrap_or(0) < 3 {
            return Err(Error::invalid("a reference needs one or more texts of at least 3 tokens"));
        }
        let (mut logits, mut vocab) = (temporary_file(engine.cache_folder.as_deref())?, 0);
        for text in &texts {
            let (tokens, from) = scored_part(text);
            for row in engine.score(tokens, from)? {
                let row = row?;
                vocab = row.values().len();
                logits.write_all(bytemuck::cast_slice(row.values())).map_err(file_error)?;
            }
        }
        Ok(Self { texts, vocab, logits })
    }

    /// Scores the same texts with another `engine`, as [`Engine::score`] does.
    ///
    /// # Errors
    ///
    /// If it cannot score them, or has another vocabulary.
    pub fn compare(&mut self, engine: &mut Engine) -> Result<Quality> {
        let quality = self.compare_with(engine, |from| Task::Score { from })?;
        Ok(Quality { flash_bytes_per_token: None, ..quality })
    }

    /// Like [`compare`](Self::compare), but with one step per token, as in decoding. This is slower,
    /// and also measures how much decoding reads from flash.
    ///
    /// # Errors
    ///
    /// As [`compare`](Self::compare).
    pub fn compare_by_token(&mut self, engine: &mut Engine) -> Result<Quality> {
        self.compare_with(engine, |from| Task::ScoreByToken { from })
    }

    fn compare_with(&mut self, engine: &mut Engine, task: fn(usize) -> Task) -> Result<Quality> {
        self.logits.rewind().map_err(file_error)?;
        let mut exact = vec![0.0_f32; self.vocab];
        let (mut count, mut loss, mut divergence, mut agreed, mut bytes) = (0, 0.0, 0.0, 0, 0);
        for text in &self.texts {
            let (tokens, from) = scored_part(text);
            let mut scores = engine.start_scoring(tokens, from, task(from))?;
            for row in &mut scores {
                let row = row?;
                let next = row.log_probability(text[row.position() + 1]);
                let Some(next) = next.filter(|_| row.values().len() == self.vocab) else {
                    return Err(Error::invalid("the model's vocabulary is not the reference's"));
                };
                self.logits.read_exact(bytemuck::cast_slice_mut(&mut exact)).map_err(file_error)?;
                count += 1;
                loss -= next;
                divergence += kl_divergence(&exact, row.values());
                agreed += usize::from(likeliest(&exact) == likeliest(row.values()));
            }
            bytes += scores.usage.decode_flash_bytes();
        }
        // Each text's first logits come with its first half.
        let steps = (count - self.texts.len()).max(1);
        Ok(Quality {
            scored_tokens: count,
            perplexity: (loss / count as f64).exp(),
            kl_divergence: divergence / count as f64,
            top1_agreement: agreed as f64 / count as f64,
            flash_bytes_per_token: Some(bytes as f64 / steps as f64),
        })
    }
}

impl Quality {
    /// Plots KL divergence against MiB read per token as SVG, with one line for each name.
    #[cfg(feature = "figures")]
    pub fn plot(title: &str, results: &[(&str, Self)]) -> String {
        let points = results.iter().filter_map(|&(name, it)| {
            Some((name, (it.flash_bytes_per_token? / f64::from(1 << 20), it.kl_divergence)))
        });
        super::plot(title, ["Read for each token, MiB", "KL divergence, nats"], points)
    }
}

/// A text's tokens that the model sees, and the first position whose prediction counts.
pub(super) fn scored_part(text: &[u32]) -> (&[u32], usize) {
    (&text[..text.len() - 1], text.len() / 2)
}

/// The divergence of the distribution of some `other` logits from that of the `exact` ones, in nats.
pub fn kl_divergence(exact: &[f32], other: &[f32]) -> f64 {
    let (exact_sum, other_sum) = (log_sum_exp(exact), log_sum_exp(other));
    let terms = exact.iter().zip(other).map(|(&exact, &other)| {
        let log_chance = f64::from(exact) - exact_sum;
        log_chance.exp() * (log_chance - (f64::from(other) - other_sum))
    });
    terms.sum()
}

/// The index of the highest logit.
pub fn likeliest(logits: &[f32]) -> Option<usize> {
    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]))
}

/// Creates the file in the cache folder, because the system's temporary folder may be in RAM.
fn temporary_file(cache_folder: Option<&Path>) -> Result<File> {
    let cache = cache_folder.map_or_else(Cache::from_env, |folder| Ok(Cache::new(folder)));
    let folder = cache.map_err(Error::model)?.profiles_folder();
    fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(folder)).map_err(file_error)
}

fn file_error(cause: io::Error) -> Error {
    let problem = "cannot keep the reference's logits in the cache folder";
    Error::new(ErrorKind::System, format!("{problem}: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divergence_is_weighted_by_the_exact_distribution() {
        // A fair coin, against one that falls 9 to 1: ½ ln(5/9) + ½ ln 5.
        let found = kl_divergence(&[1000.0, 1000.0], &[9_f32.ln(), 0.0]);
        assert!((found - (5.0_f64 / 3.0).ln()).abs() < 1e-6, "{found}");
    }
}
