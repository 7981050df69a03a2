//! Tables of embeddings, which can stay on flash since a token needs so little of them.

use std::{io, ops::Range};

use bevy_ecs::prelude::*;
use ganglion_flash::{Arena, Flash, Slot};
use ganglion_kernels::{Matrix, PANEL_ROWS};
use ganglion_model::{LayerEmbedding, Table, Tensor};
use ganglion_plan::table_window;

use super::{matrix, model::floats, read_now};
use crate::Counters;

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
}

impl EmbeddingTable {
    pub fn new(table: Table, flash: Flash) -> Self {
        Self { table, whole: None, flash, panels: None }
    }

    /// A matrix that has one token's `rows`, and where they start in it.
    pub fn find(
        &mut self,
        rows: Range<usize>,
        arena: &Arena,
        counters: &mut Counters,
    ) -> io::Result<(Matrix<'_>, usize)> {
        let Table { extent, tensor, .. } = self.table;
        if let Some(slot) = &self.whole {
            return Ok((matrix(tensor, slot.bytes()), rows.start));
        }
        let (first, size) = (rows.start / PANEL_ROWS, tensor.format.panel_bytes(tensor.cols));
        let offset = extent.offset + tensor.offset + first as u64 * size as u64;
        let range = (offset, (rows.end.div_ceil(PANEL_ROWS) - first) * size);
        let buffer = (&mut self.panels, table_window(tensor, rows.len()));
        let before = self.flash.bytes_read();
        let read = read_now(&mut self.flash, arena, buffer, range);
        counters.flash_bytes += self.flash.bytes_read() - before;
        Ok((Matrix::new(tensor.format, tensor.cols, read?), rows.start % PANEL_ROWS))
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
