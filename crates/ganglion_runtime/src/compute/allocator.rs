//! Buffers are declared once, for both the budget and the allocation.
//!
//! A declaration is a function that builds a value out of an [`Allocator`]'s buffers. A dry run of it
//! gives empty ones, and only adds up their sizes.

use std::{io, iter, sync::Arc};

use bytemuck::Pod;
use ganglion_flash::{Arena, Slot, slot_bytes};
use ganglion_kernels::InputBlock;

use super::{Buffer, InputBuffer, populate};
use crate::executor::Pool;

#[derive(Default)]
pub(crate) struct Allocator {
    is_dry_run: bool,
    bytes: usize,
    error: Option<io::Error>,
    /// The threads that pre-fault buffers. Without them, pages are faulted in on first use.
    pool: Option<Arc<Pool>>,
}

impl Allocator {
    /// What `declare` builds from empty buffers, and how many bytes the real ones would take.
    pub fn dry_run<T>(declare: impl FnOnce(&mut Self) -> T) -> (T, usize) {
        let mut this = Self { is_dry_run: true, ..Self::default() };
        (declare(&mut this), this.bytes)
    }

    pub fn allocate<T>(declare: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        Self::default().build(declare)
    }

    /// An allocator that pre-faults its buffers.
    pub fn populating(pool: Arc<Pool>) -> Self {
        Self { pool: Some(pool), ..Self::default() }
    }

    pub fn build<T>(mut self, declare: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        let built = declare(&mut self);
        self.error.map_or(Ok(built), Err)
    }

    /// `len` zeros, on pages of their own.
    pub fn buffer<T: Pod>(&mut self, len: usize) -> Buffer<T> {
        self.set_aside::<u8>(slot_bytes(len * size_of::<T>()));
        let buffer = Buffer::new(if self.is_dry_run { 0 } else { len });
        let buffer = buffer.map_err(|cause| self.error = Some(cause)).unwrap_or_default();
        self.pool.iter().for_each(|pool| populate(pool, buffer.memory().into_iter()));
        buffer
    }

    pub fn inputs(&mut self, rows: usize, cols: usize) -> InputBuffer {
        let blocks = self.buffer(rows * InputBlock::count(cols));
        InputBuffer { values: self.buffer(rows * cols), blocks }
    }

    /// An empty list that never has to grow.
    pub fn list<T>(&mut self, capacity: usize) -> Vec<T> {
        self.set_aside::<T>(capacity);
        Vec::with_capacity(if self.is_dry_run { 0 } else { capacity })
    }

    /// A list of `len` values that `declare` builds.
    pub fn repeat<T>(&mut self, len: usize, declare: impl Fn(&mut Self) -> T) -> Vec<T> {
        let mut list = self.list(len);
        match self.is_dry_run {
            true => self.set_aside::<u8>(len.saturating_mul(Self::dry_run(declare).1)),
            false => list.extend(iter::repeat_with(|| declare(self)).take(len)),
        }
        list
    }

    /// A slot that flash can read into.
    pub fn slot(&mut self, arena: &Arena, bytes: usize) -> Option<Slot> {
        let slot = self.foreign(bytes + Arena::SLOT_RECORD_BYTES, || arena.slot(bytes))?;
        slot.ok_or_else(|| self.error = Some(io::ErrorKind::OutOfMemory.into())).ok()
    }

    /// Counts `bytes` that `allocate` obtains elsewhere. A dry run does not call it.
    pub fn foreign<T>(&mut self, bytes: usize, allocate: impl FnOnce() -> T) -> Option<T> {
        self.set_aside::<u8>(bytes);
        (!self.is_dry_run).then(allocate)
    }

    /// Counts `len` values that are allocated elsewhere, as they are needed.
    pub fn set_aside<T>(&mut self, len: usize) {
        self.bytes = self.bytes.saturating_add(len.saturating_mul(size_of::<T>()));
    }
}
