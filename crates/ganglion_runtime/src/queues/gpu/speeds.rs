//! Both processors' measured rates, and what giving work to the GPU would gain.

use std::{ops::Mul, time::Instant};

use bevy_ecs::prelude::*;
use bytemuck::Zeroable;
use ganglion_gpu::{Error, Gpu, Rates};
use ganglion_kernels::{GridMut, InputBlock, Inputs};
use ganglion_model::Tensor;

use crate::{
    compute::{Compute, SlicedMatrix, TILE_ROWS},
    queues::DenseOptions,
};

/// The size of some weights, and the multiply-adds that are done with them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub bytes: f64,
    pub macs: f64,
}

impl Load {
    /// The load of one row through `matrices`.
    pub fn of(matrices: impl IntoIterator<Item = Tensor>) -> Self {
        matrices.into_iter().fold(Self::default(), |sum, it| Self {
            bytes: sum.bytes + it.bytes() as f64,
            macs: sum.macs + (it.rows * it.cols) as f64,
        })
    }

    pub fn for_rows(self, rows: f64) -> Self {
        Self { macs: self.macs * rows, ..self }
    }
}

impl Mul<f64> for Load {
    type Output = Self;

    fn mul(self, share: f64) -> Self {
        Self { bytes: self.bytes * share, macs: self.macs * share }
    }
}

pub(crate) struct Speeds {
    pub gpu: Rates,
    /// The CPU's throughput per second: bytes with one row, and multiply-adds with many.
    cpu: Load,
    /// If this is given the rates are ignored. The GPU then gets all that it can do, but only this
    /// share of the clusters that would have to be streamed.
    pub share: Option<f32>,
}

impl Speeds {
    /// Times the `gpu`, in no more than this `memory`.
    pub fn of(gpu: &mut Gpu, options: &DenseOptions, memory: usize) -> Result<Self, Error> {
        let measured = gpu.measure(memory)?;
        options.status.set_gpu_rates(measured);
        let is_forced = options.gpu.forced && options.simulated_gpu_rates.is_none();
        Ok(Self {
            gpu: options.simulated_gpu_rates.map_or(measured, |simulate| simulate(measured)),
            cpu: Load { bytes: f64::INFINITY, macs: f64::INFINITY },
            share: options.share.or(is_forced.then_some(1.0)),
        })
    }

    /// Times the CPU on a model's output `matrix`: all of it for one row, and a part for many.
    pub fn time_cpu(&mut self, compute: &Compute, matrix: SlicedMatrix) {
        let Tensor { rows: vocab, cols, .. } = matrix.tensor;
        let (floats, blocks) = (
            vec![0.0; TILE_ROWS * cols],
            vec![InputBlock::zeroed(); TILE_ROWS * InputBlock::count(cols)],
        );
        let time = |rows: usize, outputs: usize| {
            let mut out = vec![0.0; rows * outputs];
            let mut once = || {
                let start = Instant::now();
                compute.multiply([(
                    matrix,
                    Inputs::new(&floats, &blocks, cols),
                    GridMut::new(&mut out, outputs),
                )]);
                start.elapsed().as_secs_f64()
            };
            let seconds = once().min(once());
            Load::of([Tensor { rows: outputs, ..matrix.tensor }]).for_rows(rows as f64)
                * seconds.recip()
        };
        // The GPU is to be compared on the same format.
        self.gpu.macs /= Rates::cost_of(matrix.tensor.format) as f64;
        self.cpu =
            Load { bytes: time(1, vocab).bytes, macs: time(TILE_ROWS, vocab.min(4096)).macs };
    }

    pub fn cpu_seconds(&self, load: Load) -> f64 {
        (load.bytes / self.cpu.bytes).max(load.macs / self.cpu.macs)
    }

    /// Weights that are not resident are uploaded while others are computed.
    pub fn gpu_seconds(&self, load: Load, is_resident: bool) -> f64 {
        let upload = if is_resident { 0.0 } else { load.bytes / self.gpu.upload };
        self.gpu.compute_seconds(load.bytes, load.macs).max(upload)
    }

    /// How much sooner the GPU would finish a `load`, in seconds.
    pub fn gain(&self, load: Load, is_resident: bool) -> f64 {
        match self.share {
            Some(_) => f64::INFINITY,
            None => self.cpu_seconds(load) - self.gpu_seconds(load, is_resident),
        }
    }

    /// Whether the GPU is the faster with this many `rows` through weights that it holds.
    pub fn wins(&self, rows: usize) -> bool {
        // Weights of about four bits.
        self.gain(Load { bytes: 1.0, macs: 2.0 * rows as f64 }, true) > 0.0
    }
}
