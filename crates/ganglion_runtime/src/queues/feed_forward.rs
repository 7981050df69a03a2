//! Computing a list of clusters on the CPU. Those of panels are computed here, those of bundles in
//! [`bundles`](super::bundles), and those of an expert that is split by matrix in [`split`](super::split).

use std::{iter, ops::Range};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::Lease;
use ganglion_kernels::{GridMut, InputBlock, Inputs, Matrix};
use ganglion_model::Part;
use ganglion_trace::{Span, queue_span, span};

use super::{BusyTime, Work, WorkList};
use crate::{
    compute::{
        Compute, SlicedMatrix, TILE_CLUSTERS, TILE_OUTPUTS, TILE_ROWS, Workspace, even_parts,
    },
    error::Error,
    step::{Batch, BundleInputs, Fault, Masks, NeuronValues, Normed, Routes, Sums},
    weights::{ModelLayer, Placement, Step},
};

/// How bundles are computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    /// All of a cluster where nearly all is needed, with the mask applied afterwards.
    Dense,
    /// Only those that a row needs.
    Sparse,
}

/// What a layer's clusters are computed from.
#[derive(SystemParam)]
pub(crate) struct LayerInputs<'w, 's> {
    step: Step<'w, 's>,
    compute: Res<'w, Compute>,
    normed: Res<'w, Normed>,
    routes: Res<'w, Routes>,
    bundle_inputs: Res<'w, BundleInputs>,
    /// It is offered each cluster before the CPU computes it.
    #[cfg(feature = "gpu")]
    gpu: Option<Single<'w, 's, &'static super::gpu::GpuQueue>>,
}

/// What computing them writes to. Each takes atomic or locked updates in any order, so systems that
/// share them can run side by side.
#[derive(SystemParam)]
pub(crate) struct Accumulators<'w> {
    pub sums: Res<'w, Sums>,
    pub masks: Res<'w, Masks>,
    pub neuron_values: Res<'w, NeuronValues>,
    pub fault: Res<'w, Fault>,
    busy: Res<'w, BusyTime>,
}

/// Takes the routed rows through clusters.
pub(crate) struct FeedForward<'a> {
    pub batch: &'a Batch,
    pub layer: &'a ModelLayer,
    pub hidden: usize,
    fixed: &'a [Option<Lease>],
    pub compute: &'a Compute,
    pub normed: &'a Normed,
    pub routes: &'a Routes,
    pub bundle_inputs: &'a BundleInputs,
    pub sums: &'a Sums,
    pub masks: &'a Masks,
    pub neuron_values: &'a NeuronValues,
    pub fault: &'a Fault,
    pub(super) busy: &'a BusyTime,
    #[cfg(feature = "gpu")]
    gpu: Option<&'a super::gpu::GpuQueue>,
}

impl<'a> FeedForward<'a> {
    pub fn new(
        inputs: &'a LayerInputs,
        Accumulators { sums, masks, neuron_values, fault, busy }: &'a Accumulators,
    ) -> Result<Self> {
        let LayerInputs { step, compute, normed, routes, bundle_inputs, .. } = inputs;
        let (model, batch, fixed) = (step.model()?, &*step.batch, step.fixed()?);
        let (layer, hidden) = (&model.layers[batch.layer], model.architecture.hidden);
        Ok(Self {
            batch,
            layer,
            hidden,
            fixed,
            compute,
            normed,
            routes,
            bundle_inputs,
            sums,
            masks,
            neuron_values,
            fault,
            busy,
            #[cfg(feature = "gpu")]
            gpu: inputs.gpu.as_deref().copied(),
        })
    }

    /// Computes all that is in `work`, on all the threads and any GPU.
    pub(super) fn drain(&self, work: &mut WorkList, style: Style) {
        #[cfg(feature = "gpu")]
        if let Some(gpu) =
            self.gpu.filter(|_| self.batch.on_gpu().clusters && !work.clusters.is_empty())
        {
            return gpu.share(self, work, |rest| self.drain_on_cpu(rest, style));
        }
        self.drain_on_cpu(work, style);
    }

    fn drain_on_cpu(&self, work: &mut WorkList, style: Style) {
        if work.clusters.is_empty() {
            return;
        }
        let (queue, placement) = match style {
            Style::Dense => ("dense", Placement::Dense),
            Style::Sparse => ("sparse", Placement::Sparse),
        };
        let _span = queue_span!(
            self.compute.recorder,
            queue,
            "compute",
            layer = self.batch.layer,
            clusters = work.clusters.len()
        );
        let width = work.clusters[0].shape.layout.split_width();
        self.busy.time(placement, || match (self.bundles(), width) {
            (Some(bundles), _) => {
                bundles.compute_clusters(&work.clusters, style, &mut work.neurons);
            }
            (_, Some(width)) => self.compute_split(&work.clusters, width),
            _ => self.compute_panels(&work.clusters),
        });
        work.clusters.clear();
    }

