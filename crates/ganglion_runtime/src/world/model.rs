//! A model: its shapes, and the way to its weights.

use std::sync::Arc;

use bevy_ecs::prelude::*;
use ganglion_flash::Slot;
use ganglion_kernels::{Kernels, Matrix};
use ganglion_model::{Architecture, Attention, LayerLayout, LayerSpec, Part, Projection, Tensor};
use ganglion_plan::{Footprint, StateShape};

use crate::neurons::LayerBundles;

/// A layer's index in its model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LayerId(pub usize);

/// The segment that holds what every token needs: attention, norms, routers, the output matrix.
#[derive(Component, Debug)]
pub(crate) struct Fixed(pub Slot);

#[derive(Component)]
pub(crate) struct Model {
    pub architecture: Architecture,
    pub footprint: Footprint,
    pub layers: Vec<ModelLayer>,
    pub final_norm: Vec<f32>,
    pub output: Tensor,
    /// Its [`Fixed`] segment.
    pub fixed: Entity,
    /// The size of the weights in it, less the predictors.
    pub fixed_bytes: u64,
    /// Cloned by each of its KV pages, and so counts them.
    pub kv_pages: Arc<()>,
    /// The same for its recurrent states.
    pub states: Arc<()>,
}

impl Model {
    pub fn layer(&self, layer: LayerId) -> &ModelLayer {
        &self.layers[layer.0]
    }

    /// The size of all the KV pages that exist.
    pub fn page_bytes(&self) -> usize {
        (Arc::strong_count(&self.kv_pages) - 1) * self.footprint.kv_page
    }

    /// The size of those, and of all the states and snapshots.
    pub fn kv_bytes(&self) -> usize {
        self.page_bytes() + (Arc::strong_count(&self.states) - 1) * self.footprint.state
    }

    /// The shape of each layer's state, if it is recurrent.
    pub fn state_shapes(&self) -> impl Iterator<Item = Option<StateShape>> {
        self.layers.iter().map(|layer| StateShape::of(layer.spec.mixer, self.architecture.hidden))
    }
}

pub(crate) struct ModelLayer {
    pub spec: LayerSpec,
    /// Where its fixed weights lie, by [`Part`].
    tensors: Vec<Option<Tensor>>,
    /// Copies of those that are vectors, but for the experts' biases, which are too many. The
    /// convolution's is `[taps][channels]`.
    vectors: Vec<Vec<f32>>,
    /// Its neurons, unless they are in panels.
    pub bundles: Option<LayerBundles>,
    /// Where the heads that it attends to start in a KV page.
    pub kv_offset: usize,
}

impl ModelLayer {
    pub fn new(spec: LayerSpec, layout: &LayerLayout, fixed: &[u8], kv_offset: usize) -> Self {
        let tensors: Vec<_> =
            Part::ALL.iter().map(|part| layout.weights.get(part).copied()).collect();
        let copy = |(part, tensor): (&Part, &Option<Tensor>)| match tensor {
            Some(tensor) if *part == Part::Convolution => by_tap(spec, &floats(*tensor, fixed)),
            Some(tensor) if part.is_vector() && !part.is_expert_bias() => floats(*tensor, fixed),
            _ => Vec::new(),
        };
        let vectors = Part::ALL.iter().zip(&tensors).map(copy).collect();
        Self { spec, tensors, vectors, bundles: None, kv_offset }
    }

    pub fn tensor(&self, part: Part) -> Option<Tensor> {
        self.tensors[part as usize]
    }

    pub fn has(&self, part: Part) -> bool {
        self.tensor(part).is_some()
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

/// Turns a convolution's `weights` about, so that a tap's are side by side.
fn by_tap(spec: LayerSpec, weights: &[f32]) -> Vec<f32> {
    let taps = StateShape::of(spec.mixer, 0).map_or(1, |shape| shape.history + 1);
    let channels = weights.len() / taps;
    (0..weights.len()).map(|index| weights[index % channels * taps + index / channels]).collect()
}

/// A matrix in the fixed segment, and what is added to its product.
pub(crate) struct Linear {
    pub weight: Tensor,
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    pub fn new(Projection { weight, bias }: Projection, fixed: &[u8]) -> Self {
        Self { weight, bias: bias.map(|bias| floats(bias.into(), fixed)) }
    }

    /// Adds the bias, if there is one, to a `product`'s values from `first` on.
    pub fn add_bias(&self, kernels: Kernels, first: usize, product: &mut [f32]) {
        if let Some(bias) = &self.bias {
            kernels.add_scaled(product, &bias[first..], 1.0);
        }
    }
}

/// A tensor of the extent that `bytes` holds.
pub(crate) fn matrix(tensor: Tensor, bytes: &[u8]) -> Matrix<'_> {
    Matrix::new(tensor.format, tensor.cols, &bytes[tensor.range()])
}

/// Copies a vector out of the fixed extent, which may lie at any alignment.
pub(super) fn floats(vector: Tensor, fixed: &[u8]) -> Vec<f32> {
    stored_floats(vector, fixed, 0).collect()
}

/// A vector's values from `first` on.
pub(crate) fn stored_floats(
    vector: Tensor,
    fixed: &[u8],
    first: usize,
) -> impl Iterator<Item = f32> {
    let values = fixed[vector.offset as usize..].as_chunks().0;
    values[first..vector.rows].iter().map(|&bytes| f32::from_le_bytes(bytes))
}
