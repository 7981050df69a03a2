//! Computing a list of clusters on the CPU. Those of panels are computed here, and those of bundles in
//! [`bundles`](super::bundles).

use std::ops::Range;

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::Lease;
use ganglion_kernels::{GridMut, InputBlock, Inputs, Matrix};
use ganglion_model::{Part, Tensor};
use ganglion_trace::{queue_span, span};

use super::{Work, WorkList};
use crate::{
    compute::{Compute, SlicedMatrix, TILE_ROWS, Workspace, even_parts},
    error::Error,
    step::{Batch, BundleInputs, Fault, Masks, Normed, Routes, Sums},
    weights::{ModelLayer, Step},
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
}

/// What computing them writes to. Each takes atomic or locked updates in any order, so systems that
/// share them can run side by side.
#[derive(SystemParam)]
pub(crate) struct Accumulators<'w> {
    pub sums: Res<'w, Sums>,
    pub masks: Res<'w, Masks>,
    pub fault: Res<'w, Fault>,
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
    pub fault: &'a Fault,
}

impl<'a> FeedForward<'a> {
    pub fn new(
        inputs: &'a LayerInputs,
        Accumulators { sums, masks, fault }: &'a Accumulators,
    ) -> Result<Self> {
        let LayerInputs { step, compute, normed, routes, bundle_inputs } = inputs;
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
            fault,
        })
    }

    /// Computes all that is in `work`, on all the threads.
    pub(super) fn drain(&self, work: &mut WorkList, style: Style) {
        if work.clusters.is_empty() {
            return;
        }
        let (queue, layer) =
            (if style == Style::Dense { "dense" } else { "sparse" }, self.batch.layer);
        let _span = queue_span!(
            self.compute.recorder,
            queue,
            "compute",
            layer = layer,
            clusters = work.clusters.len()
        );
        match self.bundles() {
            Some(bundles) => bundles.compute_clusters(&work.clusters, style, &mut work.neurons),
            None => self.compute_panels(&work.clusters),
        }
        work.clusters.clear();
    }

    fn compute_panels(&self, clusters: &[Work]) {
        let (inputs, pool) =
            (self.normed.0.inputs(self.batch.rows(), self.hidden), &self.compute.pool);
        let compute = |(work, part)| self.compute_tile(work, inputs, part);
        let clusters = clusters.iter().map(|work| (work, self.routes.of(work.shape.expert)));
        if self.batch.rows() <= TILE_ROWS {
            // The pool can count these, and keep the last of them from a slow core.
            pool.for_each(clusters, compute);
        } else {
            let tiles =
                clusters.flat_map(|(work, all)| even_parts(all).map(move |part| (work, part)));
            pool.for_each(tiles, compute);
        }
    }

    /// `down · (activation(gate · x) * (up · x))`, for a `part` of the routes.
    fn compute_tile(
        &self,
        Work { weights, shape, read }: &Work,
        inputs: Inputs,
        part: Range<usize>,
    ) {
        let (recorder, index) = (&self.compute.recorder, self.batch.layer);
        let _span =
            span!(recorder, "cluster", layer = index, expert = shape.expert, rows = part.len())
                .follows(*read);
        let (kernels, rows) = (self.compute.kernels, &self.routes.rows[part.clone()]);
        let (layer, neurons, hidden) = (self.layer, shape.neurons, self.hidden);
        let matrix = |it: Tensor| Matrix::new(it.format, it.cols, &weights[it.range()]);
        let Workspace { floats, blocks, .. } = &mut *self.compute.workspace();
        let (gates, floats) = floats.split_at_mut(rows.len() * neurons);
        let (ups, floats) = floats.split_at_mut(rows.len() * neurons);
        let outputs = &mut floats[..rows.len() * hidden];
        let blocks = &mut blocks[..rows.len() * InputBlock::count(neurons)];
        let add_bias = |bias, first, products: &mut [f32], cols| {
            let Some(bias) = layer.tensor(bias) else { return };
            for row in products.chunks_mut(cols) {
                row.iter_mut()
                    .zip(SlicedMatrix::new(bias, self.fixed).floats(first))
                    .for_each(|(x, b)| *x += b);
            }
        };

        kernels.matmul(matrix(shape.gate), inputs.picked(rows), GridMut::new(gates, neurons));
        kernels.matmul(matrix(shape.up), inputs.picked(rows), GridMut::new(ups, neurons));
        let first = shape.expert * layer.spec.ffn.neurons + shape.first_neuron;
        add_bias(Part::GateBias, first, gates, neurons);
        add_bias(Part::UpBias, first, ups, neurons);
        self.compute.activate(layer.spec.ffn.activation, gates, ups);
        self.compute.round(gates, neurons, blocks);
        kernels.matmul(
            matrix(shape.down),
            Inputs::new(gates, blocks, neurons),
            GridMut::new(outputs, hidden),
        );
        if shape.first_neuron == 0 {
            add_bias(Part::DownBias, shape.expert * hidden, outputs, hidden);
        }

        for ((&row, &weight), output) in
            rows.iter().zip(&self.routes.weights[part]).zip(outputs.chunks(hidden))
        {
            if !self.sums.add(kernels, row as usize, output, weight) {
                self.fault.raise(Error::NotFinite);
            }
        }
    }
}
