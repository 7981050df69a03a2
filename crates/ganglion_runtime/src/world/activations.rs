//! A step's activations, each a row for every row of the batch.
//!
//! They are mapped apart from the heap, so that a prefill's memory really goes back to the cache.

use std::{io, marker::PhantomData};

use bevy_ecs::prelude::*;
use bytemuck::Pod;
use ganglion_flash::Pages;
use ganglion_kernels::{GridMut, InputBlock, Inputs};
use ganglion_plan::Shape;

/// The shape that the activations are allocated for.
#[derive(Default, Resource)]
pub(crate) struct Reserved {
    pub now: Shape,
    /// What the cache has made room for, for this step.
    pub next: Shape,
}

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
        let mut pages = Pages::new(len * size_of::<T>())?;
        pages.populate();
        Ok(Self(Some(pages), PhantomData))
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
    pub fn new(rows: usize, cols: usize) -> io::Result<Self> {
        Ok(Self {
            values: Buffer::new(rows * cols)?,
            blocks: Buffer::new(rows * InputBlock::count(cols))?,
        })
    }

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

/// The residual stream: `[rows][hidden]`.
#[derive(Default, Resource)]
pub(crate) struct Residual(pub Buffer<f32>);

/// The residual stream after the latest norm: `[rows][hidden]`.
#[derive(Default, Resource)]
pub(crate) struct Normed(pub InputBuffer);

/// A mixer's activations.
#[derive(Default, Resource)]
pub(crate) struct Heads {
    /// `[rows][heads * head_dim]`. A recurrent mixer has here what its queries recall.
    pub queries: Buffer<f32>,
    /// `[rows][kv_heads * head_dim]`
    pub keys: Buffer<f32>,
    /// `[rows][kv_heads * head_dim]`
    pub values: Buffer<f32>,
    /// `[rows][heads * head_dim]`, if the mixed values are gated.
    pub gates: Buffer<f32>,
    /// `[rows][channels]`, and after each row's those of its gates that its journal keeps.
    pub channels: Buffer<f32>,
    /// `[rows][heads * head_dim]`
    pub mixed: InputBuffer,
    /// `[rows][hidden]`
    pub output: Buffer<f32>,
    /// `[rows][ropes][head_dim]`: cosines, then sines.
    pub rotations: Buffer<f32>,
}

/// The activations of the networks beside the clusters: a shared expert, and the one that takes a
/// layer's own embedding in. A model without them has no room here.
#[derive(Default, Resource)]
pub(crate) struct Beside {
    /// `[rows][hidden]`
    pub input: InputBuffer,
    /// `[rows][neurons]`
    pub gates: InputBuffer,
    /// `[rows][neurons]`
    pub ups: Buffer<f32>,
    /// `[rows][hidden]`
    pub output: Buffer<f32>,
    /// `[rows][layers][width]`
    pub embeddings: Buffer<f32>,
}

/// `[outputs][vocab]`
#[derive(Default, Resource)]
pub(crate) struct Logits(pub Buffer<f32>);
