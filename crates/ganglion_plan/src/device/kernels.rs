//! Timing the kernels on this machine's cores, alone and beside a stream of reads.

use std::{
    hash::{BuildHasher, RandomState},
    hint::black_box,
    io,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use bytemuck::Zeroable;
use ganglion_flash::{ALIGN, Arena, Flash, Pages, Read, Slot};
use ganglion_kernels::{
    Format, GridMut, InputBlock, InputGroup, Inputs, Kernels, Matrix, RowInput, RowSum,
};

use super::FormatCost;
use crate::Placement;

const FORMAT: Format = Format::Q4_0;
/// The shape of a tile, which is what a thread computes between two readings of the clock.
const COLS: usize = 2048;
const TILE_ROWS: usize = 256;
const TILE_BYTES: usize = FORMAT.matrix_bytes(TILE_ROWS, COLS);
const ROW_BYTES: usize = FORMAT.bundle_row_bytes(COLS);
const BUNDLES: usize = 64;
const BATCH: usize = 24;
/// The height of a matrix that stays in a core's own cache.
const CACHED_ROWS: usize = 64;

/// What is timed.
#[derive(Clone, Copy)]
pub(super) enum Task {
    /// One row through a matrix, counted in bytes.
    Matrix,
    /// One row through scattered bundles, counted in bytes.
    Bundles,
    /// Many rows through a matrix, counted in multiply-adds.
    Batch,
}

/// A benchmark fixture with synthetic weights that are larger than the CPU's caches.
pub(super) struct KernelBench {
    kernels: Kernels,
    weights: Pages,
    values: Vec<f32>,
    blocks: Vec<InputBlock>,
    groups: Vec<InputGroup>,
}

impl KernelBench {
    pub fn new(kernels: Kernels, bytes: usize) -> io::Result<Self> {
        let mut weights =
            Pages::new(bytes.max(TILE_BYTES).max(Format::F32.matrix_bytes(CACHED_ROWS, COLS)))?;
        // Two of these bytes make a scale of about 1. Unwritten pages would all be one page.
        weights.fill(0x3c);
        let values: Vec<f32> = (0..BATCH * COLS).map(|index| (index as f32).sin() / 64.0).collect();
        let mut blocks = vec![InputBlock::zeroed(); InputBlock::count(values.len())];
        kernels.round_inputs(&values, &mut blocks);
        let mut groups = vec![InputGroup::zeroed(); InputGroup::count(COLS)];
        kernels.group_inputs(&blocks[..InputBlock::count(COLS)], &mut groups);
        Ok(Self { kernels, weights, values, blocks, groups })
    }

    /// The combined throughput per second of the threads numbered `seats`. The first thread keeps
    /// `traffic` going between its tiles, as one of the engine's workers would.
    pub fn rate(
        &self,
        task: Task,
        (placement, seats): (&Placement, Range<usize>),
        time: Duration,
        mut traffic: Option<&mut Traffic>,
    ) -> io::Result<f64> {
        let random = RandomState::new();
        let (tiles, first) = (self.weights.len() / TILE_BYTES, random.hash_one(0) as usize >> 1);
        let run = |mut tile: usize, mut traffic: Option<&mut Traffic>| -> io::Result<f64> {
            let (mut out, mut sum) = (vec![0.0; BATCH * TILE_ROWS], RowSum::new(COLS));
            let (start, mut done) = (Instant::now(), 0);
            while done == 0 || start.elapsed() < time {
                tile = (tile + 1) % tiles;
                done += match task {
                    Task::Matrix => self.multiply(tile, 1, &mut out).0,
                    Task::Batch => self.multiply(tile, BATCH, &mut out).1,
                    Task::Bundles => self.gather(random.hash_one(done + tile), &mut out, &mut sum),
                };
                traffic.as_deref_mut().map_or(Ok(()), Traffic::keep_up)?;
            }
            Ok(done as f64 / start.elapsed().as_secs_f64())
        };
        thread::scope(|scope| {
            let workers = seats.clone().map(|seat| {
                let (take_seat, traffic, run) = (placement.seat(seat), traffic.take(), &run);
                let tile = first % tiles + seat * tiles / seats.len();
                thread::Builder::new().spawn_scoped(scope, move || {
                    take_seat();
                    run(tile, traffic)
                })
            });
            let workers = workers.collect::<io::Result<Vec<_>>>()?;
            let failed = |_| Err(io::Error::other("a kernel failed while it was timed"));
            workers.into_iter().map(|worker| worker.join().unwrap_or_else(failed)).sum()
        })
    }

    /// Times each format on the calling thread, with weights that are in its cache.
    pub fn format_costs(&self) -> Vec<FormatCost> {
        let mut out = vec![0.0; BATCH * CACHED_ROWS];
        let mut seconds = |format, rows: usize| {
            let matrix = Matrix::new(format, COLS, &self.weights);
            let once = |_| {
                let (start, out) = (Instant::now(), &mut out[..rows * CACHED_ROWS]);
                let inputs = Inputs::new(&self.values, &self.blocks, COLS);
                self.kernels.matmul(matrix, inputs, GridMut::new(black_box(out), CACHED_ROWS));
                start.elapsed().as_secs_f64()
            };
            (0..4).map(once).fold(f64::INFINITY, f64::min)
        };
        let unit = (seconds(FORMAT, BATCH) / BATCH as f64).max(f64::MIN_POSITIVE);
        let cost = |&format: &Format| {
            let (first_row, all) = (seconds(format, 1) / unit, seconds(format, BATCH) / unit);
            FormatCost { format, first_row, next_row: (all - first_row) / (BATCH - 1) as f64 }
        };
        Format::ALL.iter().map(cost).collect()
    }

    /// Returns the bytes that it read, and its multiply-adds.
    fn multiply(&self, tile: usize, rows: usize, out: &mut [f32]) -> (usize, usize) {
        let matrix = Matrix::new(FORMAT, COLS, &self.weights[tile * TILE_BYTES..][..TILE_BYTES]);
        let grid = GridMut::new(&mut out[..rows * TILE_ROWS], TILE_ROWS);
        self.kernels.matmul(matrix, Inputs::new(&self.values, &self.blocks, COLS), grid);
        black_box(out);
        (TILE_BYTES, rows * TILE_ROWS * COLS)
    }

    fn gather(&self, mut random: u64, out: &mut [f32], sum: &mut RowSum) -> usize {
        let bundles: [&[u8]; BUNDLES] = std::array::from_fn(|_| {
            random = random.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
            let place = (random >> 33) as usize % (self.weights.len() / (3 * ROW_BYTES));
            &self.weights[place * 3 * ROW_BYTES..]
        });
        let [gates, ups, downs] = [0, 1, 2].map(|row| bundles.map(|it| &it[row * ROW_BYTES..]));
        let input = RowInput { values: &self.values[..COLS], groups: &self.groups };
        self.kernels.dot_rows(FORMAT, &gates, input, out);
        self.kernels.dot_rows(FORMAT, &ups, input, out);
        black_box(out);
        black_box(self.kernels.add_rows(FORMAT, COLS, &downs, &self.values[..BUNDLES], sum));
        BUNDLES * 3 * ROW_BYTES
    }
}

/// Random reads of one size, at a steady pace as far as the device keeps up.
pub(super) struct Traffic<'a> {
    flash: &'a mut Flash,
    idle: Vec<Slot>,
    bytes: usize,
    random: RandomState,
    /// The interval between reads, and when the next is due.
    period: Duration,
    due: Instant,
    /// How many have been started.
    pub reads: u64,
}

