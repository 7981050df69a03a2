//! The kernels and the threads, and how rows and matrices are shared out between them.

mod allocator;
mod buffer;
mod sliced;

use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
};

pub(crate) use allocator::Allocator;
use bevy_ecs::prelude::*;
pub(crate) use buffer::{Buffer, InputBuffer};
use bytemuck::Zeroable;
use crossbeam_utils::CachePadded;
use ganglion_flash::Pages;
use ganglion_kernels::{
    Attention, DeltaHead, GridMut, InputBlock, Inputs, Kernels, Matrix, RowSum,
};
use ganglion_model::{Activation, ScatteredChecksum};
use ganglion_plan::{MAX_DRAFT, Widths};
use ganglion_trace::Recorder;
pub(crate) use sliced::{SlicedMatrix, floats};

use crate::executor::{Pool, spin_lock};

/// The maximum number of rows in a tile of a cluster or a matrix, so that their inputs stay in the core's
/// private CPU cache.
pub(crate) const TILE_ROWS: usize = 96;
/// How many of a cluster's outputs a thread computes before it adds them to the layer's sums, so that
/// they stay in its own cache.
pub(crate) const TILE_OUTPUTS: usize = TILE_ROWS * 512;
/// The maximum number of clusters in a tile. They add to the same sums while those are in the CPU cache.
pub(crate) const TILE_CLUSTERS: usize = 4;
/// The most rows of a down matrix's strip that a thread takes at a time.
pub(crate) const STRIP_TILE: usize = 256;
/// How many neurons a thread scores at a time: a multiple of a mask's word, and of a panel.
pub(crate) const PREDICTOR_STRIP: usize = 512;
/// How many rows a thread takes at a time in work that goes row by row. Decoding is one band.
pub(crate) const BAND_ROWS: usize = MAX_DRAFT + 1;
/// The minimum work that is worth handing to another thread, in bytes of weights times their inputs.
const MIN_TILE: usize = 18 << 10;
/// In bytes.
const CHECKSUM_TILE: usize = 128 << 10;

#[derive(Resource)]
pub(crate) struct Compute {
    pub kernels: Kernels,
    pub pool: Arc<Pool>,
    pub recorder: Recorder,
    pub workspaces: Vec<CachePadded<Mutex<Workspace>>>,
}

/// One thread's scratch.
pub(crate) struct Workspace {
    pub floats: Vec<f32>,
    pub blocks: Vec<InputBlock>,
    pub sum: RowSum,
    /// For a tile of a strip.
    pub sums: Vec<i64>,
}

impl Workspace {
    pub fn declare(alloc: &mut Allocator, widths: &Widths) -> CachePadded<Mutex<Self>> {
        let cluster = TILE_ROWS * widths.neurons + TILE_OUTPUTS.max(TILE_ROWS * widths.neurons);
        let scores = if widths.ranks > 0 { TILE_ROWS * PREDICTOR_STRIP } else { 0 };
        let router_inputs = BAND_ROWS * widths.hidden;
        let others = [
            scores,
            router_inputs,
            Attention::SCRATCH,
            DeltaHead::SCRATCH,
            widths.landing,
            widths.channels,
        ];
        let floats = others.into_iter().fold(cluster, usize::max);
        let is_split = widths.split_floats + widths.split_rounded > 0;
        let blocks = TILE_CLUSTERS * TILE_ROWS * InputBlock::count(widths.neurons);
        let blocks = blocks.max(TILE_ROWS * InputBlock::count(widths.latent));
        let sum = alloc.foreign(RowSum::bytes(widths.bundle), || RowSum::new(widths.bundle));
        CachePadded::new(Mutex::new(Self {
            floats: alloc.repeat(floats, |_| 0.0),
            blocks: alloc.repeat(blocks, |_| InputBlock::zeroed()),
            sums: alloc.repeat(if is_split { TILE_ROWS * STRIP_TILE } else { 0 }, |_| 0),
            sum: sum.unwrap_or_else(|| RowSum::new(0)),
        }))
    }
}

/// A matrix, its inputs, and where their product goes.
pub(crate) type Product<'a> = (SlicedMatrix<'a>, Inputs<'a>, GridMut<'a>);

