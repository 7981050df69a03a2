//! What a policy can see.

use std::sync::Arc;

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_kernels::GridMut;
use ganglion_model::Part;
use ganglion_trace::recording::{LayerRecord, Recording};

use crate::{
    compute::{BAND_ROWS, Compute, SlicedMatrix},
    layers::{Router, sticky::LogicalCaches},
    step::{Normed, Residual},
    weights::{ClusterCache, Needs, Place, Residency, Step},
};

/// In a replay, the recording and the step that is being replayed.
#[derive(Resource)]
pub(crate) struct Playback {
    pub recording: Arc<Recording>,
    pub step: usize,
}

impl Playback {
    pub fn layer(&self, layer: usize) -> &LayerRecord {
        &self.recording.steps[self.step].layers[layer]
    }
}

/// A system parameter that gives a policy read access to the current layer and step, live or in a replay.
///
/// A row is one token of one sequence. A decoding step has a row for each reply and each draft token, and a
/// prefill step has many rows for one prompt.
#[derive(SystemParam)]
pub struct Pass<'w, 's> {
    needs: Needs<'w, 's>,
    step: Step<'w, 's>,
    residency: Query<'w, 's, &'static Residency>,
    cache: Single<'w, 's, &'static ClusterCache>,
    normed: Res<'w, Normed>,
    residual: Res<'w, Residual>,
    compute: Option<Res<'w, Compute>>,
    playback: Option<Res<'w, Playback>>,
    logical: Option<Res<'w, LogicalCaches>>,
}

impl Pass<'_, '_> {
    /// The current layer, counted from 0.
    pub fn layer(&self) -> usize {
        self.needs.batch.layer
    }

    /// How many layers the model has.
    pub fn layers(&self) -> usize {
        self.needs.layers().len()
    }

    /// How many experts `layer` has: 1 if it is dense, and 0 if there is no such layer.
    pub fn experts(&self, layer: usize) -> usize {
        self.needs.layers().get(layer).map_or(0, |layer| layer.shape.experts)
    }

    /// How many of `layer`'s experts are active per token, or `None` if it has no router.
    pub fn active(&self, layer: usize) -> Option<usize> {
        Some(self.needs.layers().get(layer)?.shape.active).filter(|&active| active > 0)
    }

    /// Whether this step needs all of `layer`'s clusters, regardless of routing. That is so in a dense layer,
    /// and when a long prompt streams the layer through a GPU.
    pub fn needs_all(&self, layer: usize) -> bool {
        self.active(layer).is_none() || self.needs.batch.on_gpu_at(layer).streams_all
    }

    /// The entities of an expert's [`NeuronCluster`](crate::NeuronCluster)s: none if there is no
    /// such expert.
    pub fn clusters(&self, layer: usize, expert: usize) -> &[Entity] {
        self.needs.layers().get(layer).map_or(&[], |layer| &layer.clusters[layer.of(expert)])
    }

    /// The clusters that the current layer needs, without duplicates, in file order.
    pub fn needed(&self) -> impl Iterator<Item = Entity> {
        self.needs.clusters()
    }

    /// Whether `cluster` is in memory (including an accelerator's), or its read has been queued.
    pub fn is_cached(&self, cluster: Entity) -> bool {
        self.residency.get(cluster).is_ok_and(|it| it.place != Place::Flash || it.accelerated)
    }

    /// Whether an accelerator has been computing `cluster` from its own copy, so that the cache need not keep it.
    pub fn is_accelerated(&self, cluster: Entity) -> bool {
        self.residency.get(cluster).is_ok_and(|residency| residency.accelerated)
    }

    /// Whether [sticky routing](crate::Routing::Sticky) will favour `expert` the next time that `layer` runs.
    pub fn is_favoured(&self, layer: usize, expert: usize) -> bool {
        self.logical.as_ref().is_some_and(|caches| caches.holds(layer, expert))
    }

    /// The size of the weight cache in this step. It changes with the memory budget and the size of the KV caches.
    pub fn cache_bytes(&self) -> u64 {
        self.cache.bytes
    }

    /// The plan's prefetch depth per row for this step, if it sets one. The unit is experts in a layer with a
    /// router, and otherwise clusters.
    pub fn prefetch_depth(&self) -> Option<usize> {
        self.cache.prefetch_depth.filter(|_| self.is_decode())
    }

    /// Whether this step only decodes, with no prefill rows.
    pub fn is_decode(&self) -> bool {
        self.needs.batch.is_decode
    }

