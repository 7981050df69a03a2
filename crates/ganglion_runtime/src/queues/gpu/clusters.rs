//! The GPU's share of a layer's clusters: those that it holds, and in a prefill some of the others.
//!
//! ```text
//! divide ─► look up ─► dispatch ─► launch ─► the CPU's queues, which offer each cluster first ─► finish
//! ```
//!
//! Each route's outputs add up in [`Activations::expert_outputs`](super::Activations), for the merge.

use bevy_ecs::prelude::*;
use ganglion_gpu::{
    BufferId,
    kernels::{Activate, Function, Multiply, Piece, Rows, Sort},
};
use ganglion_model::{Cluster, Ffn, Part, Tensor};
use ganglion_trace::ClusterUse;

use super::{GpuQueue, Load, Offload, Support};
use crate::{
    queues::Work,
    step::{Batch, Bypass, Normed, Routes, Tracer},
    usage::Counters,
    weights::{ClusterMap, Residency, Step},
};

/// A cluster takes a resident one's place once it has been needed twice as often, and this much more.
const PROMOTION_MARGIN: u32 = 4;
/// The counts of uses are halved when one reaches this.
const MAX_USES: u32 = 512;

#[derive(Default)]
pub(crate) struct ClusterWork {
    /// For each layer's clusters, how many rows have needed each recently.
    uses: Vec<Vec<u32>>,
    layer: Option<LayerWork>,
}

/// The current layer's.
struct LayerWork {
    index: usize,
    ffn: Ffn,
    hidden: usize,
    routes: Rows,
    /// The clusters that are in the window, each with where it starts, and where the last ends.
    streamed: Vec<(usize, usize)>,
    filled: usize,
    /// Whether the GPU has computed any, and whether the CPU has been left any.
    is_started: bool,
    is_shared: bool,
    /// The seconds that each processor has been given, the CPU first, and its multiply-adds.
    seconds: [f64; 2],
    macs: [f64; 2],
    /// The cluster that has become resident, and the one that it has displaced.
    promotion: Option<[usize; 2]>,
}

/// What the GPU and the CPU have done with a layer's clusters.
#[derive(Clone, Copy, Default)]
pub(crate) struct Outcome {
    pub on_gpu: bool,
    pub on_cpu: bool,
    pub gpu_macs: f64,
}

impl ClusterWork {
    pub(super) fn new(support: &[Support]) -> Self {
        Self { uses: support.iter().map(|it| vec![0; it.clusters.len()]).collect(), layer: None }
    }

    /// Ends the current layer.
    pub fn take_outcome(&mut self) -> Outcome {
        let outcome = |it: LayerWork| Outcome {
            on_gpu: it.is_started,
            on_cpu: it.is_shared,
            gpu_macs: it.macs[1],
        };
        self.layer.take().map(outcome).unwrap_or_default()
    }
}

fn load_of(cluster: &Cluster, rows: usize) -> Load {
    Load::of([cluster.gate, cluster.up, cluster.down]).for_rows(rows as f64)
}

/// Takes the resident clusters away from the cache and the CPU's queues.
pub(super) fn divide(
    batch: Res<Batch>,
    tracer: Res<Tracer>,
    mut counters: Query<&mut Counters>,
    mut routes: ResMut<Routes>,
    mut queue: Single<&mut GpuQueue>,
) -> Result {
    let (Offload { support, residents, clusters, .. }, layer) = (queue.get(), batch.layer);
    let parts = batch.on_gpu();
    if !parts.clusters || parts.router && !parts.streams_all {
        return Ok(());
    }
    let (shapes, uses, mut counters) =
        (&support[layer].clusters, &mut clusters.uses[layer], counters.get_mut(batch.model)?);
    shapes
        .iter()
        .zip(&mut *uses)
        .for_each(|(shape, uses)| *uses += routes.of(shape.expert).len() as u32);
    while uses.iter().any(|&uses| uses >= MAX_USES) {
        uses.iter_mut().for_each(|uses| *uses /= 2);
    }
    for index in residents.clusters[layer].iter().map(|slot| slot.cluster) {
        if parts.streams_all || !routes.of(shapes[index].expert).is_empty() {
            routes.set_bypass(index, Bypass::Accelerated);
            (counters.lookups, counters.hits) = (counters.lookups + 1, counters.hits + 1);
            counters.weight_bytes += shapes[index].extent.len;
            tracer.0.cluster_use(layer, index, ClusterUse::Hit);
        }
    }
    Ok(())
}