impl<'a> Traffic<'a> {
    /// `bytes` must be no more than `flash` holds.
    pub fn new(
        flash: &'a mut Flash,
        (bytes, depth): (usize, usize),
        period: Duration,
    ) -> io::Result<Self> {
        let (slot_bytes, depth) = (flash.slot_bytes(bytes), depth.min(flash.depth()));
        let arena = Arena::default();
        let idle = (0..depth).map_while(|_| arena.slot(slot_bytes)).collect();
        let (random, due) = (RandomState::new(), Instant::now());
        let mut this = Self { flash, idle, bytes, random, period: Duration::ZERO, due, reads: 0 };
        // The first read into a slot faults its pages in.
        this.keep_up()?;
        this.rest()?;
        (this.period, this.reads) = (period, 0);
        Ok(this)
    }

    /// Waits for the reads in flight, and restarts the pacing.
    pub fn rest(&mut self) -> io::Result<()> {
        while let Some(landed) = self.flash.wait() {
            landed.result?;
            self.idle.push(landed.slot);
        }
        self.due = Instant::now();
        Ok(())
    }

    fn keep_up(&mut self) -> io::Result<()> {
        while let Some(landed) = self.flash.poll() {
            landed.result?;
            self.idle.push(landed.slot);
        }
        let places = (self.flash.window_len() - self.bytes as u64) / ALIGN as u64 + 1;
        let now = Instant::now();
        while let Some(slot) = self.idle.pop_if(|_| self.due <= now) {
            (self.reads, self.due) = (self.reads + 1, self.due + self.period);
            let offset = self.random.hash_one((self.reads, now)) % places * ALIGN as u64;
            self.flash.submit(Read { id: 0, offset, len: self.bytes, slot })?;
        }
        self.flash.flush();
        Ok(())
    }
}

impl Drop for Traffic<'_> {
    fn drop(&mut self) {
        while self.flash.wait().is_some() {}
    }
}
