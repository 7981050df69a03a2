//! What a model is, and what it needs.

use std::{collections::HashMap, path::PathBuf};

use ganglion_model::{Activation, Layout, Manifest, Tensor};

use super::{demand::Demand, source::Found};
use crate::{Bytes, EngineBuilder, Result, Tokenizer};

/// A model's description, from [`EngineBuilder::inspect`].
///
/// Where layers differ, a figure is the largest of any layer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// Its path, its pack's, or its hub id with the tag of any GGUF file that was chosen.
    pub name: String,
    /// The family, as `transformers` spells its `model_type`.
    pub architecture: String,
    /// The number of weights in its matrices.
    pub parameters: u64,
    /// The number of layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The number of experts in a layer, which is 1 in a dense model.
    pub experts: usize,
    /// How many of them a token passes through.
    pub active_experts: usize,
    /// How its neurons are skipped, if its activation gives exact zeros.
    pub sparsity: Option<Sparsity>,
    /// The number of logits.
    pub vocab: usize,
    /// The longest sequence that it was made for.
    pub longest_context: usize,
    /// Whether it has a chat template.
    pub has_template: bool,
    /// The number of clusters: the units in which weights are read and cached.
    pub clusters: usize,
    /// The size of its weights once converted.
    pub weights: Bytes,
    /// How much of that is feed-forward weights, which are the first to be left on flash.
    pub feed_forward: Bytes,
    /// How much of the whole is in each format, largest first.
    pub formats: Vec<(String, Bytes)>,
    /// Its pack, if it is one or has been converted to one.
    pub pack: Option<PathBuf>,
    /// Whether it is a GGUF file that runs [where it lies](EngineBuilder::in_place), which is at `name`.
    pub is_in_place: bool,
    /// The memory that it needs with the builder's settings.
    pub memory: MemoryNeeds,
}

/// What a sparse model's description adds.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sparsity {
    /// `ReLU`, `dReLU`, `FATReLU` or `shifted ReLU`.
    pub activation: String,
    /// The rank of its predictors, if it has them.
    pub predictor_rank: Option<usize>,
    /// Whether they are [trained](crate::EngineBuilder::trained_predictor) ones, and not its own.
    pub predictor_is_trained: bool,
    /// The share of all its neurons that a token needs on average, once it has been profiled.
    pub firing: Option<f32>,
}

/// The budgets that a model can run in. The four parts add up to [`least`](Self::least).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryNeeds {
    /// The least budget that is accepted. It is the same before and after conversion.
    pub least: Bytes,
    /// The least budget that keeps in memory the weights that every token needs. Below it some of
    /// those are read again for each token, which is much slower.
    pub pinned: Bytes,
    /// The least budget with which no weight is read after the start.
    pub whole_model: Bytes,
    /// The context that these figures are for, in tokens.
    pub context: usize,
    /// The room that the weights that every token needs stream through, and any draft model.
    pub fixed_weights: Bytes,
    /// The KV cache when the context is full.
    pub kv_cache: Bytes,
    /// The fewest buffers that the other weights can stream through.
    pub streaming: Bytes,
    /// The tokenizer, activations, threads and the host's share; or what a conversion needs, if
    /// that is more than running does.
    pub other: Bytes,
}

impl EngineBuilder {
    /// Describes the model, and the memory that it needs with these settings. No weight is read.
    ///
    /// # Errors
    ///
    /// If the model or its tokenizer is missing, damaged or unsupported.
    pub fn inspect(&self) -> Result<ModelInfo> {
        let (mut model, draft) = (self.find()?, self.find_draft()?);
        model.drop_head();
        let mut manifest = model.manifest()?;
        manifest.drop_draft_head();
        let (demand, tokenizer) =
            Demand::assess((&model, &manifest), draft.as_ref(), self, self.parse_limit())?;
        Ok(ModelInfo::new(&model, &manifest, &tokenizer, demand.needs()))
    }
}

