//! Buffers of rows.
//!
//! They are mapped separately from the heap, so that a prefill's memory is really returned to the system.

use std::{
    io,
    marker::PhantomData,
    slice::{Chunks, ChunksMut},
};

use bytemuck::Pod;
use ganglion_flash::Pages;
use ganglion_kernels::{GridMut, InputBlock, Inputs};

use super::BAND_ROWS;

/// Room for some values, which start as zeros.
pub(crate) struct Buffer<T>(Option<Pages>, PhantomData<T>);

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self(None, PhantomData)
    }
}

impl<T: Pod> Buffer<T> {
    pub fn new(len: usize) -> io::Result<Self> {
        if len == 0 {
            return Ok(Self::default());
        }
        Ok(Self(Some(Pages::new(len * size_of::<T>())?), PhantomData))
    }

    pub fn memory(&self) -> Option<&Pages> {
        self.0.as_ref()
    }

    /// The first `rows` rows of `cols` values.
    pub fn rows(&self, rows: usize, cols: usize) -> &[T] {
        let bytes = self.0.as_deref().filter(|_| rows * cols > 0);
        bytes.map_or(&[], |bytes| bytemuck::cast_slice(&bytes[..rows * cols * size_of::<T>()]))
    }

    /// One `row` of `cols` values.
    pub fn row(&self, row: usize, cols: usize) -> &[T] {
        &self.rows(row + 1, cols)[row * cols..]
    }

    pub fn rows_mut(&mut self, rows: usize, cols: usize) -> &mut [T] {
        let bytes = self.0.as_deref_mut().filter(|_| rows * cols > 0);
        bytes.map_or(&mut [], |bytes| {
            bytemuck::cast_slice_mut(&mut bytes[..rows * cols * size_of::<T>()])
        })
    }
}

impl Buffer<f32> {
    /// The first `rows` rows, in bands of one thread's work each. It is empty if `cols` is 0.
    pub fn bands(&self, rows: usize, cols: usize) -> Chunks<'_, f32> {
        self.rows(rows, cols).chunks(BAND_ROWS * cols.max(1))
    }

    pub fn bands_mut(&mut self, rows: usize, cols: usize) -> ChunksMut<'_, f32> {
        self.rows_mut(rows, cols).chunks_mut(BAND_ROWS * cols.max(1))
    }

    pub fn grid(&mut self, rows: usize, cols: usize) -> GridMut<'_> {
        GridMut::new(self.rows_mut(rows, cols), cols)
    }
}

/// Rows that matrices are multiplied by: as floats, and rounded to eight bits.
#[derive(Default)]
pub(crate) struct InputBuffer {
    pub values: Buffer<f32>,
    pub blocks: Buffer<InputBlock>,
}

impl InputBuffer {
    pub fn inputs(&self, rows: usize, cols: usize) -> Inputs<'_> {
        Inputs::new(
            self.values.rows(rows, cols),
            self.blocks.rows(rows, InputBlock::count(cols)),
            cols,
        )
    }

    /// Bands of `band` rows, for threads to fill.
    pub fn bands(
        &mut self,
        rows: usize,
        cols: usize,
        band: usize,
    ) -> impl Iterator<Item = (&mut [f32], &mut [InputBlock])> + Send {
        let width = InputBlock::count(cols);
        let mut blocks = self.blocks.rows_mut(rows, width).chunks_mut(band * width.max(1));
        self.values
            .rows_mut(rows, cols)
            .chunks_mut(band * cols)
            .map(move |values| (values, blocks.next().unwrap_or_default()))
    }
}
