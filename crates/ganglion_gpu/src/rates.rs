//! How fast a GPU is, for dividing work with the CPU and for keeping submissions short.

use std::{fmt, time::Instant};

use ganglion_kernels::Format;

use crate::{
    Error, Gpu, Sizes,
    kernels::{Add, Multiply, Piece, Rows},
    submission::{Command, Request},
};

/// The matrix that is timed.
const FORMAT: Format = Format::Q4_0;
const COLS: usize = 2048;
const MANY_ROWS: usize = 128;
/// The maximum number of matrix rows in the product with `MANY_ROWS` inputs.
const MAX_OUTPUTS: usize = 8192;
/// The maximum memory to use. The matrix takes a quarter, which exceeds most GPUs' caches.
const MAX_MEMORY: usize = 256 << 20;
/// Work is doubled until it takes this many seconds.
const ENOUGH: f64 = 1e-3;

/// A GPU's measured latencies and throughputs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// The round-trip time of a minimal submission, in seconds.
    pub latency: f64,
    /// The overhead of each additional dispatch, in seconds.
    pub dispatch: f64,
    /// The upload bandwidth for weights, in bytes per second.
    pub upload: f64,
    /// The bandwidth of a copy within GPU memory, in bytes per second, counting both reads and
    /// writes.
    pub memory: f64,
    /// Bytes of weights per second in a matrix product with one input row.
    pub matrix: f64,
    /// Multiply-adds per second in a matrix product with many input rows.
    pub macs: f64,
}

impl Rates {
    /// The cost of a multiply-add in this `format`, relative to the measured `Q4_0`. Floats cost
    /// more because they are loaded and multiplied one at a time; their factor is an estimate.
    pub fn cost_of(format: ganglion_kernels::Format) -> usize {
        if format.is_quantized() { 1 } else { 8 }
    }

    /// The estimated time of a product that reads `bytes` of weights and does `macs` multiply-adds.
    pub fn compute_seconds(&self, bytes: f64, macs: f64) -> f64 {
        (bytes / self.matrix).max(macs / self.macs)
    }
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [matrix, macs, upload] = [self.matrix, self.macs, self.upload].map(|rate| rate / 1e9);
        write!(
            f,
            "{matrix:.2} GB/s for one row, {macs:.1} billion multiply-adds a second for many, and uploads at {upload:.1} GB/s"
        )
    }
}

impl Gpu {
    /// Benchmarks the GPU using about `memory` bytes, and from then on uses the result to keep
    /// submissions short. Frees every buffer.
    ///
    /// # Errors
    ///
    /// If the GPU fails.
    pub fn measure(&mut self, memory: usize) -> Result<Rates, Error> {
        let (memory, row_bytes) = (memory.min(MAX_MEMORY), FORMAT.row_bytes(COLS));
        let outputs = ((memory / 4).min(self.info().largest_buffer) / row_bytes / 64).max(1) * 64;
        let (bytes, wide) = (outputs * row_bytes, (outputs / 4).min(MAX_OUTPUTS));
        let staging = (bytes / 8).min(4 << 20);
        let words = outputs.max(MANY_ROWS * wide);
        self.allocate(Sizes { words, runs: MANY_ROWS * COLS / 32, staging, downloads: [0; 2] })?;
        let [weights, spare] = [(); 2].map(|()| self.weights_buffer(bytes));

        let nothing = Add::of(0, 1);
        let latency = self.best_time(&|gpu| gpu.add(1, nothing))?;
        let mut rate = |least: usize, most: usize, work: &dyn Fn(&mut Self, usize)| {
            let mut amount = least;
            loop {
                let seconds = self.best_time(&|gpu| work(gpu, amount))?;
                if seconds - latency >= ENOUGH || 2 * amount > most {
                    // Noise can make the latency seem to be all of it.
                    return Ok::<_, Error>(amount as f64 / (seconds - latency).max(seconds / 4.0));
                }
                amount *= 2;
            }
        };
        let multiply = |gpu: &mut Self, rows, outputs| {
            let settings = Multiply { cols: COLS, outputs, stride: outputs, ..Multiply::default() };
            let piece = Piece { at: 0, first: 0, len: outputs };
            gpu.multiply(Rows::dense(rows), (weights, FORMAT), &[piece], settings);
        };
        let source = vec![0x11; staging];
        let rates = Rates {
            latency,
            dispatch: rate(4, 256, &|gpu, count| (0..count).for_each(|_| gpu.add(1, nothing)))?
                .recip(),
            upload: staging as f64
                * rate(1, bytes / staging, &|gpu, count| {
                    (0..count)
                        .for_each(|index| gpu.write_weights(weights, index * staging, &source));
                })?,
            memory: 2.0
                * rate(staging, bytes, &|gpu, len| {
                    gpu.recording.commands.push(Command::Copy { from: weights, to: spare, len });
                })?,
            matrix: row_bytes as f64
                * rate(64, outputs, &|gpu, outputs| multiply(gpu, 1, outputs))?,
            macs: (MANY_ROWS * COLS) as f64
                * rate(wide.min(64), wide, &|gpu, outputs| multiply(gpu, MANY_ROWS, outputs))?,
        };
        self.request(Request::Pace(rates));
        self.allocate(Sizes::default()).map(|()| rates)
    }

    /// The shortest of three runs, in seconds. The first may compile a shader, and any may wait for
    /// a frame.
    fn best_time(&mut self, work: &dyn Fn(&mut Self)) -> Result<f64, Error> {
        (0..3).try_fold(f64::INFINITY, |best, _| {
            let start = Instant::now();
            work(self);
            self.finish().map(|()| start.elapsed().as_secs_f64().min(best))
        })
    }
}