impl ModelInfo {
    fn new(model: &Found, manifest: &Manifest, tokenizer: &Tokenizer, memory: MemoryNeeds) -> Self {
        let Manifest { architecture, layout, .. } = manifest;
        let attention = architecture.layers.iter().filter_map(|layer| layer.mixer.attention());
        let routing = architecture.layers.iter().filter_map(|layer| layer.ffn.routing);

        let mut sizes = HashMap::new();
        for tensor in matrices(layout) {
            *sizes.entry(tensor.format).or_insert(0) += tensor.bytes();
        }
        let mut formats: Vec<_> =
            sizes.into_iter().map(|(format, size)| (format.to_string(), Bytes(size))).collect();
        formats.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));

        Self {
            name: model.name().to_owned(),
            architecture: architecture.name.clone(),
            parameters: matrices(layout)
                .map(|tensor| tensor.rows as u64 * tensor.cols as u64)
                .sum(),
            layers: architecture.layers.len(),
            hidden: architecture.hidden,
            heads: attention.clone().map(|attention| attention.heads).max().unwrap_or(0),
            kv_heads: attention.map(|attention| attention.kv_heads).max().unwrap_or(0),
            experts: routing.clone().map(|routing| routing.experts).max().unwrap_or(1),
            active_experts: routing.map(|routing| routing.active).max().unwrap_or(1),
            sparsity: Sparsity::new(manifest),
            vocab: architecture.vocab,
            longest_context: architecture.context,
            has_template: tokenizer.has_template(),
            clusters: layout.clusters().count(),
            weights: Bytes(manifest.weight_bytes()),
            feed_forward: Bytes(layout.clusters().map(|it| it.extent.padded_len()).sum()),
            formats,
            pack: model.pack().and_then(|pack| pack.path()).map(Into::into),
            is_in_place: layout.in_place.is_some(),
            memory,
        }
    }
}

impl Sparsity {
    fn new(manifest: &Manifest) -> Option<Self> {
        let ffns = manifest.architecture.layers.iter().map(|layer| layer.ffn);
        let activation = ffns.clone().find_map(|ffn| match ffn.activation {
            Activation::Relu => Some("ReLU"),
            Activation::DoubleRelu => Some("dReLU"),
            Activation::FatRelu { .. } => Some("FATReLU"),
            Activation::ShiftedRelu { .. } => Some("shifted ReLU"),
            _ => None,
        })?;
        let mut predictors = ffns.clone().filter_map(|ffn| ffn.predictor);
        let neurons: usize = ffns.map(|ffn| ffn.experts() * ffn.neurons).sum();
        let rates = manifest.layout.layers.iter().flat_map(|it| it.clusters.iter().zip(&it.firing));
        let needed: f64 =
            rates.map(|(cluster, &rate)| cluster.neurons as f64 * f64::from(rate)).sum();
        Some(Self {
            activation: activation.to_owned(),
            predictor_rank: predictors.clone().map(|predictor| predictor.rank).max(),
            predictor_is_trained: predictors.any(|predictor| predictor.trained),
            firing: manifest.is_profiled().then_some((needed / neurons as f64) as f32),
        })
    }
}

fn matrices(layout: &Layout) -> impl Iterator<Item = Tensor> {
    let tables =
        layout.tables().chain(layout.ngram_tables.values().copied()).map(|table| table.tensor);
    let fixed = layout.layers.iter().flat_map(|layer| {
        let predictors = layer.predictors.iter().flat_map(|it| [it.first.weight, it.second.weight]);
        layer.matrices().chain(predictors)
    });
    let fixed = fixed.chain(layout.layer_embedding.map(|it| it.projection));
    let clusters = layout.clusters().flat_map(|cluster| [cluster.gate, cluster.up, cluster.down]);
    tables.chain([layout.output]).chain(fixed).chain(clusters)
}
