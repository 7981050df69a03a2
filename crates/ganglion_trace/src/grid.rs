//! How often each cluster was hit and missed: the counts behind the heat map.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::room::filled;
use crate::summary::Phase;

/// Where a cluster was when a layer needed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ClusterUse {
    /// In the cache.
    Hit,
    /// Prefetched, or being prefetched.
    Prefetched,
    /// Only on flash, so it had to be read.
    Miss,
}

/// By phase, then by [`ClusterUse`].
type Counts = [[AtomicU32; 3]; 2];

/// More columns than this would be too narrow to see.
const MAX_COLUMNS: usize = 128;

pub(crate) struct Grid {
    pub layers: usize,
    pub clusters: usize,
    /// Neighbouring clusters share a cell where there are too many to draw or to hold.
    pub clusters_per_cell: usize,
    cells: Box<[Counts]>,
}

impl Grid {
    pub fn new(layers: usize, clusters: usize, mut room: usize) -> Option<Self> {
        let columns = (room / size_of::<Counts>()).checked_div(layers)?.min(MAX_COLUMNS);
        let clusters_per_cell =
            (columns > 0 && clusters > 0).then(|| clusters.div_ceil(columns))?;
        let len = layers * clusters.div_ceil(clusters_per_cell);
        let cells: Box<[_]> = filled(&mut room, usize::MAX, len);
        (cells.len() == len).then_some(Self { layers, clusters, clusters_per_cell, cells })
    }

    pub fn columns(&self) -> usize {
        self.cells.len() / self.layers
    }

    pub fn add(&self, layer: usize, index: usize, phase: Phase, usage: ClusterUse) {
        if layer < self.layers && index < self.clusters {
            let cell = &self.cells[layer * self.columns() + index / self.clusters_per_cell];
            cell[phase as usize][usage as usize].fetch_add(1, Relaxed);
        }
    }

    /// A layer's cells, each in the order of [`ClusterUse`].
    pub fn row(&self, layer: usize, phase: Phase) -> impl Iterator<Item = [u64; 3]> {
        let cells = self.cells[layer * self.columns()..].iter().take(self.columns());
        cells.map(move |cell| cell[phase as usize].each_ref().map(|it| it.load(Relaxed).into()))
    }

    pub fn total(&self, layers: impl Iterator<Item = usize>, phase: Phase) -> [u64; 3] {
        let cells = layers.flat_map(|layer| self.row(layer, phase));
        cells.fold([0; 3], |sum, cell| std::array::from_fn(|i| sum[i] + cell[i]))
    }
}