impl Compute {
    /// The calling thread's scratch. Threads outside the pool share one.
    pub fn workspace(&self) -> MutexGuard<'_, Workspace> {
        spin_lock(&self.workspaces[Pool::worker()])
    }

    /// Computes the products on all the threads.
    pub fn multiply<'a>(&self, products: impl IntoIterator<Item = Product<'a>, IntoIter: Send>) {
        let tiles = products.into_iter().flat_map(|(matrix, inputs, out)| {
            let tiles = self.tiles(matrix, out);
            tiles.map(move |(row, matrix, out)| (matrix, inputs.starting_at(row), out))
        });
        self.pool.for_each(tiles, |(matrix, inputs, out)| self.kernels.matmul(matrix, inputs, out));
    }

    /// Cuts a product into tiles: each one's first input, and its part of `matrix` and of `out`.
    ///
    /// Tiles shrink towards the end of the matrix, so that most of it is read in long streams and
    /// yet the threads finish together.
    pub fn tiles<'a>(
        &self,
        matrix: SlicedMatrix<'a>,
        out: GridMut<'a>,
    ) -> impl Iterator<Item = (usize, Matrix<'a>, GridMut<'a>)> + Send + use<'a> {
        let divisor = self.pool.tile_divisor();
        let band = out.rows().div_ceil(out.rows().div_ceil(TILE_ROWS).max(1)).max(1);
        let row_bytes = matrix.tensor.format.row_bytes(matrix.tensor.cols);
        let (least, cols) = (MIN_TILE.div_ceil(band * row_bytes), out.cols());
        let width = move |left: usize| {
            let in_slice = matrix.slice_rows - (cols - left) % matrix.slice_rows;
            left.div_ceil(divisor)
                .max(least)
                .next_multiple_of(Matrix::strip_rows(band))
                .min(in_slice)
        };
        out.bands(band).flat_map(move |(row, out)| {
            out.strips(width).map(move |(col, out)| (row, matrix.starting_at(col), out))
        })
    }

    /// The checksum of `bytes`, computed on all threads, since they are often waiting for these bytes anyway.
    pub fn checksum(&self, bytes: &[u8]) -> u32 {
        let sum = ScatteredChecksum::new(bytes.len() as u64);
        let tiles = (0..).step_by(CHECKSUM_TILE).zip(bytes.chunks(CHECKSUM_TILE));
        self.pool.for_each(tiles, |(offset, tile)| sum.add(offset, tile));
        sum.finish()
    }

    /// Normalises each row of `source` into `values`, and rounds it into `blocks`.
    pub fn normalize(
        &self,
        source: &[f32],
        weights: &[f32],
        epsilon: f32,
        (values, blocks): (&mut [f32], &mut [InputBlock]),
    ) {
        for (source, values) in source.chunks(weights.len()).zip(values.chunks_mut(weights.len())) {
            self.kernels.rms_norm(source, weights, epsilon, values);
        }
        self.round(values, weights.len(), blocks);
    }

    /// [Normalises](Self::normalize) all of a step's rows, on all the threads.
    pub fn normalize_all(
        &self,
        source: &[f32],
        weights: &[f32],
        epsilon: f32,
        out: &mut InputBuffer,
    ) {
        let cols = weights.len();
        let bands =
            source.chunks(BAND_ROWS * cols).zip(out.bands(source.len() / cols, cols, BAND_ROWS));
        self.pool.for_each(bands, |(source, band)| self.normalize(source, weights, epsilon, band));
    }

    /// Normalises each row or head of `values` in place, unless there are no `weights`.
    pub fn renormalize(&self, values: &mut [f32], weights: &[f32], epsilon: f32) {
        if !weights.is_empty() {
            self.kernels.rms_norm_each(values, weights.len(), weights, epsilon);
        }
    }

    /// Normalises each `group` of values in `rows` in place. A row is as long as `weights`.
    pub fn renormalize_groups(
        &self,
        rows: &mut [f32],
        group: usize,
        weights: &[f32],
        epsilon: f32,
    ) {
        for row in rows.chunks_mut(weights.len()) {
            for (values, weights) in row.chunks_mut(group).zip(weights.chunks(group)) {
                self.renormalize(values, weights, epsilon);
            }
        }
    }

    /// Replaces each of `gates` by its neuron's value.
    pub fn activate(&self, activation: Activation, gates: &mut [f32], ups: &[f32]) {
        match activation {
            Activation::Silu => self.kernels.swiglu(gates, ups),
            Activation::Reglu => self.kernels.reglu(gates, ups),
            Activation::SquaredRelu => self.kernels.squared_relu(gates, ups),
            Activation::Gelu => self.kernels.geglu(gates, ups),
            Activation::ClampedSilu { slope, limit } => {
                self.kernels.clamped_swiglu(gates, ups, slope, limit);
            }
            _ => (gates.iter_mut().zip(ups))
                .for_each(|(gate, &up)| *gate = activation.of_gate(*gate) * activation.of_up(up)),
        }
    }

    /// Quantizes all of a step's rows as matrix inputs, without a norm, on all threads.
    pub fn round_all(&self, source: &[f32], cols: usize, out: &mut InputBuffer) {
        let bands =
            source.chunks(BAND_ROWS * cols).zip(out.bands(source.len() / cols, cols, BAND_ROWS));
        self.pool.for_each(bands, |(source, (values, blocks))| {
            values.copy_from_slice(source);
            self.round(values, cols, blocks);
        });
    }

    /// Rounds rows of `cols` values to eight bits.
    pub fn round(&self, values: &[f32], cols: usize, blocks: &mut [InputBlock]) {
        for (values, blocks) in
            values.chunks(cols).zip(blocks.chunks_mut(InputBlock::count(cols).max(1)))
        {
            self.kernels.round_inputs(values, blocks);
        }
    }
}

/// Pre-faults `memory` on all threads. A prefill's can be hundreds of megabytes.
pub(crate) fn populate<'a>(pool: &Pool, memory: impl Iterator<Item = &'a Pages> + Send) {
    let pieces = memory.flat_map(|pages| pages.pieces().map(move |piece| (pages, piece)));
    pool.for_each(pieces, |(pages, piece)| pages.populate(piece));
}

/// Cuts `range` into as few tiles as will do, of about the same size.
pub(crate) fn even_parts(range: Range<usize>) -> impl Iterator<Item = Range<usize>> + Clone {
    // A multiple of every instruction set's tile of tokens.
    let size =
        range.len().div_ceil(range.len().div_ceil(TILE_ROWS).max(1)).next_multiple_of(12).max(1);
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}
