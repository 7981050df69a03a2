//! Tables of embeddings, which can stay on flash since a token needs so little of them.

use std::{mem, ops::Range};

use bevy_ecs::prelude::*;
use ganglion_flash::{Flash, Slot};
use ganglion_kernels::{Matrix, PANEL_ROWS};
use ganglion_model::{Checksum, LayerEmbedding, Table, Tensor, checksum};
use ganglion_plan::table_window;

use super::{FlashQueue, matrix, model::floats, read_now};
use crate::{Counters, Error};

/// An embedding table that is not the output matrix.
#[derive(Component)]
pub(crate) struct EmbeddingTable {
    pub table: Table,
    /// All of it, while the budget has room.
    pub whole: Option<Slot>,
    /// Otherwise it is read a few panels at a time, on a queue of its own so that no cluster's read
    /// is in the way.
    pub flash: Flash,
    /// The buffer for that, between reads.
    panels: Option<Slot>,
    pub sums: PanelSums,
}

impl EmbeddingTable {
    pub fn new(table: Table, flash: Flash) -> Self {
        Self { table, whole: None, flash, panels: None, sums: PanelSums::new(table.tensor) }
    }

    /// A matrix that has one token's `rows`, and where they start in it.
    pub fn find(
        &mut self,
        rows: Range<usize>,
        queue: &FlashQueue,
        counters: &mut Counters,
    ) -> Result<(Matrix<'_>, usize), Error> {
        let Table { extent, tensor, .. } = self.table;
        if let Some(slot) = &self.whole {
            return Ok((matrix(tensor, slot.bytes()), rows.start));
        }
        let (first, size) = (rows.start / PANEL_ROWS, tensor.format.panel_bytes(tensor.cols));
        let offset = extent.offset + tensor.offset + first as u64 * size as u64;
        let range = (offset, (rows.end.div_ceil(PANEL_ROWS) - first) * size);
        let buffer = (&mut self.panels, table_window(tensor, rows.len()));
        let before = self.flash.bytes_read();
        let read = read_now(&mut self.flash, &queue.arena, buffer, range);
        counters.flash_bytes += self.flash.bytes_read() - before;
        let bytes = read.map_err(|cause| queue.read_error(cause))?;
        if !self.sums.matches(first, bytes) {
            return Err(queue.damage_at(offset));
        }
        Ok((Matrix::new(tensor.format, tensor.cols, bytes), rows.start % PANEL_ROWS))
    }
}

/// The checksum of each of a table's panels. The pack has one only for the whole table, so these are
/// noted as that is checked.
pub(crate) struct PanelSums {
    panel_bytes: usize,
    /// For whatever is before the first panel, and then for each.
    sums: Box<[u32]>,
    /// The sum that is being made: its index, its state, and how many bytes it lacks.
    next: usize,
    partial: Checksum,
    lacking: usize,
}

impl PanelSums {
    fn new(tensor: Tensor) -> Self {
        Self {
            panel_bytes: tensor.format.panel_bytes(tensor.cols),
            sums: vec![0; 1 + tensor.rows.div_ceil(PANEL_ROWS)].into(),
            next: 0,
            partial: Checksum::default(),
            lacking: tensor.offset as usize,
        }
    }

    /// Takes in the next `bytes` of the table's extent.
    pub fn update(&mut self, mut bytes: &[u8]) {
        while let Some(sum) = self.sums.get_mut(self.next)
            && let Some(end) = bytes.split_off(..self.lacking)
        {
            self.partial.update(end);
            *sum = mem::take(&mut self.partial).finish();
            (self.next, self.lacking) = (self.next + 1, self.panel_bytes);
        }
        self.partial.update(bytes);
        self.lacking = self.lacking.saturating_sub(bytes.len());
    }

    /// Whether `bytes` are the panels from the `first` on.
    fn matches(&self, first: usize, bytes: &[u8]) -> bool {
        let mut panels = bytes.chunks(self.panel_bytes).zip(&self.sums[1 + first..]);
        panels.all(|(panel, &sum)| checksum(panel) == sum)
    }
}

/// What gives a token an embedding for each layer. Its table is never held whole.
#[derive(Component)]
pub(crate) struct LayerTable {
    pub table: EmbeddingTable,
    pub projection: Tensor,
    pub norm: Vec<f32>,
}

impl LayerTable {
    pub fn new(layout: LayerEmbedding, table: EmbeddingTable, fixed: &[u8]) -> Self {
        Self { table, projection: layout.projection, norm: floats(layout.norm.into(), fixed) }
    }
}
