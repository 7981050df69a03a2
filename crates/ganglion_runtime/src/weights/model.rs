//! A model's shapes, and access to its weights.

use std::{collections::HashMap, sync::Arc};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::Lease;
use ganglion_kernels::Kernels;
use ganglion_model::{
    Architecture, Attention, Bundle, LayerLayout, LayerSpec, Manifest, Mixer, Part, Predictor,
    Projection, Tensor,
};
use ganglion_plan::{Footprint, KvLayout, KvPlace, SlicedTensor, StateShape};
use ganglion_text::TextModel;

use super::Fixed;
use crate::{compute::SlicedMatrix, kv::KvPool, step::Batch};

/// The matrices whose products lie side by side in a recurrent mixer's channels, as far as it has them.
pub(crate) const RECURRENT_INPUTS: [Part; 5] =
    [Part::MixerInput, Part::GroupedInput, Part::WriteInput, Part::DecayInput, Part::GroupedGates];

/// The models that are loaded, and the vocabulary that they share.
#[derive(Resource)]
pub(crate) struct Models {
    /// The main model, which generates the replies.
    pub main: Entity,
    /// The model that drafts tokens for it.
    pub draft: Option<Entity>,
    /// Whichever of those has a drafting head, or is one.
    pub head: Option<Entity>,
    pub text: Arc<TextModel>,
}

impl Models {
    pub fn all(&self) -> impl Iterator<Item = Entity> + use<> {
        [self.main].into_iter().chain(self.draft)
    }
}

/// How far a model's sparsity goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sparsity {
    /// Every neuron of a cluster is computed.
    None,
    /// A neuron whose gate is zero is skipped, but every gate has to be read.
    Gated,
    /// Only the neurons that a predictor names are read.
    Predicted,
}

impl Sparsity {
    /// `trained` is whether a trained predictor is used.
    pub fn of(Manifest { architecture, .. }: &Manifest, trained: bool) -> Self {
        let layers = architecture.layers.iter().map(|layer| match predictor(layer, trained) {
            Some(_) => Self::Predicted,
            None if layer.ffn.activation.is_sparse() => Self::Gated,
            None => Self::None,
        });
        layers.max().unwrap_or(Self::None)
    }
}

fn predictor(layer: &LayerSpec, trained: bool) -> Option<Predictor> {
    layer.ffn.predictor.filter(|predictor| trained || !predictor.trained)
}

#[derive(Component)]
pub(crate) struct Model {
    pub architecture: Architecture,
    pub footprint: Footprint,
    pub layers: Vec<ModelLayer>,
    /// Empty if the residual has several streams, whose last mixing stands in for it.
    pub final_norm: Vec<f32>,
    pub output: SlicedTensor,
    /// The [`Table`](super::Table) of its embeddings, which may be the output matrix.
    pub embedding: Entity,
    pub layer_embedding: Option<LayerEmbedding>,
    /// The [`NGramTable`](super::NGramTable) of each of the architecture's n-grams.
    pub ngram_tables: Vec<Entity>,
    /// Its [`Fixed`] segment.
    pub fixed: Entity,
    /// The size of the weights in that, less the predictors.
    pub fixed_bytes: u64,
    pub kv: KvPool,
}

impl Model {
    /// The model whose slices are in the segment `fixed`, with the entities of its tables.
    pub(super) fn new(
        Manifest { architecture, layout, .. }: &Manifest,
        footprint: Footprint,
        mut loaded: Loaded,
        trained: bool,
        fixed: Entity,
        (embedding, layer_table, ngram_tables): (Entity, Option<Entity>, Vec<Entity>),
    ) -> Self {
        let places = KvLayout::of(architecture, footprint.kv).places;
        let mut layers = Vec::new();
        for ((&spec, layout), kv) in architecture.layers.iter().zip(&layout.layers).zip(places) {
            layers.push(ModelLayer { kv, ..ModelLayer::new(spec, layout, &mut loaded, trained) });
        }
        let layer_embedding = layout.layer_embedding.zip(layer_table).map(|(it, table)| {
            let projection = loaded.sliced[&it.projection];
            LayerEmbedding { table, projection, norm: loaded.take(it.norm) }
        });
        Self {
            architecture: architecture.clone(),
            kv: KvPool::new(&footprint, StateShape::all(architecture).collect()),
            footprint,
            layers,
            final_norm: layout.final_norm.map(|norm| loaded.take(norm)).unwrap_or_default(),
            output: loaded.sliced[&layout.output],
            embedding,
            layer_embedding,
            ngram_tables,
            fixed,
            fixed_bytes: layout.predictors_start() - layout.dropped.len,
        }
    }

