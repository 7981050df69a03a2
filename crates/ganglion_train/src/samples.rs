//! A layer's samples, in a scratch file.
//!
//! A sample is its input as `f16`, and then a bit for each neuron. They are written and read in runs,
//! which are long enough for efficient I/O and short enough for a batch to mix many parts of a text.

use std::{
    io::{Read, Seek, SeekFrom, Write},
    ops::Range,
    path::Path,
};

use bytemuck::{cast_slice, cast_slice_mut};
use ganglion_flash::Uncached;
use half::{f16, slice::HalfFloatSliceExt};

use crate::{Error, Result, matrix::Matrix};

/// The samples in a run.
pub const RUN: usize = 16;
/// The samples in a batch.
pub const BATCH: usize = 256;

/// The size of a feed-forward layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The length of its input.
    pub inputs: usize,
    /// The number of its neurons.
    pub neurons: usize,
}

impl Shape {
    /// The bytes that one sample takes on disk.
    pub fn sample_bytes(self) -> usize {
        self.words() * size_of::<u64>()
    }

    /// The bytes of memory that one [`Samples`] uses, including the page cache.
    pub fn held_bytes(self) -> usize {
        2 * RUN * self.sample_bytes() + Uncached::WINDOW_BYTES
    }

    fn input_words(self) -> usize {
        (self.inputs * size_of::<f16>()).div_ceil(size_of::<u64>())
    }

    fn words(self) -> usize {
        self.input_words() + self.neurons.div_ceil(64)
    }
}

/// A layer's inputs, and the neurons that fired for each. They are stored in an anonymous temporary
/// file, which is removed even if the process is killed.
pub struct Samples {
    shape: Shape,
    file: Uncached,
    /// How many runs are in the file.
    written: usize,
    /// The last run, until it is full.
    pending: Vec<u64>,
    /// The run that was last read, and its number.
    buffer: Vec<u64>,
    buffered: Option<usize>,
}

/// Samples as matrices, a row for each.
pub struct Batch {
    pub inputs: Matrix,
    /// 1 where a neuron fired, and otherwise 0.
    pub fired: Matrix,
}

impl Samples {
    /// Creates an empty set of samples, with its scratch file in `folder`.
    ///
    /// # Panics
    ///
    /// If the layer has no inputs or no neurons.
    pub fn new_in(folder: &Path, shape: Shape) -> Result<Self> {
        assert!(shape.inputs > 0 && shape.neurons > 0);
        let file = Uncached::new(tempfile::tempfile_in(folder)?);
        let buffer = vec![0; RUN * shape.words()];
        let pending = Vec::with_capacity(buffer.len());
        Ok(Self { shape, file, written: 0, pending, buffer, buffered: None })
    }

    /// Adds a sample. `fired` has a bit for each neuron, lowest first.
    ///
    /// # Panics
    ///
    /// If either is too short for the shape, or `input` is too long.
    pub fn push(&mut self, input: &[f32], fired: &[u64]) -> Result<()> {
        if !input.iter().all(|value| value.abs() <= f16::MAX.to_f32()) {
            return Err(Error::OutOfRange);
        }
        let start = self.pending.len();
        self.pending.resize(start + self.shape.input_words(), 0);
        cast_slice_mut::<_, f16>(&mut self.pending[start..])[..self.shape.inputs]
            .convert_from_f32_slice(input);
        self.pending.extend(&fired[..self.shape.neurons.div_ceil(64)]);
        if self.pending.len() == self.buffer.len() {
            self.seek(self.written)?;
            self.file.write_all(cast_slice(&self.pending))?;
            self.pending.clear();
            self.written += 1;
        }
        Ok(())
    }

    /// The layer's size.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// How many samples there are.
    pub fn count(&self) -> usize {
        self.written * RUN + self.pending.len() / self.shape.words()
    }

    /// The bit mask of the neurons that fired for sample `index`. Sequential access is fastest.
    ///
    /// # Panics
    ///
    /// If there is no such sample.
    pub fn fired(&mut self, index: usize) -> Result<&[u64]> {
        assert!(index < self.count());
        let (words, input_words) = (self.shape.words(), self.shape.input_words());
        Ok(&self.read(index / RUN)?[index % RUN * words..][input_words..words])
    }

    pub(crate) fn runs(&self) -> Range<usize> {
        0..self.count().div_ceil(RUN)
    }

    /// Visits these runs in order, a batch at a time.
    pub(crate) fn for_each_batch(
        &mut self,
        runs: impl IntoIterator<Item = usize>,
        mut visit: impl FnMut(&mut Batch) -> Result<()>,
    ) -> Result<()> {
        let Shape { inputs, neurons } = self.shape;
        let mut batch =
            Batch { inputs: Matrix::zeros(BATCH, inputs), fired: Matrix::zeros(BATCH, neurons) };
        let mut runs = runs.into_iter().peekable();
        while runs.peek().is_some() {
            batch.inputs.set_height(0);
            batch.fired.set_height(0);
            runs.by_ref().take(BATCH / RUN).try_for_each(|run| self.append(run, &mut batch))?;
            visit(&mut batch)?;
        }
        Ok(())
    }

    fn append(&mut self, run: usize, batch: &mut Batch) -> Result<()> {
        let shape = self.shape;
        for sample in self.read(run)?.chunks_exact(shape.words()) {
            let (input, mask) = sample.split_at(shape.input_words());
            let row = batch.inputs.height();
            batch.inputs.set_height(row + 1);
            batch.fired.set_height(row + 1);
            cast_slice::<_, f16>(input)[..shape.inputs]
                .convert_to_f32_slice(batch.inputs.up_to(row).1);
            for (fired, &(mut bits)) in batch.fired.up_to(row).1.chunks_mut(64).zip(mask) {
                bits &= u64::MAX >> (64 - fired.len());
                while bits != 0 {
                    fired[bits.trailing_zeros() as usize] = 1.0;
                    bits &= bits - 1;
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, run: usize) -> Result<&[u64]> {
        if run == self.written {
            return Ok(&self.pending);
        }
        if self.buffered.take() != Some(run) {
            self.seek(run)?;
            self.file.read_exact(cast_slice_mut(&mut self.buffer))?;
        }
        self.buffered = Some(run);
        Ok(&self.buffer)
    }

    fn seek(&mut self, run: usize) -> Result<u64> {
        let offset = run as u64 * size_of_val(&self.buffer[..]) as u64;
        Ok(self.file.seek(SeekFrom::Start(offset))?)
    }
}
