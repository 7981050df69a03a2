//! The state of a sequence's recurrent layers.
//!
//! A position that has been folded into a layer's matrices cannot be removed. So the latest positions are
//! left out, and a journal keeps their inputs for a later step to run through the same arithmetic. A state is
//! thus valid for every length from its folded length to the end of its journal. A shorter length needs a
//! snapshot, or recomputation.

use std::{
    io::{self, Read, Write},
    ops::Range,
    sync::Arc,
};

use ganglion_plan::StateShape;

use super::KvPool;
use crate::{compute::Buffer, step::Run};

/// One layer's part of a [`State`].
pub(crate) struct LayerState {
    shape: StateShape,
    /// How many positions have been folded into the matrices.
    folded: usize,
    /// The matrices, then the journal.
    floats: Buffer<f32>,
}

/// A ring of rows. Position `p` has the row of index `p + history`, and those before the first
/// position are zeros.
struct Journal<'a> {
    shape: StateShape,
    rows: &'a mut [f32],
}

impl Journal<'_> {
    fn row(&self, index: usize) -> &[f32] {
        &self.rows[place(self.shape, index)]
    }

    fn row_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.rows[place(self.shape, index)]
    }
}

fn place(shape: StateShape, index: usize) -> Range<usize> {
    let start = index % shape.rows() * shape.width;
    start..start + shape.width
}

/// The inputs and state for running one sequence through a recurrent block.
pub(crate) struct Recurrence<'a> {
    /// On entry, the state before the first of `positions`. On return, it must be the state before `folded`.
    pub matrices: &'a mut [f32],
    /// Those in the journal, and then the step's own.
    pub positions: Range<usize>,
    pub folded: usize,
    /// A row of inputs by its index, which is its position plus the state's history.
    pub rows: &'a (dyn Fn(usize) -> &'a [f32] + Sync),
}

impl LayerState {
    /// Calls `compute` to run the recurrence over the journal and then over `run`, whose rows are among the
    /// step's `inputs`. Positions that are not folded in are added to the journal.
    pub fn advance(&mut self, run: &Run, inputs: &Buffer<f32>, compute: impl FnOnce(Recurrence)) {
        let (StateShape { history, projected, .. }, end) = (self.shape, run.positions().end);
        let positions = self.folded..end;
        self.folded = self.folded.max(run.settled).max(end.saturating_sub(StateShape::LAG));
        let (folded, (matrices, mut journal)) = (self.folded, self.parts());
        let own = |position: usize| inputs.row(run.rows.start + position - run.position, projected);
        let rows = &|index: usize| match index.checked_sub(history) {
            Some(position) if position >= run.position => own(position),
            _ => journal.row(index),
        };
        compute(Recurrence { matrices, positions, folded, rows });
        for position in run.position.max(folded.saturating_sub(history))..end {
            let row = journal.row_mut(position + history);
            row.copy_from_slice(&own(position)[..row.len()]);
        }
    }

    /// The matrices and the journal.
    fn parts(&mut self) -> (&mut [f32], Journal<'_>) {
        let shape = self.shape;
        let (matrices, rows) = self.floats.rows_mut(1, shape.floats()).split_at_mut(shape.matrices);
        (matrices, Journal { shape, rows })
    }

    fn floats(&self) -> &[f32] {
        self.floats.rows(1, self.shape.floats())
    }
}

/// Every recurrent layer's state. One that is shared is copied before it is written.
pub(crate) struct State {
    layers: Vec<Option<LayerState>>,
    _counted: Arc<()>,
}

impl State {
    /// A copy of `source`, or the state before the first position.
    pub fn new(pool: &KvPool, source: Option<&Self>) -> io::Result<Self> {
        let zeros = |shape: StateShape| {
            Buffer::new(shape.floats()).map(|floats| LayerState { shape, folded: 0, floats })
        };
        let layers = pool.shapes.iter().copied().map(|shape| shape.map(zeros).transpose());
        let mut layers: Vec<_> = layers.collect::<io::Result<_>>()?;
        for (own, source) in
            layers.iter_mut().flatten().zip(source.iter().flat_map(|it| it.layers()))
        {
            own.floats.rows_mut(1, own.shape.floats()).copy_from_slice(source.floats());
            own.folded = source.folded;
        }
        Ok(Self { layers, _counted: Arc::clone(&pool.states) })
    }

    pub fn layer_mut(&mut self, layer: usize) -> Option<&mut LayerState> {
        self.layers[layer].as_mut()
    }

    fn layers(&self) -> impl Iterator<Item = &LayerState> {
        self.layers.iter().flatten()
    }

    /// The minimum length that it is valid for. Layers can differ after an abandoned step.
    pub fn earliest(&self) -> usize {
        self.layers().map(|layer| layer.folded).max().unwrap_or(0)
    }

    /// How much [`Self::write_to`] writes.
    pub fn saved_bytes(pool: &KvPool) -> u64 {
        let layer = |shape: StateShape| size_of::<u64>() + shape.floats() * size_of::<f32>();
        pool.shapes.iter().copied().flatten().map(layer).sum::<usize>() as u64
    }

    /// Writes each layer's fold, matrices and journal, for a `len` that it is good for.
    pub fn write_to(&self, len: usize, out: &mut impl Write) -> io::Result<()> {
        for layer @ &LayerState { shape, folded, .. } in self.layers() {
            let (matrices, rows) = layer.floats().split_at(shape.matrices);
            out.write_all(&(folded as u64).to_le_bytes())?;
            out.write_all(bytemuck::cast_slice(matrices))?;
            for index in folded..len + shape.history {
                out.write_all(bytemuck::cast_slice(&rows[place(shape, index)]))?;
            }
            // The other rows may have been copied from another conversation.
            let unused = (folded + StateShape::LAG - len) * shape.width * size_of::<f32>();
            io::copy(&mut io::repeat(0).take(unused as u64), out)?;
        }
        Ok(())
    }

    /// Reads one that was written for `len`, if the model has recurrent layers.
    pub fn read(pool: &KvPool, len: usize, from: &mut impl Read) -> io::Result<Option<Arc<Self>>> {
        if pool.state_bytes == 0 {
            return Ok(None);
        }
        let mut state = Self::new(pool, None)?;
        for layer in state.layers.iter_mut().flatten() {
            let folded = read_count(from, len.saturating_sub(StateShape::LAG)..len + 1)?;
            layer.folded = folded;
            let (matrices, mut journal) = layer.parts();
            from.read_exact(bytemuck::cast_slice_mut(matrices))?;
            for index in folded..folded + journal.shape.rows() {
                from.read_exact(bytemuck::cast_slice_mut(journal.row_mut(index)))?;
            }
        }
        Ok(Some(Arc::new(state)))
    }
}

/// Reads a number that must be `within` a range.
pub(crate) fn read_count(from: &mut impl Read, within: Range<usize>) -> io::Result<usize> {
    let mut bytes = [0; 8];
    from.read_exact(&mut bytes)?;
    let count = usize::try_from(u64::from_le_bytes(bytes)).ok();
    count.filter(|count| within.contains(count)).ok_or_else(|| io::ErrorKind::InvalidData.into())
}
