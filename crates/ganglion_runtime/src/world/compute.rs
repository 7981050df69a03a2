//! The kernels and the threads, and how rows and matrices are shared out between them.

use std::sync::{Arc, Mutex, MutexGuard};

use bevy_ecs::prelude::*;
use bytemuck::Zeroable;
use crossbeam_utils::CachePadded;
use ganglion_kernels::{GridMut, InputBlock, Inputs, Kernels, Matrix, RowSum};
use ganglion_model::{Activation, ScatteredChecksum};
use ganglion_plan::{MAX_DRAFT, Placement};
use ganglion_trace::Recorder;

use super::InputBuffer;
use crate::{
    Config,
    executor::{Pool, spin_lock},
};

/// How many rows a thread takes at a time in work that goes row by row. Decoding is one band.
pub(crate) const BAND_ROWS: usize = MAX_DRAFT + 1;
/// How many rows go through a matrix together, so that their inputs stay in a core's own cache.
const PRODUCT_ROWS: usize = 96;
/// The fewest multiply-adds that are worth handing to another thread.
const LEAST_TILE: usize = 1 << 15;
/// In bytes.
const CHECKSUM_TILE: usize = 128 << 10;

#[derive(Resource)]
pub(crate) struct Compute {
    pub kernels: Kernels,
    pub pool: Arc<Pool>,
    pub recorder: Recorder,
    workspaces: Vec<CachePadded<Mutex<Workspace>>>,
}

/// The recorder, for the systems that a replay runs too.
#[derive(Default, Resource)]
pub(crate) struct Tracer(pub Recorder);

/// One thread's scratch.
pub(crate) struct Workspace {
    pub floats: Vec<f32>,
    pub blocks: Vec<InputBlock>,
    pub sum: RowSum,
}

/// A matrix, its inputs, and where their product goes.
pub(crate) type Product<'a> = (Matrix<'a>, Inputs<'a>, GridMut<'a>);

impl Compute {
    pub fn new(plan: &ganglion_plan::Plan, config: &Config, placement: &Placement) -> Self {
        let (floats, blocks) = plan.widths.workspace();
        let workspace = |_| {
            Mutex::new(Workspace {
                floats: vec![0.0; floats],
                blocks: vec![InputBlock::zeroed(); blocks],
                sum: RowSum::new(plan.widths.bundle),
            })
            .into()
        };
        Self {
            kernels: config.kernels,
            pool: Arc::new(Pool::placed(placement)),
            recorder: config.recorder.clone(),
            workspaces: (0..plan.threads).map(workspace).collect(),
        }
    }

    /// The calling thread's scratch. Threads outside the pool take turns with one.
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
        matrix: Matrix<'a>,
        out: GridMut<'a>,
    ) -> impl Iterator<Item = (usize, Matrix<'a>, GridMut<'a>)> + Send + use<'a> {
        let divisor = self.pool.tile_divisor();
        let band = out.rows().div_ceil(out.rows().div_ceil(PRODUCT_ROWS).max(1)).max(1);
        let least = LEAST_TILE.div_ceil(band * matrix.cols());
        let width = move |left: usize| {
            left.div_ceil(divisor).max(least).next_multiple_of(Matrix::STRIP_ROWS)
        };
        out.bands(band).flat_map(move |(row, out)| {
            out.strips(width).map(move |(col, out)| (row, matrix.starting_at(col), out))
        })
    }

    /// The checksum of `bytes`, on all the threads. The others often wait for these very bytes.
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

    /// Normalises each row or head of `values` where it lies, if there are `weights` for that.
    pub fn renormalize(&self, values: &mut [f32], weights: &[f32], epsilon: f32) {
        if !weights.is_empty() {
            self.kernels.rms_norm_each(values, weights.len(), weights, epsilon);
        }
    }

    /// Replaces each of `gates` by its neuron's value.
    pub fn activate(&self, activation: Activation, gates: &mut [f32], ups: &[f32]) {
        match activation {
            Activation::Silu => self.kernels.swiglu(gates, ups),
            Activation::Gelu => self.kernels.geglu(gates, ups),
            Activation::ClampedSilu { slope, limit } => {
                self.kernels.clamped_swiglu(gates, ups, slope, limit);
            }
            _ => (gates.iter_mut().zip(ups))
                .for_each(|(gate, &up)| *gate = activation.of_gate(*gate) * activation.of_up(up)),
        }
    }

    /// Makes inputs of all of a step's rows as they are, on all the threads.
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
