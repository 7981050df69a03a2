//! `--kl-divergence-base`: compares a model's logits with llama.cpp's, in a form that suits a bug
//! report.

use std::{collections::HashSet, env::consts, path::Path};

use bevy_ganglion::{
    Bytes, Tokenizer,
    lab::{BaseLogits, Comparison},
};
use serde::Serialize;

use super::Perplexity;
use crate::{
    failure::Result,
    loading::{self, Loading},
    output::{self, note},
    process,
};

/// The comparison. It includes no folder names and none of the text, so it is safe to share.
#[derive(Serialize)]
struct Report {
    version: &'static str,
    machine: String,
    model: String,
    architecture: String,
    formats: Vec<String>,
    changes_answer: bool,
    context: usize,
    chunks: usize,
    scored_tokens: usize,
    perplexity: f64,
    base_perplexity: f64,
    kl_divergence: f64,
    kl_median: f64,
    kl_p99: f64,
    kl_max: f64,
    /// The mean over each quarter of the scored positions. A wrong sliding window or RoPE setting
    /// makes it grow.
    kl_by_position: Vec<f64>,
    top1_agreement: f64,
    /// How often the model's tokenizer splits the text as llama.cpp's did.
    token_agreement: f64,
}

impl Perplexity {
    pub(super) fn compare_with_base(&self, path: &Path, most_chunks: usize) -> Result {
        let mut base = BaseLogits::open(path)?;
        let (context, chunks) = (base.context(), base.chunks().min(most_chunks));
        let kept = Bytes::from(chunks * context * size_of::<Comparison>());
        let host = Bytes(process::OWN_MEMORY.0 + base.memory().0 + kept.0);
        let builder =
            self.engine.apply(loading::builder(&self.model).context(context).host_memory(host))?;
        let (info, changes_answer) = (builder.inspect()?, builder.changes_answer());
        process::release_heap();
        let mut engine = Loading::start(builder)?.finish()?;

        let (mut rows, mut same_tokens) = (Vec::with_capacity(chunks * (context / 2)), 0.0);
        for chunk in 0..chunks {
            rows.extend(base.compare(&mut engine, chunk)?);
            same_tokens += token_agreement(engine.tokenizer(), &base.tokens(chunk)?)?;
            let so_far = mean(&rows, |it| it.kl_divergence);
            note(format_args!(
                "chunk {} of {chunks}: a KL divergence of {so_far:.6} so far",
                chunk + 1
            ));
        }
        rows.sort_by_key(|it| it.position);
        let quarters = rows.chunks(rows.len().div_ceil(4));
        let kl_by_position = quarters.map(|rows| mean(rows, |it| it.kl_divergence)).collect();
        rows.sort_by(|a, b| a.kl_divergence.total_cmp(&b.kl_divergence));
        let percentile = |share: usize| rows[(rows.len() - 1) * share / 100].kl_divergence;
        let report = Report {
            version: env!("CARGO_PKG_VERSION"),
            machine: format!(
                "{} {}, {} kernels",
                consts::OS,
                consts::ARCH,
                self.engine.kernels()?.name()
            ),
            model: bevy_ganglion::ModelSource::from(&self.model).label(),
            architecture: info.architecture,
            formats: info.formats.into_iter().map(|(format, _)| format).collect(),
            changes_answer,
            context,
            chunks,
            scored_tokens: rows.len(),
            perplexity: mean(&rows, |it| -it.log_probability).exp(),
            base_perplexity: mean(&rows, |it| -it.base_log_probability).exp(),
            kl_divergence: mean(&rows, |it| it.kl_divergence),
            kl_median: percentile(50),
            kl_p99: percentile(99),
            kl_max: percentile(100),
            kl_by_position,
            top1_agreement: mean(&rows, |it| f64::from(it.agrees)),
            token_agreement: same_tokens / chunks as f64,
        };
        if self.json { output::print_json(&report) } else { report.print() }
    }
}

impl Report {
    fn print(&self) -> Result {
        let Self { version, machine, model, architecture, context, chunks, scored_tokens, .. } =
            self;
        let Self { perplexity, base_perplexity, kl_divergence, kl_median, kl_p99, kl_max, .. } =
            self;
        let quarters: Vec<_> = self.kl_by_position.iter().map(|it| format!("{it:.6}")).collect();
        let options =
            if self.changes_answer { ", with an option that changes the output" } else { "" };
        let change = 100.0 * (perplexity / base_perplexity - 1.0);
        output::print_table(&[
            ("Ganglion", format!("{version}, {machine}{options}")),
            ("Model", format!("{model} ({architecture}; {})", self.formats.join(", "))),
            ("Scored", format!("{scored_tokens} tokens, in {chunks} chunks of {context}")),
            (
                "Perplexity",
                format!("{perplexity:.4}, against {base_perplexity:.4} ({change:+.2}%)"),
            ),
            (
                "KL divergence",
                format!(
                    "mean {kl_divergence:.6}, median {kl_median:.6}, 99% {kl_p99:.6}, max {kl_max:.6}"
                ),
            ),
            ("  by position", quarters.join(", ")),
            ("Same top token", format!("{:.2}%", 100.0 * self.top1_agreement)),
            ("Same tokenization", format!("{:.2}%", 100.0 * self.token_agreement)),
        ])
    }
}

fn mean(rows: &[Comparison], figure: impl Fn(&Comparison) -> f64) -> f64 {
    rows.iter().map(figure).sum::<f64>() / rows.len() as f64
}

/// The fraction of the adjacent pairs in `tokens` that `tokenizer` reproduces when it encodes their
/// text again. Both ends are left out, since they may be parts of words or of characters.
fn token_agreement(tokenizer: &Tokenizer, tokens: &[u32]) -> Result<f64> {
    const END: usize = 8;
    let ours = tokenizer.encode(&tokenizer.decode(tokens))?;
    let inner = tokens.get(END..tokens.len().saturating_sub(END)).unwrap_or_default();
    let pairs: HashSet<_> = ours.windows(2).collect();
    let lost = inner.windows(2).filter(|pair| !pairs.contains(pair)).count();
    Ok(1.0 - lost as f64 / inner.len().max(1) as f64)
}
