//! Which parts of a layer have shaders. The others run on the CPU.

use ganglion_gpu::{
    has_shader,
    kernels::{CacheShape, Function, Sort},
};
use ganglion_model::{Attention, Cluster, ClusterLayout, KvSource, Part, Tensor};
use ganglion_plan::SlicedTensor;

use super::Load;
use crate::weights::{Model, ModelLayer, RECURRENT_INPUTS};

const MIXER: [Part; 5] = [Part::Query, Part::Key, Part::Value, Part::MixerGate, Part::MixerOutput];
const FEED_FORWARD: [Part; 4] = [Part::Router, Part::SharedGate, Part::SharedUp, Part::SharedDown];

/// What a GPU could compute of a layer.
#[derive(Default)]
pub(crate) struct Support {
    /// Its norms and its mixer. A recurrent mixer's state stays on the CPU.
    pub mixer: bool,
    /// Its shared expert and final sum. This requires `mixer`.
    pub merge: bool,
    /// Its router. This requires `merge`.
    pub router: bool,
    /// The matrices of those three.
    pub matrices: Vec<SlicedTensor>,
    /// Its clusters, or none if they have no shader.
    pub clusters: Vec<Cluster>,
}

impl Support {
    pub fn of(model: &Model, index: usize, clusters: Vec<Cluster>) -> Self {
        let (architecture, layer) = (&model.architecture, &model.layers[index]);
        if architecture.head_layer() == Some(index) {
            return Self::default();
        }
        let matrices = |parts: &[Part]| {
            parts.iter().filter_map(|&it| layer.tensor(it)).copied().collect::<Vec<_>>()
        };
        let have_shaders =
            |matrices: &[SlicedTensor]| matrices.iter().all(|it| has_shader(it.tensor.format));
        let (own, rest) =
            ([matrices(&MIXER), matrices(&RECURRENT_INPUTS)].concat(), matrices(&FEED_FORWARD));
        let mixer = architecture.streams.is_none()
            && have_shaders(&own)
            && layer.attention().is_none_or(|it| attends(layer, it));

        let ffn = layer.spec.ffn;
        let has_clusters = Function::Neuron(ffn.activation).has_shader()
            && ffn.experts() <= Sort::MAX_EXPERTS
            && are_alike(&clusters, ffn.experts());
        let merge = mixer
            && (has_clusters || ffn.is_absent())
            && have_shaders(&rest)
            && architecture.layer_embedding.is_none()
            && !architecture.routes_early();
        Self {
            mixer,
            merge,
            router: merge && ffn.routing.is_none_or(|it| it.groups.is_none()),
            matrices: [(own, mixer), (rest, merge)]
                .into_iter()
                .filter(|it| it.1)
                .flat_map(|it| it.0)
                .collect(),
            clusters: if has_clusters { clusters } else { Vec::new() },
        }
    }

    /// What one row through its `matrices` takes.
    pub fn fixed_load(&self) -> Load {
        Load::of(self.matrices.iter().map(|it| it.tensor))
    }

    /// A `cluster`'s place among its own.
    pub fn index_of(&self, cluster: &Cluster) -> usize {
        self.clusters.partition_point(|it| {
            (it.expert, it.first_neuron) < (cluster.expert, cluster.first_neuron)
        })
    }

    /// The size of its largest cluster.
    pub fn slot_bytes(&self) -> usize {
        self.clusters.iter().map(|it| it.extent.len as usize).max().unwrap_or(0)
    }

    /// The heads that it would cache on a GPU.
    pub fn cache(&self, layer: &ModelLayer) -> Option<CacheShape> {
        layer.attention().filter(|it| self.mixer && it.cached_heads() > 0).map(shape_of)
    }
}

fn shape_of(&Attention { kv_heads, head_dim, .. }: &Attention) -> CacheShape {
    CacheShape { kv_heads, head_dim }
}

fn attends(layer: &ModelLayer, attention: &Attention) -> bool {
    let is_plain = match attention.kv {
        KvSource::Own | KvSource::Layer(_) => true,
        KvSource::Key => !layer.has(Part::ValueBias),
        _ => false,
    };
    is_plain && attention.indexer.is_none() && shape_of(attention).has_shader()
}

/// Whether one dispatch can take any of a layer's `clusters`.
fn are_alike(clusters: &[Cluster], experts: usize) -> bool {
    let formats = |it: &Cluster| [it.gate, it.up, it.down].map(|Tensor { format, .. }| format);
    let Some(first) = clusters.first() else { return false };
    let each = clusters.len() / experts;
    formats(first).into_iter().all(has_shader)
        && clusters.iter().enumerate().all(|(index, it)| {
            it.layout == ClusterLayout::Panels
                && formats(it) == formats(first)
                && it.expert == index / each.max(1)
        })
}
