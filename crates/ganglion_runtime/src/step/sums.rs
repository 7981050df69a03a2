//! The sums that a layer's cluster outputs are added to.
//!
//! The sums are integers, so the order in which clusters finish cannot change them. All queues
//! share one set, since a set for each thread would take more memory than the rest of a prefill.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bevy_ecs::prelude::*;
use crossbeam_utils::CachePadded;
use ganglion_kernels::{Kernels, RowSum};

use crate::{
    compute::{Allocator, BAND_ROWS, Buffer, Compute},
    executor::spin_lock,
};

/// `[rows][hidden]`, in bands that are locked for the time of one row's addition.
#[derive(Resource)]
pub(crate) struct Sums(Vec<CachePadded<Mutex<Buffer<i64>>>>);

impl Sums {
    pub fn declare(alloc: &mut Allocator, rows: usize, hidden: usize) -> Self {
        let band = |alloc: &mut Allocator| Mutex::new(alloc.buffer(BAND_ROWS * hidden)).into();
        Self(alloc.repeat(rows.div_ceil(BAND_ROWS), band))
    }

    /// Adds `weight` times `terms` to a `row` of `cols` values, from column `first`. Returns false if
    /// one of them is not finite.
    #[must_use]
    pub fn add(
        &self,
        kernels: Kernels,
        (row, cols): (usize, usize),
        first: usize,
        terms: &[f32],
        weight: f32,
    ) -> bool {
        let mut band = spin_lock(&self.0[row / BAND_ROWS]);
        let sums = &mut band.rows_mut(BAND_ROWS, cols)[row % BAND_ROWS * cols + first..];
        kernels.add_exact(sums, terms, weight)
    }

    /// [Adds](Self::add) an accelerator's `terms` for every row, on all the threads.
    #[must_use]
    pub fn add_rows(&self, compute: &Compute, terms: &[f32], cols: usize) -> bool {
        let is_finite = AtomicBool::new(true);
        compute.pool.for_each(
            (0..).step_by(BAND_ROWS).zip(terms.chunks(BAND_ROWS * cols)),
            |(first, band)| {
                for (row, terms) in (first..).zip(band.chunks(cols)) {
                    is_finite
                        .fetch_and(self.add(compute.kernels, (row, cols), 0, terms, 1.0), Relaxed);
                }
            },
        );
        is_finite.into_inner()
    }

    /// Adds runs of a thread's own `sums` to a `row` of `cols` values, end to end from column `first`.
    pub fn add_runs<'a>(
        &self,
        (row, cols): (usize, usize),
        first: usize,
        runs: impl Iterator<Item = &'a [i64]>,
    ) {
        let mut band = spin_lock(&self.0[row / BAND_ROWS]);
        let mut sums = &mut band.rows_mut(BAND_ROWS, cols)[row % BAND_ROWS * cols + first..];
        for run in runs {
            let own;
            (own, sums) = sums.split_at_mut(run.len());
            own.iter_mut().zip(run).for_each(|(sum, term)| *sum = sum.wrapping_add(*term));
        }
    }

    /// Adds a thread's own `sum`, of `cols` values, to `row`.
    pub fn pour(&self, kernels: Kernels, row: usize, cols: usize, sum: &mut RowSum) {
        let mut band = spin_lock(&self.0[row / BAND_ROWS]);
        kernels.pour(sum, &mut band.rows_mut(BAND_ROWS, cols)[row % BAND_ROWS * cols..][..cols]);
    }

    /// Adds `scale` times a band's sums to the same rows of `out`, and clears them.
    pub fn drain(&self, kernels: Kernels, band: usize, scale: f32, out: &mut [f32]) {
        kernels.drain_exact(spin_lock(&self.0[band]).rows_mut(1, out.len()), scale, out);
    }
}