    /// How many rows the step has.
    pub fn rows(&self) -> usize {
        self.needs.batch.rows.len()
    }

    /// A row's token id. It may be missing in a recording that was imported from another tool.
    pub fn token(&self, row: usize) -> Option<u32> {
        self.needs.batch.rows.get(row)?.token
    }

    /// An id for a row's request, and the row's position in that sequence.
    pub fn position(&self, row: usize) -> Option<(u32, usize)> {
        self.needs.batch.rows.get(row).map(|row| (row.sequence, row.position as usize))
    }

    /// The experts that a row chose in the current layer, best first, each with its weight.
    ///
    /// From the last layer with its own KV cache onwards, only rows that need logits choose experts. The
    /// choices of a router that runs on a GPU are not available.
    pub fn choices(&self, row: usize) -> impl ExactSizeIterator<Item = (usize, f32)> {
        self.needs.routes.of_row(row).iter().map(|choice| (choice.expert as usize, choice.weight))
    }

    /// The current router's score for each expert, before the softmax. A replay has these only if inputs were recorded.
    pub fn router_scores(&self, row: usize) -> Option<&[f32]> {
        let experts = self.active(self.layer()).map(|_| self.experts(self.layer()))?;
        let scores = match &self.playback {
            Some(playback) => &playback.layer(self.layer()).scores,
            None => self.needs.routes.scores.rows(self.rows(), experts),
        };
        scores.chunks(experts).nth(row)
    }

    /// The input of the current layer's router and clusters. A replay has it only if inputs were recorded.
    pub fn router_input(&self, row: usize) -> Option<&[f32]> {
        let inputs = match &self.playback {
            Some(playback) => &playback.layer(self.layer()).inputs,
            None => {
                self.normed.0.values.rows(self.rows(), self.step.model().ok()?.architecture.hidden)
            }
        };
        inputs.chunks((inputs.len() / self.rows().max(1)).max(1)).nth(row)
    }

    /// Predicts the next layer's routing by applying its router to this layer's input, with `buffer` as scratch.
    ///
    /// Yields each row that will choose experts in that layer, with its scores, or nothing if that layer has
    /// no router. With sticky routing, the scores of a decoding row include the bonuses.
    pub fn next_router_scores<'a>(
        &self,
        buffer: &'a mut Vec<f32>,
    ) -> impl Iterator<Item = (usize, &'a [f32])> + use<'a> {
        buffer.clear();
        match &self.playback {
            Some(playback) => buffer.extend(&playback.layer(self.layer()).next_scores),
            None => _ = self.score_next(buffer),
        }
        let rows = buffer.chunks(self.experts(self.layer() + 1).max(1)).enumerate();
        rows.filter(|(_, scores)| !scores[0].is_nan())
    }

    /// Rows that the next layer will skip are left as NaN.
    fn score_next(&self, scores: &mut Vec<f32>) -> Option<()> {
        let next = self.layer() + 1;
        let model = self.step.model().ok()?;
        let (layer, architecture) = (model.layers.get(next)?, &model.architecture);
        let (router, tensor) = (Router::of(layer)?, layer.tensor(Part::Router)?);
        let (matrix, compute) =
            (SlicedMatrix::new(tensor, self.step.fixed().ok()?), self.compute.as_ref()?);
        let (kernels, experts) = (compute.kernels, matrix.tensor.rows);
        let streams = (&*self.residual, &*self.normed);
        scores.resize(self.rows() * experts, f32::NAN);
        let mut live = self.step.live_rows(next).ok()?.map(|row| row as usize).peekable();
        while let Some(first) = live.next() {
            let mut end = first + 1;
            while live.next_if(|&row| row == end && end - first < BAND_ROWS).is_some() {
                end += 1;
            }
            let out = &mut scores[first * experts..end * experts];
            let mut workspace = None;
            let inputs = router.inputs(kernels, architecture, streams, first..end, || {
                &mut workspace.insert(compute.workspace()).floats
            });
            for (expert, out) in GridMut::new(out, experts).strips(|_| matrix.slice_rows) {
                kernels.matmul(matrix.starting_at(expert), inputs, out);
            }
            router.score(kernels, out);
            if let Some(logical) = self.logical.as_ref().filter(|_| self.is_decode()) {
                out.chunks_mut(experts).for_each(|row| logical.favour(model, next, row));
            }
        }
        Some(())
    }
}
