//! `ganglion inspect`: what a model is and what it needs, from its metadata.

use std::path::PathBuf;

use bevy_ganglion::{Bytes, MemoryNeeds, ModelInfo, Sparsity};
use clap::Args;
use serde_json::{Map, Value, json};

use crate::{
    failure::Result,
    loading,
    options::GenerationOptions,
    output::{self, mebibytes},
};

/// Show a model's architecture and memory requirements, without downloading its weights
#[derive(Args)]
#[command(mut_arg("memory", |memory| memory.hide(true)))]
pub struct Inspect {
    /// A Hugging Face Hub id (owner/name), ollama:NAME, a model folder, a GGUF file or a pack
    model: PathBuf,
    /// Read the whole pack and verify its checksums
    #[arg(long)]
    verify: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: GenerationOptions,
}

impl Inspect {
    pub fn execute(self) -> Result {
        let builder = self.engine.apply(loading::builder(&self.model))?;
        let info = builder.inspect()?;
        if self.verify {
            builder.verify()?;
        }
        if self.json { self.print_json(&info) } else { self.print_table(&info) }
    }

    fn print_json(&self, info: &ModelInfo) -> Result {
        let formats: Map<_, _> =
            info.formats.iter().map(|(name, size)| (name.clone(), Value::from(size.0))).collect();
        let memory = info.memory;
        let sparsity = info.sparsity.as_ref().map(|sparsity| {
            json!({
                "activation": sparsity.activation,
                "predictor_rank": sparsity.predictor_rank,
                "predictor_is_trained": sparsity.predictor_is_trained,
                "firing": sparsity.firing,
            })
        });
        output::print_json(&json!({
            "model": info.name,
            "architecture": info.architecture,
            "parameters": info.parameters,
            "layers": info.layers,
            "hidden": info.hidden,
            "heads": info.heads,
            "kv_heads": info.kv_heads,
            "experts": info.experts,
            "active_experts": info.active_experts,
            "sparsity": sparsity,
            "vocab": info.vocab,
            "longest_context": info.longest_context,
            "has_template": info.has_template,
            "clusters": info.clusters,
            "weight_bytes": info.weights.0,
            "feed_forward_bytes": info.feed_forward.0,
            "format_bytes": formats,
            "pack": info.pack.as_deref().map(|path| path.to_string_lossy()),
            "in_place": info.is_in_place,
            "verified": self.verify,
            "context": memory.context,
            "least_memory_bytes": memory.least.0,
            "pinned_memory_bytes": memory.pinned.0,
            "fixed_weight_bytes": memory.fixed_weights.0,
            "kv_cache_bytes": memory.kv_cache.0,
            "streaming_bytes": memory.streaming.0,
            "other_bytes": memory.other.0,
            "whole_model_memory_bytes": memory.whole_model.0,
        }))
    }

    fn print_table(&self, info: &ModelInfo) -> Result {
        let ModelInfo { layers, hidden, heads, kv_heads, experts, active_experts, .. } = info;
        let MemoryNeeds { least, whole_model, context, .. } = info.memory;
        let size = |bytes: Bytes| format!("{:.1} MiB", mebibytes(bytes.0));
        let formats: Vec<_> =
            info.formats.iter().map(|(name, bytes)| format!("{name} {}", size(*bytes))).collect();
        let feed_forward = match experts {
            1 if info.sparsity.is_some() => "sparse".to_owned(),
            1 => "dense".to_owned(),
            _ => format!("{active_experts} of {experts} experts per token"),
        };
        let pack = match &info.pack {
            Some(path) if self.verify => format!("{}, which matches its checksums", path.display()),
            Some(path) => path.display().to_string(),
            None if info.is_in_place => {
                "none: the file runs in place, and has no checksums".to_owned()
            }
            None => "not converted yet".to_owned(),
        };
        let template = if info.has_template { "a" } else { "no" };
        let mut rows = vec![
            ("Model", info.name.clone()),
            (
                "Architecture",
                format!("{}, {:.1}M parameters", info.architecture, info.parameters as f64 / 1e6),
            ),
            (
                "Layers",
                format!("{layers}, {hidden} wide, with {heads} heads and {kv_heads} KV heads"),
            ),
            ("Feed-forward", format!("{feed_forward}, in {} clusters", info.clusters)),
        ];
        rows.extend(info.sparsity.iter().flat_map(sparsity_rows));
        rows.extend([
            ("Vocabulary", format!("{} tokens, with {template} chat template", info.vocab)),
            ("Longest context", format!("{} tokens", info.longest_context)),
            ("Weights", format!("{} ({})", size(info.weights), formats.join(", "))),
            ("Pack", pack),
            ("Minimum budget", format!("{least}, with a context of {context} tokens")),
            ("  fixed weights", size(info.memory.fixed_weights)),
            ("  KV cache", size(info.memory.kv_cache)),
            ("  streaming", size(info.memory.streaming)),
            ("  other", size(info.memory.other)),
            ("Pinned in", format!("{} (keeps the fixed weights in memory)", info.memory.pinned)),
            ("Held whole in", format!("{whole_model} (keeps all the weights in memory)")),
        ]);
        output::print_table(&rows)
    }
}

fn sparsity_rows(sparsity: &Sparsity) -> [(&'static str, String); 3] {
    let predictor = match sparsity.predictor_rank {
        Some(rank) if sparsity.predictor_is_trained => {
            format!("trained, of rank {rank}, and used with --predictor")
        }
        Some(rank) => format!("the model's own, of rank up to {rank}"),
        None => "none".to_owned(),
    };
    let profile = sparsity.firing.map_or("none".to_owned(), |share| {
        format!("a token needs {:.1}% of the neurons", 100.0 * share)
    });
    [
        ("  activation", sparsity.activation.clone()),
        ("  predictor", predictor),
        ("  profile", profile),
    ]
}
