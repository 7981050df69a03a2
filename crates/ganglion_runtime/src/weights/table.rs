//! Embedding tables, which can stay on flash since a token needs so little of them.

use std::ops::Range;

use bevy_ecs::prelude::*;
use ganglion_flash::{ALIGN, Lease};
use ganglion_kernels::{Matrix, PANEL_ROWS};
use ganglion_model::{Extent, Layout, Tensor, checksum, joined_checksum};
use ganglion_plan::{SlicedTensor, Slices};

use super::{FlashExtent, Reader, Slots, Transfer, Urgency, WeightGroup, Weights};
use crate::{compute::SlicedMatrix, error::Error};

/// A matrix that is read by row. It is a weight group, whose extent is the panels of the latest
/// token, and a segment of that one slot.
#[derive(Component)]
pub(crate) struct Table {
    /// Its slices, which the fixed segment may hold.
    sliced: SlicedTensor,
    /// Where it starts in the layout.
    offset: u64,
    /// Each panel's checksum, or none in a GGUF file.
    checksums: Vec<u32>,
}

impl Table {
    /// Spawns the table of a tensor, of which each token has this many `rows`. A pack that has no
    /// `checksums` for its panels leaves them to be [noted](Self::note).
    pub(super) fn spawn(
        world: &mut World,
        (layout, slices): (&Layout, &Slices),
        sliced: SlicedTensor,
        rows: usize,
        checksums: Option<Vec<u32>>,
    ) -> Entity {
        let panels =
            if layout.in_place.is_some() { 0 } else { sliced.tensor.rows.div_ceil(PANEL_ROWS) };
        let checksums = checksums.unwrap_or_else(|| vec![0; panels]);
        let table = Self { sliced, offset: slices.extents[sliced.first].offset, checksums };
        let mut entity = world.spawn_empty();
        let group = WeightGroup {
            segment: entity.id(),
            index: 0,
            slot_bytes: slot_bytes(sliced.tensor, rows),
        };
        entity.insert((table, group, FlashExtent::new(Extent::default(), None), Slots::new(1))).id()
    }

    /// What [`spawn`](Self::spawn) allocates, with the slot.
    pub(super) fn bytes(tensor: Tensor, rows: usize) -> usize {
        tensor.rows.div_ceil(PANEL_ROWS) * size_of::<u32>() + slot_bytes(tensor, rows)
    }

    /// Notes the checksums of the panels in the model's slice of this `index`, if that is one of its own.
    pub(super) fn note(&mut self, index: usize, bytes: &[u8]) {
        if self.has_slice(index) && !self.checksums.is_empty() {
            let first = (index - self.sliced.first) * self.sliced.slice_rows / PANEL_ROWS;
            let panels = bytes.chunks(panel_bytes(self.sliced.tensor));
            self.checksums[first..]
                .iter_mut()
                .zip(panels)
                .for_each(|(sum, it)| *sum = checksum(it));
        }
    }

    /// Whether the model's slice of this `index` is one of its own.
    pub(super) fn has_slice(&self, index: usize) -> bool {
        self.sliced.slices().contains(&index)
    }

    /// Some whole panels of it, with their checksum.
    pub(super) fn place(&self, extent: Extent) -> FlashExtent {
        let size = panel_bytes(self.sliced.tensor) as u64;
        let [start, len] = [extent.offset - self.offset, extent.len].map(|it| (it / size) as usize);
        let sums = self.checksums.get(start..start + len);
        FlashExtent::new(extent, sums.map(|sums| joined_checksum(sums, size)))
    }

    /// Calls `use_rows` with a matrix that has one token's `rows`, and where they start in it. They
    /// come from the fixed segment's `leases` if it has them, which takes a token of one row. The inner
    /// error is a read's.
    pub fn with_rows(
        &self,
        (entity, leases): (Entity, &[Option<Lease>]),
        rows: Range<usize>,
        reader: &mut Reader,
        use_rows: impl FnOnce(Matrix, usize),
    ) -> Result<Result<(), Error>> {
        let SlicedTensor { tensor, slice_rows, first, .. } = self.sliced;
        let (panels, skipped) =
            (rows.start / PANEL_ROWS..rows.end.div_ceil(PANEL_ROWS), rows.start % PANEL_ROWS);
        if leases.get(first + rows.start / slice_rows).is_some_and(Option::is_some) {
            use_rows(
                SlicedMatrix::new(&self.sliced, leases).starting_at(rows.start - skipped),
                skipped,
            );
            return Ok(Ok(()));
        }
        let size = panel_bytes(tensor) as u64;
        let extent = Extent {
            offset: self.offset + panels.start as u64 * size,
            len: panels.len() as u64 * size,
        };
        *reader.extent(entity)? = self.place(extent);
        let from = (!matches!(reader.weights(entity)?, Weights::Absent)).then_some(entity);
        // It has a dedicated slot, so it need not wait behind the prefetches.
        reader.transfers.push_front(Transfer::read(from, entity, Urgency::Demand));
        let landed = reader.wait_for(entity, 0)?;
        Ok(landed.map(|bytes| use_rows(Matrix::new(tensor.format, tensor.cols, &bytes), skipped)))
    }
}

fn panel_bytes(tensor: Tensor) -> usize {
    tensor.format.panel_bytes(tensor.cols)
}

/// The size of a slot for the panels that any run of `rows` rows lies in.
fn slot_bytes(tensor: Tensor, rows: usize) -> usize {
    let len = (1 + (rows - 1).div_ceil(PANEL_ROWS)) * panel_bytes(tensor);
    // They may start anywhere in a block, and in a GGUF file their read is also set past any padding.
    ganglion_flash::slot_bytes(len + 3 * ALIGN)
}
