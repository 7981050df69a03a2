//! A matrix whose rows lie in several slots.

use ganglion_flash::Lease;
use ganglion_kernels::Matrix;
use ganglion_model::Tensor;
use ganglion_plan::SlicedTensor;

#[derive(Clone, Copy)]
pub(crate) struct SlicedMatrix<'a> {
    pub tensor: Tensor,
    pub slice_rows: usize,
    slices: &'a [Option<Lease>],
}

impl<'a> SlicedMatrix<'a> {
    /// `leases` has a place for each of the model's slices.
    pub fn new(sliced: &SlicedTensor, leases: &'a [Option<Lease>]) -> Self {
        let &SlicedTensor { tensor, slice_rows, first, .. } = sliced;
        Self { tensor, slice_rows, slices: &leases[first..] }
    }

    /// The same matrix without its first `count` slices.
    pub fn skip_slices(self, count: usize) -> Self {
        Self { slices: &self.slices[count..], ..self }
    }

    /// The rows from `row`, which must start a panel, to the end of its slice.
    pub fn starting_at(self, row: usize) -> Matrix<'a> {
        let Tensor { format, cols, .. } = self.tensor;
        let slice = Matrix::new(format, cols, self.slice(row / self.slice_rows));
        slice.starting_at(row % self.slice_rows)
    }

    /// The values from `first` on, if it is a vector.
    pub fn floats(self, first: usize) -> impl Iterator<Item = f32> {
        floats(&self.slice(0)[first * size_of::<f32>()..])
    }

    fn slice(self, index: usize) -> &'a [u8] {
        self.slices[index].as_deref().expect("a stage's slices are in memory while it is computed")
    }
}

/// Stored floats, which may lie at any alignment.
pub(crate) fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}
