//! Experts that are split by matrix, as a GGUF file's large ones are.
//!
//! The gate and up clusters leave their neurons' values in [`NeuronValues`](crate::step::NeuronValues), and
//! the strips of the down matrix then multiply them. A strip groups the neurons as a pack's clusters would,
//! and rounds each group's products to integers in the same way. So the sums are identical to the pack's.

use std::{iter, ops::Range};

use ganglion_kernels::{GridMut, InputBlock, Inputs, Matrix};
use ganglion_model::{ClusterLayout, Part};

use super::{FeedForward, Work};
use crate::{
    compute::{InputBuffer, STRIP_TILE, Workspace, even_parts},
    error::Error,
    executor::spin_lock,
};

const BAND: usize = ClusterLayout::BAND_ROWS;

/// One run of an expert's neurons, for a part of its routes.
#[derive(Clone)]
struct Patch {
    expert: usize,
    neurons: Range<usize>,
    routes: Range<usize>,
}

impl FeedForward<'_> {
    /// Computes `clusters`, which are in the order of the layout, in runs of `width` neurons. A strip's
    /// expert has had its other clusters computed, or has them here.
    pub(super) fn compute_split(&self, clusters: &[Work], width: usize) {
        let InputBuffer { values, blocks } = &mut *spin_lock(&self.neuron_values.0);
        let all = self.routes.rows.len() * self.layer.spec.ffn.neurons;
        let is_rounded = clusters[0].shape.down.format.is_quantized();
        let (floats, rounded) = if is_rounded { (0, all) } else { (all, 0) };
        let (values, blocks) =
            (values.rows_mut(1, floats), blocks.rows_mut(1, InputBlock::count(rounded)));
        self.compute_values(clusters, width, values, blocks);
        self.compute_strips(clusters, width, values, blocks);
    }

    fn compute_values(
        &self,
        clusters: &[Work],
        width: usize,
        mut values: &mut [f32],
        mut blocks: &mut [InputBlock],
    ) {
        let patches = clusters.iter().flat_map(|work| {
            let (expert, routes) = (work.shape.expert, self.routes.of(work.shape.expert));
            runs(work.shape.neuron_range(), width).flat_map(move |neurons| {
                even_parts(routes.clone())
                    .map(move |routes| (work, Patch { expert, neurons: neurons.clone(), routes }))
            })
        });
        // Patches come in the order of their places, so each is cut off what the last has left.
        let mut end = 0;
        let tiles = patches.map(|(work, patch)| {
            let place = self.place(&patch);
            let own = place.start - end..place.end - end;
            end = place.end;
            (work, patch, cut_off(&mut values, own.clone()), cut_off(&mut blocks, in_blocks(own)))
        });
        self.compute.pool.for_each(
            tiles,
            |(work, Patch { neurons, routes, .. }, values, blocks)| {
                let _span = self.tile_span(work, routes.len());
                let (rows, first) = (&self.routes.rows[routes], work.shape.first_neuron);
                let (own, floats) = (
                    neurons.start - first..neurons.end - first,
                    &mut self.compute.workspace().floats,
                );
                if values.is_empty() {
                    let (values, scratch) = floats.split_at_mut(rows.len() * neurons.len());
                    self.activate(work, own, rows, values, scratch);
                    self.compute.round(values, neurons.len(), blocks);
                } else {
                    self.activate(work, own, rows, values, floats);
                }
            },
        );
    }

    /// Tiles shrink towards the end, so that the threads finish together.
    fn compute_strips(
        &self,
        clusters: &[Work],
        width: usize,
        values: &[f32],
        blocks: &[InputBlock],
    ) {
        let strips = clusters.iter().filter(|work| work.shape.layout.is_strip());
        let parts = strips.flat_map(|work| {
            even_parts(self.routes.of(work.shape.expert)).map(move |it| (work, it))
        });
        let mut left: usize = parts.clone().map(|(work, _)| work.shape.down.rows).sum();
        let (pool, mut parts, mut rest) = (&self.compute.pool, parts, None);
        let tiles = iter::from_fn(|| {
            let next =
                || parts.next().map(|(work, routes)| (work, routes, 0..work.shape.down.rows));
            let (work, routes, rows) = rest.take().or_else(next)?;
            let most = left.div_ceil(pool.tile_divisor()).next_multiple_of(BAND).min(STRIP_TILE);
            let end = rows.end.min(rows.start + most);
            left -= end - rows.start;
            rest = (end < rows.end).then(|| (work, routes.clone(), end..rows.end));
            Some((work, routes, rows.start..end))
        });
        pool.for_each(tiles, |(work, routes, rows)| {
            self.compute_strip(work, routes, rows, width, (values, blocks));
        });
    }

    /// Multiplies some of a strip's `rows`, which are whole bands, by the values of a part of its `routes`.
    fn compute_strip(
        &self,
        work @ Work { weights, shape, .. }: &Work,
        routes: Range<usize>,
        rows: Range<usize>,
        width: usize,
        (values, blocks): (&[f32], &[InputBlock]),
    ) {
        let ClusterLayout::Down { first_row, .. } = shape.layout else { return };
        let _span = self.tile_span(work, routes.len());
        let (kernels, down, first_row) = (self.compute.kernels, shape.down, first_row as usize);
        let Workspace { floats, sums, .. } = &mut *self.compute.workspace();
        // `[bands][routes][rows]`
        let sums = &mut sums[..routes.len() * rows.len()];
        sums.fill(0);
        let mut bytes = &weights[down.format.matrix_bytes(rows.start, down.cols)..];
        let mut is_finite = true;
        for (band, sums) in runs(rows.clone(), BAND).zip(sums.chunks_mut(routes.len() * BAND)) {
            let outputs = &mut floats[..sums.len()];
            for neurons in runs(0..down.cols, width) {
                let (is_first, cols) = (neurons.start == 0, neurons.len());
                let place =
                    self.place(&Patch { expert: shape.expert, neurons, routes: routes.clone() });
                let (values, blocks) = (values.get(place.clone()), blocks.get(in_blocks(place)));
                let inputs =
                    Inputs::new(values.unwrap_or_default(), blocks.unwrap_or_default(), cols);
                kernels.matmul(
                    Matrix::new(down.format, cols, bytes),
                    inputs,
                    GridMut::new(outputs, band.len()),
                );
                bytes = &bytes[down.format.matrix_bytes(band.len(), cols)..];
                if is_first {
                    let first = shape.expert * self.hidden + first_row + band.start;
                    self.add_bias(Part::DownBias, first, outputs, band.len());
                }
                is_finite &=
                    kernels.add_exact_rows(sums, outputs, &self.routes.weights[routes.clone()]);
            }
        }
        if !is_finite {
            return self.fault.raise(Error::NotFinite);
        }
        for (index, &row) in self.routes.rows[routes.clone()].iter().enumerate() {
            let own = sums
                .chunks(routes.len() * BAND)
                .filter_map(|band| band.chunks(band.len() / routes.len()).nth(index));
            self.sums.add_runs((row as usize, self.hidden), first_row + rows.start, own);
        }
    }

    /// Where a patch's values are among the layer's.
    fn place(&self, Patch { expert, neurons, routes }: &Patch) -> Range<usize> {
        let all = self.routes.of(*expert);
        let run = all.start * self.layer.spec.ffn.neurons + neurons.start * all.len();
        run + (routes.start - all.start) * neurons.len()
            ..run + (routes.end - all.start) * neurons.len()
    }
}

/// Cuts `range` into runs of `len`, of which the last may be shorter.
fn runs(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

fn in_blocks(values: Range<usize>) -> Range<usize> {
    InputBlock::count(values.start)..InputBlock::count(values.end)
}

/// Takes `part` and all before it off a buffer, unless that is the one that the layer does not use.
fn cut_off<'a, T>(buffer: &mut &'a mut [T], part: Range<usize>) -> &'a mut [T] {
    buffer.split_off_mut(..part.end).map_or(&mut [], |taken| &mut taken[part.start..])
}