    /// Points an assistant's layers at these `places` in its target's cache. Its queries come after
    /// the cache's last position, and so see one position less of a window.
    pub fn read_cache(&mut self, places: impl IntoIterator<Item = (KvPlace, Option<usize>)>) {
        for (layer, (place, window)) in self.layers.iter_mut().zip(places) {
            if let Mixer::Attention(attention) = &mut layer.spec.mixer {
                let window = attention.window.into_iter().chain(window).min();
                (layer.kv, attention.window) = (place, window.map(|span| (span - 1).max(1)));
            }
        }
    }
}

/// What gives a token an embedding for each layer.
pub(crate) struct LayerEmbedding {
    /// A [`Table`](super::Table) that is never held whole.
    pub table: Entity,
    pub projection: SlicedTensor,
    pub norm: Vec<f32>,
}

/// The tensors of a model's fixed extent, as loading has found them.
pub(super) struct Loaded {
    pub sliced: HashMap<Tensor, SlicedTensor>,
    /// Norms and biases, which are too small to be worth a slot each.
    pub vectors: HashMap<Tensor, Vec<f32>>,
}

impl Loaded {
    /// A vector's values, or none if it is one of the experts' biases, which are sliced.
    fn take(&mut self, vector: impl Into<Tensor>) -> Vec<f32> {
        self.vectors.remove(&vector.into()).unwrap_or_default()
    }
}

pub(crate) struct ModelLayer {
    pub spec: LayerSpec,
    /// Its matrices and its experts' biases, by [`Part`].
    tensors: Vec<Option<SlicedTensor>>,
    /// Its other vectors. A convolution's is `[taps][channels]`.
    vectors: Vec<Vec<f32>>,
    /// The shape of its neurons, unless they are in panels.
    pub bundle: Option<Bundle>,
    /// Its predictor, if that is in use, and each expert's two matrices.
    pub predictor: Option<(Predictor, Vec<[Linear; 2]>)>,
    /// Where the heads that it attends to are in the KV cache.
    pub kv: KvPlace,
}

impl ModelLayer {
    /// `trained` is whether a trained predictor is used.
    fn new(spec: LayerSpec, layout: &LayerLayout, loaded: &mut Loaded, trained: bool) -> Self {
        let stored = Part::ALL.iter().map(|part| layout.weights.get(part));
        let tensors = stored.clone().map(|tensor| loaded.sliced.get(tensor?).copied()).collect();
        let mut vectors: Vec<_> =
            stored.map(|it| it.map_or(Vec::new(), |&it| loaded.take(it))).collect();
        let taps = StateShape::of(spec.mixer, 0).map_or(1, |shape| shape.history + 1);
        let streams = vectors[Part::NGramConvolutionNorm as usize].len().max(1);
        let ngram_taps = vectors[Part::NGramConvolution as usize].len() / streams;
        for (part, taps) in [(Part::Convolution, taps), (Part::NGramConvolution, ngram_taps.max(1))]
        {
            vectors[part as usize] = by_tap(taps, &vectors[part as usize]);
        }
        let mut linear = |Projection { weight, bias }| Linear {
            weight: loaded.sliced[&weight],
            bias: bias.map(|bias| loaded.take(bias)),
        };
        let matrices = layout.predictors.iter().map(|it| [it.first, it.second].map(&mut linear));
        let predictor = predictor(&spec, trained).map(|predictor| (predictor, matrices.collect()));
        let bundle = layout.clusters.first().and_then(|cluster| cluster.bundle());
        Self { spec, tensors, vectors, bundle, predictor, kv: KvPlace::default() }
    }

    /// What a layer takes of the heap, besides its vectors' values.
    pub(super) fn record_bytes(layout: &LayerLayout) -> usize {
        let parts = Part::ALL.len() * size_of::<(Option<SlicedTensor>, Vec<f32>)>();
        size_of::<Self>() + parts + layout.predictors.len() * size_of::<[Linear; 2]>()
    }

    pub fn tensor(&self, part: Part) -> Option<&SlicedTensor> {
        self.tensors[part as usize].as_ref()
    }

    /// Its matrices, but for its clusters and predictors.
    #[cfg(feature = "gpu")]
    pub fn matrices(&self) -> impl Iterator<Item = Tensor> {
        Part::ALL
            .iter()
            .filter(|part| !part.is_vector())
            .filter_map(|&part| Some(self.tensor(part)?.tensor))
    }

