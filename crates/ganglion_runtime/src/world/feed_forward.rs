//! Computing a queue's clusters. Those of panels are computed here, and those of bundles in `neurons`.

use std::{ops::Range, time::Instant};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_kernels::{GridMut, InputBlock, Inputs};
use ganglion_model::Part;
use ganglion_plan::TILE_ROWS;
use ganglion_trace::{queue_span, span};

use super::{
    Compute, Fault, ModelLayer, Normed, Routes, Step, Sums, Work, Workspace, XpuQueue, matrix,
    stored_floats,
};
use crate::{
    Error,
    neurons::{Masks, Predicted},
};

/// How a queue computes bundles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    /// All of a cluster where nearly all is needed, with the mask applied afterwards.
    Dense,
    /// Only those that a row needs.
    Sparse,
}

/// Takes the routed rows through clusters. It only reads the world, so queues can run side by side.
#[derive(SystemParam)]
pub(crate) struct FeedForward<'w, 's> {
    pub step: Step<'w, 's>,
    pub compute: Res<'w, Compute>,
    pub fault: Res<'w, Fault>,
    pub normed: Res<'w, Normed>,
    pub routes: Res<'w, Routes>,
    pub predicted: Res<'w, Predicted>,
    pub masks: Res<'w, Masks>,
    pub sums: Res<'w, Sums>,
}

impl FeedForward<'_, '_> {
    /// Computes all that is in `queue`, on all the threads.
    pub fn drain(&self, queue: &mut XpuQueue, style: Style) -> Result {
        if queue.is_empty() {
            return Ok(());
        }
        let _span = queue_span!(
            self.compute.recorder,
            if style == Style::Dense { "dense" } else { "sparse" },
            "compute",
            layer = self.step.layer_id().0,
            clusters = queue.pending.len()
        );
        let started = queue.busy.map(|_| Instant::now());
        if self.step.layer()?.bundles.is_some() {
            self.compute_bundles(&queue.pending, style, &mut queue.neurons)?;
        } else {
            self.compute_panels(&queue.pending)?;
        }
        queue.busy = queue.busy.zip(started).map(|(busy, started)| busy + started.elapsed());
        queue.pending.clear();
        Ok(())
    }

    fn compute_panels(&self, clusters: &[Work]) -> Result {
        let inputs =
            self.normed.0.inputs(self.step.batch.rows(), self.step.model()?.architecture.hidden);
        let (routes, pool) = (&*self.routes, &self.compute.pool);
        let layer = (self.step.layer()?, self.step.fixed()?);
        let compute = |(work, part)| self.compute_tile(layer, work, inputs, part);
        let clusters = clusters.iter().map(|work| (work, routes.of(work.shape.expert)));
        if self.step.batch.rows() <= TILE_ROWS {
            // The pool can count these, and keep the last of them from a slow core.
            pool.for_each(clusters, compute);
        } else {
            let tiles =
                clusters.flat_map(|(work, all)| even_parts(all).map(move |part| (work, part)));
            pool.for_each(tiles, compute);
        }
        Ok(())
    }

    /// `down · (activation(gate · x) * (up · x))`, for a `part` of the routes.
    fn compute_tile(
        &self,
        (layer, fixed): (&ModelLayer, &[u8]),
        Work { weights, shape, read }: &Work,
        inputs: Inputs,
        part: Range<usize>,
    ) {
        let (recorder, index) = (&self.compute.recorder, self.step.layer_id().0);
        let _span =
            span!(recorder, "cluster", layer = index, expert = shape.expert, rows = part.len())
                .follows(*read);
        let (kernels, rows) = (self.compute.kernels, &self.routes.rows[part.clone()]);
        let (neurons, hidden) = (shape.neurons, shape.down.rows);
        let Workspace { floats, blocks, .. } = &mut *self.compute.workspace();
        let (gates, floats) = floats.split_at_mut(rows.len() * neurons);
        let (ups, floats) = floats.split_at_mut(rows.len() * neurons);
        let outputs = &mut floats[..rows.len() * hidden];
        let blocks = &mut blocks[..rows.len() * InputBlock::count(neurons)];
        let add_bias = |bias, first, products: &mut [f32], cols| {
            let Some(bias) = layer.tensor(bias) else { return };
            for row in products.chunks_mut(cols) {
                row.iter_mut().zip(stored_floats(bias, fixed, first)).for_each(|(x, b)| *x += b);
            }
        };

        kernels.matmul(
            matrix(shape.gate, weights),
            inputs.picked(rows),
            GridMut::new(gates, neurons),
        );
        kernels.matmul(matrix(shape.up, weights), inputs.picked(rows), GridMut::new(ups, neurons));
        let first = shape.expert * layer.spec.ffn.neurons + shape.first_neuron;
        add_bias(Part::GateBias, first, gates, neurons);
        add_bias(Part::UpBias, first, ups, neurons);
        self.compute.activate(layer.spec.ffn.activation, gates, ups);
        self.compute.round(gates, neurons, blocks);
        kernels.matmul(
            matrix(shape.down, weights),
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

/// Cuts `range` into as few tiles as will do, of about the same size.
pub(crate) fn even_parts(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    // A multiple of every instruction set's tile of tokens.
    let size =
        range.len().div_ceil(range.len().div_ceil(TILE_ROWS).max(1)).next_multiple_of(12).max(1);
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}
