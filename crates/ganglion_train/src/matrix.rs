//! Row-major matrices, and their products.

use std::{
    slice::{ChunksExact, ChunksExactMut},
    thread,
};

/// The fewest multiplications that are worth starting a thread for.
const THREAD_WORK: usize = 1 << 24;
/// The memory that a thread uses during a product: `matrixmultiply`'s packed panels, and its stack.
pub const THREAD_BYTES: usize = 3 << 19;

#[derive(Clone, Debug, PartialEq)]
pub struct Matrix {
    cols: usize,
    pub values: Vec<f32>,
}

/// A matrix or its transpose.
#[derive(Clone, Copy)]
pub struct View<'a> {
    values: &'a [f32],
    /// Rows and columns.
    size: [usize; 2],
    strides: [usize; 2],
}

impl Matrix {
    pub fn zeros(rows: usize, cols: usize) -> Self {
        Self { cols, values: vec![0.0; rows * cols] }
    }

    pub fn height(&self) -> usize {
        self.values.len() / self.cols
    }

    pub fn width(&self) -> usize {
        self.cols
    }

    pub fn set_height(&mut self, rows: usize) {
        self.values.resize(rows * self.cols, 0.0);
    }

    pub fn rows(&self) -> ChunksExact<'_, f32> {
        self.values.chunks_exact(self.cols)
    }

    pub fn rows_mut(&mut self) -> ChunksExactMut<'_, f32> {
        self.values.chunks_exact_mut(self.cols)
    }

    /// The rows above row `index`, and that row.
    pub fn up_to(&mut self, index: usize) -> (ChunksExact<'_, f32>, &mut [f32]) {
        let (above, rest) = self.values.split_at_mut(index * self.cols);
        (above.chunks_exact(self.cols), &mut rest[..self.cols])
    }

    /// Adds each column's sum to `sums`.
    pub fn add_columns_to(&self, sums: &mut [f32]) {
        self.rows().for_each(|row| add_scaled(sums, 1.0, row));
    }

    pub fn view(&self) -> View<'_> {
        View { values: &self.values, size: [self.height(), self.cols], strides: [self.cols, 1] }
    }

    pub fn transposed(&self) -> View<'_> {
        View { values: &self.values, size: [self.cols, self.height()], strides: [1, self.cols] }
    }
}

/// How many threads share a product. Each takes whole rows, so the result is bit-identical at any count.
#[derive(Clone, Copy)]
pub struct Threads(pub usize);

impl Threads {
    /// `out = a · b`.
    pub fn multiply(self, a: View, b: View, out: &mut Matrix) {
        out.set_height(a.size[0]);
        self.product(a, b, 0.0, out);
    }

    /// `out += a · b`.
    pub fn multiply_add(self, a: View, b: View, out: &mut Matrix) {
        self.product(a, b, 1.0, out);
    }

    /// Each row of `out` becomes `weights · input + bias`.
    pub fn affine(self, inputs: &Matrix, weights: &Matrix, bias: &[f32], out: &mut Matrix) {
        out.set_height(inputs.height());
        out.rows_mut().for_each(|row| row.copy_from_slice(bias));
        self.multiply_add(inputs.view(), weights.transposed(), out);
    }

    fn product(self, a: View, b: View, keep: f32, out: &mut Matrix) {
        assert_eq!([a.size[0], a.size[1], b.size[1]], [out.height(), b.size[0], out.cols]);
        let threads = self.0.min(out.values.len() * a.size[1] / THREAD_WORK).max(1);
        let rows = out.height().div_ceil(threads).max(1);
        let mut bands = (0..).step_by(rows).zip(out.values.chunks_mut(rows * out.cols));
        let own = bands.next();
        thread::scope(|scope| {
            for (first, band) in bands {
                scope.spawn(move || band_of_product(a, b, keep, first, band));
            }
            if let Some((first, band)) = own {
                band_of_product(a, b, keep, first, band);
            }
        });
    }
}

/// `band = keep × band +` the rows of `a · b` from `first` on.
#[expect(unsafe_code, reason = "`matrixmultiply` takes pointers")]
fn band_of_product(a: View, b: View, keep: f32, first: usize, band: &mut [f32]) {
    let [inner, cols] = b.size;
    let rows = band.len() / cols;
    assert!(first + rows <= a.size[0] && a.size[1] == inner);
    let a_values = &a.values[first * a.strides[0]..];
    let [a_strides, b_strides] = [a, b].map(|view| view.strides.map(usize::cast_signed));
    // SAFETY: A view's size and strides come from its matrix, so they stay within its values, and
    // the assertion keeps the product within both sizes. `band` has `rows × cols` values, which
    // are borrowed exclusively.
    unsafe {
        matrixmultiply::sgemm(
            rows,
            inner,
            cols,
            1.0,
            a_values.as_ptr(),
            a_strides[0],
            a_strides[1],
            b.values.as_ptr(),
            b_strides[0],
            b_strides[1],
            keep,
            band.as_mut_ptr(),
            cols.cast_signed(),
            1,
        );
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    // Separate sums can be vectorised.
    let ((a_groups, a_rest), (b_groups, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a_groups.iter().zip(b_groups) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    a_rest.iter().zip(b_rest).map(|(a, b)| a * b).chain(sums).sum()
}

pub fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

pub fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}