/// Uploads the inputs and routes that the GPU lacks, and starts it on the resident clusters.
pub(super) fn launch(
    step: Step,
    normed: Res<Normed>,
    routes: Res<Routes>,
    mut queue: Single<&mut GpuQueue>,
) -> Result {
    let (offload, parts, rows) = (queue.get(), step.batch.on_gpu(), step.batch.rows());
    let (index, ffn, hidden) =
        (step.batch.layer, step.layer()?.spec.ffn, step.model()?.architecture.hidden);
    offload.clusters.layer = None;
    if !parts.clusters || !parts.router && routes.choices.is_empty() {
        return Ok(());
    }
    let Offload { gpu, activations: at, .. } = offload;
    if !parts.mixer {
        gpu.write(at.normed.floats, normed.0.values.rows(rows, hidden));
        gpu.activate(
            rows,
            Activate {
                values: at.normed.floats,
                rounded: at.normed.rounded,
                len: hidden,
                ..Activate::default()
            },
        );
    }
    if !parts.router {
        let (mut experts, mut weights) =
            (vec![u32::MAX; rows * ffn.active()], vec![0.0; rows * ffn.active()]);
        for (rank, choice) in
            routes.choices.chunk_by(|a, b| a.row == b.row).flat_map(|row| row.iter().enumerate())
        {
            let route = choice.row as usize * ffn.active() + rank;
            (experts[route], weights[route]) = (choice.expert, choice.weight);
        }
        gpu.write(at.choices, &experts);
        gpu.write(at.weights, &weights);
    }
    let sorted = match ffn.routing {
        Some(_) => gpu.sort(
            rows * ffn.active(),
            Sort { choices: at.choices, experts: ffn.experts() },
            at.tiles,
        ),
        None => Rows::dense(rows),
    };
    let (streamed, filled, is_started, is_shared, seconds, macs, promotion) = Default::default();
    let mut work = LayerWork {
        index,
        ffn,
        hidden,
        routes: sorted,
        streamed,
        filled,
        is_started,
        is_shared,
        seconds,
        macs,
        promotion,
    };

    let slots = &offload.residents.clusters[index];
    let shapes = slots.iter().map(|slot| &offload.support[index].clusters[slot.cluster]);
    for load in shapes
        .filter(|_| !parts.router)
        .map(|it| load_of(it, routes.of(it.expert).len()))
        .filter(|it| it.macs > 0.0)
    {
        work.seconds[1] += offload.speeds.gpu_seconds(load, true);
        work.macs[1] += load.macs;
    }
    let by_buffer = slots
        .chunk_by(|a, b| a.spot.buffer == b.spot.buffer)
        .filter(|_| parts.router || work.macs[1] > 0.0);
    let by_buffer: Vec<(_, Vec<_>)> = by_buffer
        .map(|run| (run[0].spot.buffer, run.iter().map(|it| (it.cluster, it.spot.at)).collect()))
        .collect();
    by_buffer.iter().for_each(|(buffer, clusters)| offload.compute(&mut work, *buffer, clusters));
    offload.clusters.layer = Some(work);
    if !parts.router || parts.streams_all {
        offload.gpu.submit();
    }
    Ok(())
}

/// Computes what is left in the window, and tells the cache of a cluster that has become resident.
pub(super) fn finish(
    batch: Res<Batch>,
    maps: Query<&ClusterMap>,
    mut residencies: Query<&mut Residency>,
    mut queue: Single<&mut GpuQueue>,
) -> Result {
    let offload = queue.get();
    let Some(mut work) = offload.clusters.layer.take() else { return Ok(()) };
    offload.compute_window(&mut work);
    for (index, is_resident) in work.promotion.into_iter().flatten().zip([true, false]) {
        residencies.get_mut(maps.get(batch.model)?.0[batch.layer].clusters[index])?.accelerated =
            is_resident;
    }
    offload.clusters.layer = Some(work);
    Ok(())
}

impl Offload {
    /// Takes those of the CPU's `clusters` that the GPU would finish sooner, to be [streamed](Self::stream).
    pub(super) fn choose(
        &mut self,
        clusters: &mut Vec<Work>,
        batch: &Batch,
        routes: &Routes,
    ) -> Vec<Work> {
        let Some(mut work) = self.clusters.layer.take() else { return Vec::new() };
        let is_taken = |Work { weights, shape, .. }: &mut Work| {
            let load = load_of(shape, routes.of(shape.expert).len());
            let seconds = [self.speeds.cpu_seconds(load), self.speeds.gpu_seconds(load, false)];
            let is_better = match self.speeds.share {
                Some(share) => {
                    work.macs[1] < f64::from(share) * (work.macs[0] + work.macs[1] + load.macs)
                }
                None => work.seconds[1] + seconds[1] < work.seconds[0] + seconds[0],
            };
            let is_taken = batch.on_gpu().streams_all || !batch.is_decode && is_better;
            work.seconds[usize::from(is_taken)] += seconds[usize::from(is_taken)];
            work.macs[usize::from(is_taken)] += load.macs;
            work.is_shared |= !is_taken;
            if batch.is_decode && work.promotion.is_none() {
                work.promotion = self.promote(work.index, shape, weights);
            }
            is_taken
        };
        let taken = clusters.extract_if(.., is_taken).collect();
        self.clusters.layer = Some(work);
        taken
    }

