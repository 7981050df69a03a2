//! A mutable view of an output buffer, which can be split among threads by rows and by columns.

#![expect(
    unsafe_code,
    reason = "column ranges interleave in memory, so slices cannot express them"
)]

use std::{iter, marker::PhantomData, slice};

/// Exclusive access to a rectangle of a row-major buffer.
#[derive(Debug)]
pub struct GridMut<'a> {
    /// Invariant: for each `r < rows`, the `cols` values from `start + r * stride` are borrowed
    /// exclusively for `'a`.
    start: *mut f32,
    rows: usize,
    cols: usize,
    stride: usize,
    buffer: PhantomData<&'a mut [f32]>,
}

// SAFETY: a grid is a set of `&mut [f32]`, which are `Send`.
unsafe impl Send for GridMut<'_> {}

impl<'a> GridMut<'a> {
    /// Views `values` as rows of `cols`.
    pub fn new(values: &'a mut [f32], cols: usize) -> Self {
        let rows = values.len().checked_div(cols).unwrap_or(0);
        Self { start: values.as_mut_ptr(), rows, cols, stride: cols, buffer: PhantomData }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// One row. Panics if there is no such row.
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: by the invariant, and `&mut self` keeps the row from being lent twice.
        unsafe { slice::from_raw_parts_mut(self.start.add(row * self.stride), self.cols) }
    }

    /// Splits off and returns the first `count` rows, or all if there are fewer.
    pub fn take_rows(&mut self, count: usize) -> Self {
        let taken = Self { rows: count.min(self.rows), ..*self };
        self.start = self.start.wrapping_add(taken.rows * self.stride);
        self.rows -= taken.rows;
        taken
    }

    /// Splits off and returns the first `count` columns, or all if there are fewer.
    pub fn take_cols(&mut self, count: usize) -> Self {
        let taken = Self { cols: count.min(self.cols), ..*self };
        self.start = self.start.wrapping_add(taken.cols);
        self.cols -= taken.cols;
        taken
    }

    /// Splits the grid into bands of `count` rows, each with the index of its first row.
    pub fn bands(mut self, count: usize) -> impl Iterator<Item = (usize, Self)> + Send {
        let rows = self.rows;
        iter::from_fn(move || (self.rows > 0).then(|| (rows - self.rows, self.take_rows(count))))
    }

    /// Splits the grid into strips of columns, each with the index of its first column. `width`
    /// chooses each strip's width from the number of columns that remain.
    pub fn strips(
        mut self,
        width: impl Fn(usize) -> usize + Send,
    ) -> impl Iterator<Item = (usize, Self)> + Send {
        let cols = self.cols;
        iter::from_fn(move || {
            (self.cols > 0).then(|| (cols - self.cols, self.take_cols(width(self.cols))))
        })
    }
}