    fn compute_panels(&self, clusters: &[Work]) {
        let pool = &self.compute.pool;
        let compute = |(group, part)| self.compute_tile(group, part);
        let routes = |group: &[Work]| self.routes.of(group[0].shape.expert);
        if self.batch.rows() <= TILE_ROWS {
            // The pool can count these, and keep the last of them from a slow core.
            return pool.for_each(clusters.chunks(1).map(|group| (group, routes(group))), compute);
        }
        // Only rounded values are kept for a whole group.
        let is_rounded = |work: &Work| work.shape.down.format.is_quantized();
        let runs = clusters
            .chunk_by(|a, b| a.shape.expert == b.shape.expert && is_rounded(a) && is_rounded(b));
        let tiles = runs.flat_map(|mut rest| {
            let parts = even_parts(routes(rest));
            let count = parts.clone().count();
            // Groups shrink towards the end, so that the threads finish together.
            let groups = iter::from_fn(move || {
                let len = (rest.len() * count / (2 * pool.tile_divisor())).clamp(1, TILE_CLUSTERS);
                rest.split_off(..len.min(rest.len())).filter(|group| !group.is_empty())
            });
            groups.flat_map(move |group| parts.clone().map(move |part| (group, part)))
        });
        pool.for_each(tiles, compute);
    }

    /// `down · (activation(gate · x) * (up · x))`, for a `group` of one expert's clusters and a `part`
    /// of its routes.
    fn compute_tile(&self, group: &[Work], part: Range<usize>) {
        let _span = self.tile_span(&group[0], part.len());
        let (kernels, hidden) = (self.compute.kernels, self.hidden);
        let (rows, weights) = (&self.routes.rows[part.clone()], &self.routes.weights[part]);
        let widest = group.iter().map(|work| work.shape.neurons).max().unwrap_or(0);
        let Workspace { floats, blocks, .. } = &mut *self.compute.workspace();
        let (values, floats) = floats.split_at_mut(rows.len() * widest);
        let stride = rows.len() * InputBlock::count(widest);
        for (index, work) in group.iter().enumerate() {
            let _span = (index > 0).then(|| self.tile_span(work, rows.len()));
            let neurons = work.shape.neurons;
            let values = &mut values[..rows.len() * neurons];
            self.activate(work, 0..neurons, rows, values, floats);
            self.compute.round(values, neurons, &mut blocks[index * stride..][..stride]);
        }

        let unit = Matrix::strip_rows(TILE_ROWS);
        let most = TILE_OUTPUTS / rows.len() / unit * unit;
        for first in (0..hidden).step_by(most) {
            let width = most.min(hidden - first);
            let outputs = &mut floats[..rows.len() * width];
            for (index, work @ Work { shape, .. }) in group.iter().enumerate() {
                let inputs = Inputs::new(values, &blocks[index * stride..], shape.neurons);
                let down = work.matrix(shape.down).starting_at(first);
                kernels.matmul(down, inputs, GridMut::new(outputs, width));
                if shape.first_neuron == 0 {
                    self.add_bias(Part::DownBias, shape.expert * hidden + first, outputs, width);
                }
                for ((&row, &weight), terms) in rows.iter().zip(weights).zip(outputs.chunks(width))
                {
                    if !self.sums.add(kernels, (row as usize, hidden), first, terms, weight) {
                        self.fault.raise(Error::NotFinite);
                    }
                }
            }
        }
    }

    pub(super) fn tile_span(&self, work: &Work, rows: usize) -> Span<'_> {
        let (recorder, layer) = (&self.compute.recorder, self.batch.layer);
        span!(recorder, "cluster", layer = layer, expert = work.shape.expert, rows = rows)
            .follows(work.read)
    }

    /// Sets `values` to `activation(gate · x) * (up · x)` for each of the `rows`, and for some
    /// `neurons` that are counted within their cluster.
    pub(super) fn activate(
        &self,
        work @ Work { shape, .. }: &Work,
        neurons: Range<usize>,
        rows: &[u32],
        values: &mut [f32],
        scratch: &mut [f32],
    ) {
        let inputs = self.normed.0.inputs(self.batch.rows(), self.hidden).picked(rows);
        let (ffn, ups) = (self.layer.spec.ffn, &mut scratch[..values.len()]);
        let first = shape.expert * ffn.neurons + shape.first_neuron + neurons.start;
        for (tensor, bias, out) in
            [(shape.gate, Part::GateBias, &mut *values), (shape.up, Part::UpBias, ups)]
        {
            if tensor.rows == 0 {
                continue;
            }
            let matrix = work.matrix(tensor).starting_at(neurons.start);
            self.compute.kernels.matmul(matrix, inputs, GridMut::new(out, neurons.len()));
            self.add_bias(bias, first, out, neurons.len());
        }
        self.compute.activate(ffn.activation, values, ups);
    }

    /// Adds the experts' `bias`, if they have that, from its value `first` on to each row of `products`.
    pub(super) fn add_bias(&self, bias: Part, first: usize, products: &mut [f32], cols: usize) {
        let Some(bias) = self.layer.tensor(bias) else { return };
        for row in products.chunks_mut(cols) {
            let bias = SlicedMatrix::new(bias, self.fixed).floats(first);
            row.iter_mut().zip(bias).for_each(|(product, bias)| *product += bias);
        }
    }
}