    /// Uploads some `clusters` to the window, which is computed whenever it is full.
    pub(super) fn stream(&mut self, clusters: &[Work]) {
        let (Some(mut work), Some((window, window_bytes))) =
            (self.clusters.layer.take(), self.residents.window)
        else {
            return;
        };
        for Work { weights, shape, .. } in clusters {
            if work.filled + weights.len() > window_bytes {
                self.compute_window(&mut work);
                self.gpu.submit();
            }
            self.gpu.write_weights(window, work.filled, weights);
            work.streamed.push((self.support[work.index].index_of(shape), work.filled));
            work.filled += weights.len();
        }
        self.clusters.layer = Some(work);
    }

    fn compute_window(&mut self, work: &mut LayerWork) {
        let streamed = std::mem::take(&mut work.streamed);
        if let Some((window, _)) = self.residents.window.filter(|_| !streamed.is_empty()) {
            self.compute(work, window, &streamed);
        }
        work.filled = 0;
    }

    /// Puts a `cluster` in the place of its layer's coldest resident one, if it is much hotter.
    fn promote(&mut self, layer: usize, cluster: &Cluster, weights: &[u8]) -> Option<[usize; 2]> {
        let (uses, cluster) = (&self.clusters.uses[layer], self.support[layer].index_of(cluster));
        let coldest =
            self.residents.clusters[layer].iter_mut().min_by_key(|slot| uses[slot.cluster]);
        let slot =
            coldest.filter(|slot| uses[cluster] >= 2 * uses[slot.cluster] + PROMOTION_MARGIN)?;
        self.gpu.write_weights(slot.spot.buffer, slot.spot.at, weights);
        Some([cluster, std::mem::replace(&mut slot.cluster, cluster)])
    }

    /// `down · (activation(gate · x) * (up · x))`, for the `clusters` that start at these bytes of a `buffer`.
    fn compute(&mut self, work: &mut LayerWork, buffer: BufferId, clusters: &[(usize, usize)]) {
        let (gpu, at, shapes) =
            (&mut self.gpu, &self.activations, &self.support[work.index].clusters);
        let &mut LayerWork { index, ffn, hidden, routes, .. } = work;
        let mut table = vec![Piece::default(); shapes.len()];
        let mut list = |matrix: fn(&Cluster) -> Tensor| {
            for &(cluster, start) in clusters {
                let shape = &shapes[cluster];
                table[cluster] = Piece {
                    at: start + matrix(shape).offset as usize,
                    first: shape.first_neuron,
                    len: shape.neurons,
                };
            }
            ((buffer, matrix(&shapes[0]).format), table.clone())
        };
        let (input, neurons) = (at.normed, ffn.neurons);
        let inward = Multiply {
            input: input.floats,
            rounded: input.rounded,
            fan_out: ffn.active(),
            cols: hidden,
            outputs: neurons,
            stride: neurons,
            ..Multiply::default()
        };
        if ffn.activation.is_gated() {
            let (matrix, pieces) = list(|it| it.gate);
            gpu.multiply(
                routes,
                matrix,
                &pieces,
                Multiply {
                    bias: at.vector(index, Part::GateBias),
                    output: at.neurons.floats,
                    ..inward
                },
            );
        }
        let (matrix, pieces) = list(|it| it.up);
        gpu.multiply(
            routes,
            matrix,
            &pieces,
            Multiply { bias: at.vector(index, Part::UpBias), output: at.ups, ..inward },
        );
        let (values, rounded) = (at.neurons.floats, at.neurons.rounded);
        gpu.activate_pieces(
            routes,
            &pieces,
            Activate {
                function: Function::Neuron(ffn.activation),
                values,
                partners: at.ups,
                len: neurons,
                rounded,
            },
        );
        let (matrix, pieces) = list(|it| it.down);
        gpu.multiply(
            routes,
            matrix,
            &pieces,
            Multiply {
                input: values,
                rounded,
                fan_out: 1,
                cols: neurons,
                outputs: hidden,
                cuts_columns: true,
                bias: at.vector(index, Part::DownBias),
                output: at.expert_outputs,
                stride: hidden,
                accumulates: std::mem::replace(&mut work.is_started, true),
            },
        );
    }
}
