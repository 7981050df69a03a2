//! A model's description and memory requirements.

use std::{collections::HashMap, path::PathBuf};

use ganglion_model::{Activation, Layout, Manifest, Tensor};

use super::{demand::MemoryRequirements, source::LocatedModel};
use crate::{Bytes, EngineBuilder, Result, Tokenizer};

/// A model's description, from [`EngineBuilder::inspect`].
///
/// Where layers differ, a figure is the largest of any layer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The model's path, the path of its pack, or its Hugging Face id with the tag of any chosen GGUF file.
    pub name: String,
    /// The family, as `transformers` spells its `model_type`.
    pub architecture: String,
    /// The number of weights in its matrices.
    pub parameters: u64,
    /// The number of layers. A mixer and the feed-forward network after it are one layer, even in a model
    /// that counts them as two, such as Nemotron-H.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads.
    pub kv_heads: usize,
    /// The number of experts in a layer, which is 1 in a dense model.
    pub experts: usize,
    /// The number of experts that each token is routed to.
    pub active_experts: usize,
    /// Details of its activation sparsity, if its activation function produces exact zeros.
    pub sparsity: Option<Sparsity>,
    /// The vocabulary size: the number of logits.
    pub vocab: usize,
    /// The model's own maximum context length, in tokens.
    pub longest_context: usize,
    /// Whether it has a chat template.
    pub has_template: bool,
    /// The number of clusters: the units in which weights are read and cached.
    pub clusters: usize,
    /// The size of its weights once converted.
    pub weights: Bytes,
    /// The size of the feed-forward weights, which are the first to be streamed from flash.
    pub feed_forward: Bytes,
    /// The name of each weight format and the size of the weights in it, largest first.
    pub formats: Vec<(String, Bytes)>,
    /// The path of its pack, if the model is a pack or has been converted to one.
    pub pack: Option<PathBuf>,
    /// Whether it is a GGUF file that runs [in place](EngineBuilder::in_place). Its path is then `name`.
    pub is_in_place: bool,
    /// The memory that it needs with the builder's settings.
    pub memory: MemoryNeeds,
}

/// The part of a [`ModelInfo`] that only a model with activation sparsity has.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sparsity {
    /// `ReLU`, `dReLU`, `FATReLU` or `shifted ReLU`.
    pub activation: String,
    /// The rank of its neuron predictors, if it has any.
    pub predictor_rank: Option<usize>,
    /// Whether the predictors were [trained by Ganglion](crate::EngineBuilder::trained_predictor), as
    /// opposed to shipped with the model.
    pub predictor_is_trained: bool,
    /// The mean fraction of its neurons that a token needs. `None` until the model has been profiled.
    pub firing: Option<f32>,
}

/// The memory budgets that a model can run in.
///
/// `fixed_weights`, `kv_cache`, `streaming` and `other` add up to the minimum, [`least`](Self::least).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryNeeds {
    /// The minimum budget. It is the same before and after conversion.
    pub least: Bytes,
    /// The smallest budget that keeps the fixed weights (those that every token needs) in memory. Below
    /// it, some of them are read again for each token, which is much slower.
    pub pinned: Bytes,
    /// The smallest budget that holds the whole model, so that no weight is read after start-up.
    pub whole_model: Bytes,
    /// The context that these figures are for, in tokens.
    pub context: usize,
    /// The buffers that the fixed weights stream through, plus any draft model.
    pub fixed_weights: Bytes,
    /// The KV cache when the context is full.
    pub kv_cache: Bytes,
    /// The minimum buffer space for streaming all other weights.
    pub streaming: Bytes,
    /// The tokenizer, activations, threads and [`host_memory`](EngineBuilder::host_memory). If
    /// converting the model needs more than running it, the difference is counted here too.
    pub other: Bytes,
}

impl EngineBuilder {
    /// Describes the model, and the memory that it needs with these settings. No weight is read.
    ///
    /// # Errors
    ///
    /// If the model or its tokenizer is missing, corrupt or unsupported.
    pub fn inspect(&self) -> Result<ModelInfo> {
        let (mut model, draft) = (self.find()?, self.find_draft()?);
        model.drop_head();
        let mut manifest = model.manifest()?;
        manifest.drop_draft_head();
        let (demand, tokenizer) = MemoryRequirements::assess(
            (&model, &manifest),
            draft.as_ref(),
            self,
            self.parse_limit(),
        )?;
        Ok(ModelInfo::new(&model, &manifest, &tokenizer, demand.needs()))
    }
}

impl ModelInfo {
    fn new(
        model: &LocatedModel,
        manifest: &Manifest,
        tokenizer: &Tokenizer,
        memory: MemoryNeeds,
    ) -> Self {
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
