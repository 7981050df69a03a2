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

/// One layer's pass over a step's rows, as a policy sees it. It is the same in a replay.
///
/// A row is one token of one sequence. A step that decodes has a row for each reply, and one that
/// prefills has many for a prompt.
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

    /// How many of `layer`'s experts a token chooses, if it has a router.
    pub fn active(&self, layer: usize) -> Option<usize> {
        Some(self.needs.layers().get(layer)?.shape.active).filter(|&active| active > 0)
    }

    /// Whether this step needs all of `layer`'s clusters, whatever the rows choose: in a dense layer, or
    /// in one that a long prompt streams through a GPU.
    pub fn needs_all(&self, layer: usize) -> bool {
        self.active(layer).is_none() || self.needs.batch.on_gpu_at(layer).streams_all
    }

    /// The entities of an expert's [`NeuronCluster`](crate::NeuronCluster)s: none if there is no
    /// such expert.
    pub fn clusters(&self, layer: usize, expert: usize) -> &[Entity] {
        self.needs.layers().get(layer).map_or(&[], |layer| &layer.clusters[layer.of(expert)])
    }

    /// The clusters that the current layer needs, each once, in the order of the pack.
    pub fn needed(&self) -> impl Iterator<Item = Entity> {
        self.needs.clusters()
    }

    /// Whether `cluster` is in memory, an accelerator's included, or on its way.
    pub fn is_cached(&self, cluster: Entity) -> bool {
        self.residency.get(cluster).is_ok_and(|it| it.place != Place::Flash || it.accelerated)
    }

    /// Whether an accelerator has been computing `cluster` from a copy of its own, so that the cache
    /// has no use for it.
    pub fn is_accelerated(&self, cluster: Entity) -> bool {
        self.residency.get(cluster).is_ok_and(|residency| residency.accelerated)
    }

    /// Whether [sticky routing](crate::Routing::Sticky) will favour an expert at its layer's next turn.
    pub fn is_favoured(&self, layer: usize, expert: usize) -> bool {
        self.logical.as_ref().is_some_and(|caches| caches.holds(layer, expert))
    }

    /// The size of the cache in this step. It follows the budget and the KV caches.
    pub fn cache_bytes(&self) -> u64 {
        self.cache.bytes
    }

    /// How much the plan would have read ahead for each row of this step, if it says: that many of
    /// a router's likeliest experts, or else clusters.
    pub fn prefetch_depth(&self) -> Option<usize> {
        self.cache.prefetch_depth.filter(|_| self.is_decode())
    }

    /// Whether every row is a reply's, and none a prompt's.
    pub fn is_decode(&self) -> bool {
        self.needs.batch.is_decode
    }

    /// How many rows the step has.
    pub fn rows(&self) -> usize {
        self.needs.batch.rows.len()
    }

    /// A row's token id. A recording from elsewhere may not have it.
    pub fn token(&self, row: usize) -> Option<u32> {
        self.needs.batch.rows.get(row)?.token
    }

    /// A number for a row's request, and the row's position in it.
    pub fn position(&self, row: usize) -> Option<(u32, usize)> {
        self.needs.batch.rows.get(row).map(|row| (row.sequence, row.position as usize))
    }

    /// The experts that a row chose in the current layer, best first, with the weight of each.
    /// From the last layer with a cache of its own on, only the rows that get logits choose any.
    /// The choices of a router that runs on a GPU are not seen.
    pub fn choices(&self, row: usize) -> impl ExactSizeIterator<Item = (usize, f32)> {
        self.needs.routes.of_row(row).iter().map(|choice| (choice.expert as usize, choice.weight))
    }

    /// The current layer's router's score for each expert, before the softmax. A replay has them if
    /// inputs were recorded.
    pub fn router_scores(&self, row: usize) -> Option<&[f32]> {
        let experts = self.active(self.layer()).map(|_| self.experts(self.layer()))?;
        let scores = match &self.playback {
            Some(playback) => &playback.layer(self.layer()).scores,
            None => self.needs.routes.scores.rows(self.rows(), experts),
        };
        scores.chunks(experts).nth(row)
    }

    /// What the current layer's router and clusters take in. A replay has it if inputs were recorded.
    pub fn router_input(&self, row: usize) -> Option<&[f32]> {
        let inputs = match &self.playback {
            Some(playback) => &playback.layer(self.layer()).inputs,
            None => {
                self.normed.0.values.rows(self.rows(), self.step.model().ok()?.architecture.hidden)
            }
        };
        inputs.chunks((inputs.len() / self.rows().max(1)).max(1)).nth(row)
    }

    /// Applies the next layer's router to this layer's input, in `buffer`. Yields each row that
    /// will choose experts there, with its scores, or nothing if the next layer has no router.
    /// With sticky routing, a reply's scores have their bonuses.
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

    /// The rows that the next layer has no use for are left as NaN.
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
