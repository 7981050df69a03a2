//! The predictor: which of an expert's neurons each of its rows needs.

use std::ops::Range;

use bevy_ecs::prelude::*;
use ganglion_flash::Lease;
use ganglion_kernels::{GridMut, InputBlock, InputGroup, Inputs};
use ganglion_model::PredictorInput;

use crate::{
    compute::{BAND_ROWS, Compute, InputBuffer, PREDICTOR_STRIP, SlicedMatrix, even_parts},
    step::{BundleInputs, Mask, Masks, Normed, Residual, Routes},
    usage::Counters,
    weights::{Linear, Step, layer_span},
};

/// Marks the neurons whose score, `second · relu(first · x)`, is above the threshold. Without a
/// predictor it marks them all.
pub(super) fn predict_neurons(
    step: Step,
    compute: Res<Compute>,
    residual: Res<Residual>,
    normed: Res<Normed>,
    routes: Res<Routes>,
    inputs: ResMut<BundleInputs>,
    mut masks: ResMut<Masks>,
    mut counters: Query<&mut Counters>,
) -> Result {
    let (layer, rows) = (step.layer()?, step.batch.rows());
    let Some(bundle) = layer.bundle else {
        masks.reset(0, 0);
        return Ok(());
    };
    let _span = layer_span!(compute, "predict neurons", step);
    let (width, mut counters) =
        (step.model()?.architecture.hidden, counters.get_mut(step.batch.model)?);
    let BundleInputs { groups, residual: rounded, hidden } = inputs.into_inner();

    let (blocks, lanes) = (InputBlock::count(width), InputGroup::count(width));
    let from = normed.0.blocks.rows(rows, blocks).chunks(blocks.max(1));
    for (blocks, groups) in from.zip(groups.rows_mut(rows, lanes).chunks_mut(lanes.max(1))) {
        compute.kernels.group_inputs(blocks, groups);
    }

    masks.reset(routes.rows.len(), layer.spec.ffn.neurons);
    if let Some((predictor, matrices)) = &layer.predictor {
        let inputs = match predictor.input {
            PredictorInput::Normed => normed.0.inputs(rows, width),
            PredictorInput::Residual => {
                let values = residual.0.rows(rows, width);
                compute.round(values, width, rounded.rows_mut(rows, blocks));
                Inputs::new(values, rounded.rows(rows, blocks), width)
            }
        };
        let network =
            Network { compute: &compute, routes: &routes, matrices, fixed: step.fixed()? };
        network.first(inputs, predictor.rank, hidden);
        network.second(
            hidden.inputs(routes.rows.len(), predictor.rank),
            predictor.threshold,
            &masks,
        );
        let used = [0, 1].into_iter().flat_map(|which| network.experts(which));
        counters.weight_bytes += used.map(|(_, matrix, _)| matrix.tensor.bytes()).sum::<u64>();
    } else {
        masks.predict_all(layer.spec.ffn.neurons);
    }
    masks.unite(&routes);
    counters.weight_bytes += masks.wanted_count() * bundle.bytes() as u64;
    Ok(())
}

/// Each expert's predictor.
struct Network<'a> {
    compute: &'a Compute,
    routes: &'a Routes,
    matrices: &'a [[Linear; 2]],
    fixed: &'a [Option<Lease>],
}

impl Network<'_> {
    /// The routes of each expert that has any, with its first or its second matrix.
    fn experts(
        &self,
        which: usize,
    ) -> impl Iterator<Item = (Range<usize>, SlicedMatrix<'_>, &Linear)> {
        let all = self.matrices.iter().enumerate().map(move |(expert, both)| {
            (
                self.routes.of(expert),
                SlicedMatrix::new(&both[which].weight, self.fixed),
                &both[which],
            )
        });
        all.filter(|(routes, ..)| !routes.is_empty())
    }

    fn first(&self, inputs: Inputs, rank: usize, hidden: &mut InputBuffer) {
        let (compute, routes) = (self.compute, self.routes.rows.len());
        let mut grid = hidden.values.grid(routes, rank);
        let tiles = self.experts(0).flat_map(|(routes, matrix, _)| {
            let tiles = compute.tiles(matrix, grid.take_rows(routes.len()));
            tiles.map(move |(row, matrix, out)| (routes.start + row, matrix, out))
        });
        compute.pool.for_each(tiles, |(route, matrix, out)| {
            compute.kernels.matmul(matrix, inputs.picked(&self.routes.rows[route..]), out);
        });
        let mut rows = hidden.values.rows_mut(routes, rank).chunks_mut(rank);
        for (routes, _, linear) in self.experts(0) {
            for row in rows.by_ref().take(routes.len()) {
                linear.add_bias(compute.kernels, 0, row);
                row.iter_mut().for_each(|value| *value = value.max(0.0));
            }
        }
        compute.pool.for_each(hidden.bands(routes, rank, BAND_ROWS), |(values, blocks)| {
            compute.round(values, rank, blocks);
        });
    }

    /// Scores are turned into bits a strip at a time, since a prompt's would fill tens of megabytes.
    fn second(&self, hidden: Inputs, threshold: f32, masks: &Masks) {
        let compute = self.compute;
        let tiles = self.experts(1).flat_map(|(routes, matrix, linear)| {
            let (rows, slice) = (matrix.tensor.rows, matrix.slice_rows);
            let strips = (0..rows).step_by(slice).flat_map(move |start| {
                let end = rows.min(start + slice);
                (start..end)
                    .step_by(PREDICTOR_STRIP)
                    .map(move |it| (it, PREDICTOR_STRIP.min(end - it)))
            });
            strips.flat_map(move |strip| {
                even_parts(routes.clone()).map(move |routes| (routes, strip, matrix, linear))
            })
        });
        compute.pool.for_each(tiles, |(routes, (first, width), matrix, linear)| {
            let scores = &mut compute.workspace().floats[..routes.len() * width];
            let (inputs, out) = (hidden.starting_at(routes.start), GridMut::new(scores, width));
            compute.kernels.matmul(matrix.starting_at(first), inputs, out);
            for (route, scores) in routes.zip(scores.chunks_mut(width)) {
                linear.add_bias(compute.kernels, first, scores);
                for (word, scores) in (first / 64..).zip(scores.chunks(64)) {
                    let above = scores.iter().map(|&score| u64::from(score > threshold));
                    masks.set(
                        Mask::Predicted,
                        route,
                        word,
                        above.rev().fold(0, |bits, bit| bits << 1 | bit),
                    );
                }
            }
        });
    }
}
