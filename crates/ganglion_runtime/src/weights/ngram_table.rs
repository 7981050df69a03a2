//! A table of n-grams. It may be larger than all the other weights, and a token needs a few scattered
//! rows of it, so many small reads are in flight at once and none is kept.

use bevy_ecs::prelude::*;
use ganglion_flash::{ALIGN, Arena};
use ganglion_kernels::{Matrix, PANEL_ROWS};
use ganglion_model::{Extent, Layout, Table, Tensor, checksum};

use super::{FlashExtent, Reader, Slots, Transfer, Urgency, WeightGroup, Weights};
use crate::error::Error;

/// How many rows are being read at once.
const READS: usize = 32;

/// A segment with a group for each read, whose extent is the panel of its latest row.
#[derive(Component)]
pub(crate) struct NGramTable {
    table: Table,
    /// Whether each panel is followed by its checksum, as it is in a pack.
    is_sealed: bool,
    groups: Vec<Entity>,
}

impl NGramTable {
    pub(super) fn spawn(world: &mut World, layout: &Layout, table: Table) -> Entity {
        let (segment, slot_bytes) = (world.spawn(Slots::new(READS)).id(), slot_bytes(table.tensor));
        let group = |index| {
            let place = FlashExtent::new(Extent::default(), None);
            world.spawn((WeightGroup { segment, index, slot_bytes }, place)).id()
        };
        let groups = (0..READS).map(group).collect();
        world
            .entity_mut(segment)
            .insert(Self { table, is_sealed: layout.in_place.is_none(), groups })
            .id()
    }

    /// What its slots take.
    pub(super) fn bytes(table: &Table) -> usize {
        READS * (slot_bytes(table.tensor) + Arena::SLOT_RECORD_BYTES)
    }

    /// Calls `use_row` for each of the `rows` in turn, with a matrix and the row's place in it, or with
    /// the reason why it could not be read.
    pub fn for_each_row(
        &self,
        rows: impl Iterator<Item = usize>,
        reader: &mut Reader,
        layer: usize,
        mut use_row: impl FnMut(Result<(Matrix, usize), Error>),
    ) -> Result {
        let (Tensor { format, cols, .. }, mut rows) = (self.table.tensor, rows.fuse());
        let (mut lanes, mut asked, mut used) = ([0; READS], 0, 0);
        loop {
            while asked < used + READS
                && let Some(row) = rows.next()
            {
                let group = self.groups[asked % READS];
                *reader.extent(group)? = self.panel_of(row);
                let from = (!matches!(reader.weights(group)?, Weights::Absent)).then_some(group);
                // It has a dedicated slot, so it need not wait behind the prefetches.
                reader.transfers.push_front(Transfer::read(from, group, Urgency::Demand));
                (lanes[asked % READS], asked) = (row % PANEL_ROWS, asked + 1);
            }
            if used == asked {
                return Ok(());
            }
            match reader.wait_for(self.groups[used % READS], layer)? {
                Ok(bytes) => use_row(Ok((Matrix::new(format, cols, &bytes), lanes[used % READS]))),
                Err(error) => use_row(Err(error)),
            }
            used += 1;
        }
    }

    fn panel_of(&self, row: usize) -> FlashExtent {
        let Table { extent, tensor, .. } = self.table;
        let seal = if self.is_sealed { Layout::SEAL_BYTES } else { 0 };
        let len = (tensor.format.panel_bytes(tensor.cols) + seal) as u64;
        // Any bytes that are followed by their own CRC have the same CRC.
        let sealed = checksum(&checksum(&[]).to_le_bytes());
        let offset = extent.offset + (row / PANEL_ROWS) as u64 * len;
        FlashExtent::new(Extent { offset, len }, self.is_sealed.then_some(sealed))
    }
}

/// A panel may start anywhere in a block, and in a GGUF file its read is also set past any padding.
fn slot_bytes(tensor: Tensor) -> usize {
    ganglion_flash::slot_bytes(tensor.format.panel_bytes(tensor.cols) + 3 * ALIGN)
}