    pub fn has(&self, part: Part) -> bool {
        self.tensor(part).is_some() || !self.vector(part).is_empty()
    }

    /// Empty if it has none.
    pub fn vector(&self, part: Part) -> &[f32] {
        &self.vectors[part as usize]
    }

    /// Adds the `bias`, if it has that, to each row of `products`.
    pub fn add_bias(&self, kernels: Kernels, bias: Part, products: &mut [f32]) {
        if let bias @ [_, ..] = self.vector(bias) {
            products.chunks_mut(bias.len()).for_each(|row| kernels.add_scaled(row, bias, 1.0));
        }
    }

    pub fn attention(&self) -> Option<&Attention> {
        self.spec.mixer.attention()
    }
}

/// Transposes a convolution's `weights`, so that each tap's are contiguous.
fn by_tap(taps: usize, weights: &[f32]) -> Vec<f32> {
    let channels = weights.len() / taps;
    (0..weights.len()).map(|index| weights[index % channels * taps + index / channels]).collect()
}

/// A matrix in the fixed segment, and what is added to its product.
pub(crate) struct Linear {
    pub weight: SlicedTensor,
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    /// Adds the bias, if there is one, to a `product`'s values from `first` on.
    pub fn add_bias(&self, kernels: Kernels, first: usize, product: &mut [f32]) {
        if let Some(bias) = &self.bias {
            kernels.add_scaled(product, &bias[first..], 1.0);
        }
    }
}

/// The current batch, model and layer.
#[derive(SystemParam)]
pub(crate) struct Step<'w, 's> {
    pub batch: Res<'w, Batch>,
    models: Query<'w, 's, &'static Model>,
    fixed: Query<'w, 's, &'static Fixed>,
}

impl Step<'_, '_> {
    pub fn model(&self) -> Result<&Model> {
        Ok(self.models.get(self.batch.model)?)
    }

    pub fn layer(&self) -> Result<&ModelLayer> {
        Ok(&self.model()?.layers[self.batch.layer])
    }

    /// The fixed weights, of which those of the stage that is being computed are there.
    pub fn fixed(&self) -> Result<&[Option<Lease>]> {
        Ok(self.model_of(self.batch.model)?.1)
    }

    /// Any model, with its fixed weights.
    pub fn model_of(&self, model: Entity) -> Result<(&Model, &[Option<Lease>])> {
        let model = self.models.get(model)?;
        Ok((model, &self.fixed.get(model.fixed)?.leases))
    }

    /// Whether the layer is a drafting head that only adds the model's rows to its KV cache.
    pub fn only_caches(&self) -> Result<bool> {
        self.only_caches_at(self.batch.layer)
    }

    fn only_caches_at(&self, layer: usize) -> Result<bool> {
        Ok(!self.batch.is_head && self.model()?.architecture.head_layer() == Some(layer))
    }

    /// One of the layer's matrices.
    pub fn weight(&self, part: Part) -> Result<SlicedMatrix<'_>> {
        let tensor =
            self.layer()?.tensor(part).ok_or_else(|| format!("the layer has no {part:?}"))?;
        Ok(SlicedMatrix::new(tensor, self.fixed()?))
    }

    /// The rows whose output from `layer` is used. Once no later layer caches anything, only the final rows
    /// are. There are none for the CPU to route in a layer that a GPU routes.
    pub fn live_rows(&self, layer: usize) -> Result<impl Iterator<Item = u32>> {
        let mut later = self.model()?.layers.iter().skip(layer + 1);
        let last = later.all(|it| it.attention().is_some_and(|it| it.cached_heads() == 0));
        // Sticky routing goes by every position's routes.
        let (all, some) = if self.only_caches_at(layer)? || self.batch.on_gpu_at(layer).router {
            (0, &[][..])
        } else if last && self.model()?.footprint.routes.is_none() {
            (0, &self.batch.final_rows[..])
        } else {
            (self.batch.rows() as u32, &[][..])
        };
        Ok((0..all).chain(some.iter().copied()))
    }
}

/// Starts a span for a [`Step`]'s layer and rows.
macro_rules! layer_span {
    ($compute:expr, $name:literal, $step:expr) => {
        ganglion_trace::span!(
            $compute.recorder,
            $name,
            layer = $step.batch.layer,
            rows = $step.batch.rows(),
        )
    };
}
pub(crate) use layer_span;
