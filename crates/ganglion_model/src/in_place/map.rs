//! From an extent of the layout to the rows of the GGUF file that it is made of.

use ganglion_flash::{FileStamp, Part as Read};
use ganglion_kernels::PANEL_ROWS;

use super::runs::{Origin, Rows, runs};
use crate::{
    Cluster, ClusterLayout, Extent, Layout, Part, Tensor,
    convert::targets::targets,
    part::Slot,
    source::checkpoint::{Checkpoint, Start},
};

/// Where the weights of a [`GgufFile`](crate::GgufFile) are, as offsets into its concatenated parts.
///
/// It can map a cluster's extent, or any whole panels of another tensor. In a query or key matrix, those
/// panels must also cover whole heads.
#[derive(Debug, PartialEq)]
pub struct FileMap {
    /// The tensors outside the clusters, in order. Their offsets count from the start of the layout.
    tensors: Vec<(Tensor, Origin)>,
    layers: Vec<Experts>,
    stamps: Vec<FileStamp>,
}

/// A layer's experts, which follow one another in the layout and are all cut alike.
#[derive(Debug, PartialEq)]
struct Experts {
    /// The first one's clusters.
    clusters: Vec<Cluster>,
    /// Where each one's gate, up and down matrices start in the files.
    starts: Vec<[u64; 3]>,
}

const FEED_FORWARD: [Part; 3] = [Part::Gate, Part::Up, Part::Down];

impl FileMap {
    /// Whether each row of the layout is a row of the file, and clusters are read whole.
    pub(super) fn suits(checkpoint: &Checkpoint) -> bool {
        !checkpoint.architecture.is_sparse()
            && checkpoint.tensors.iter().all(|(slot, stored)| {
                let is_mixed = stored.partner.is_some() && FEED_FORWARD.contains(&slot.part);
                !is_mixed && !stored.form.is_transposed && stored.form.value.is_none()
            })
    }

    pub(super) fn new(checkpoint: &Checkpoint, layout: &Layout, stamps: Vec<FileStamp>) -> Self {
        let start = |slot: Slot, expert: usize| {
            let (Start { file, offset }, _) = checkpoint.tensors[&slot].starts[&expert];
            checkpoint.files[..file].iter().map(|earlier| earlier.len()).sum::<u64>() + offset
        };
        let (model, mut tensors) = (&checkpoint.architecture, Vec::new());
        for (&slot, stored) in &checkpoint.tensors {
            if FEED_FORWARD.contains(&slot.part) || stored.starts.is_empty() {
                continue;
            }
            let turn = stored.partner.map(|_| checkpoint.turn(slot));
            let slots = [slot].into_iter().chain(stored.partner.map(|it| it.of(slot.layer)));
            for (side, own) in slots.enumerate() {
                let Some(target) = targets(layout, own, 0).pop() else { continue };
                let skipped =
                    side * turn.unwrap_or(0) * stored.format.row_bytes(target.tensor.cols);
                let origin = Origin {
                    paired_head: checkpoint.paired_head(slot),
                    turn,
                    ..Origin::plain(start(slot, 0) + skipped as u64, stored.format)
                };
                let offset = target.extent.offset + target.tensor.offset;
                tensors.push((Tensor { offset, ..target.tensor }, origin));
            }
        }
        tensors.sort_unstable_by_key(|(tensor, _)| tensor.offset);

        let layers = layout.layers.iter().enumerate().filter(|(_, it)| !it.clusters.is_empty());
        let layers = layers.map(|(layer, own)| {
            let ffn = model.layers[layer].ffn;
            // A gate without rows is never read.
            let parts = if ffn.activation.is_gated() {
                FEED_FORWARD
            } else {
                [Part::Up, Part::Up, Part::Down]
            };
            let starts = (0..ffn.experts()).map(|it| parts.map(|part| start(part.of(layer), it)));
            Experts { clusters: own.clusters_of(0).to_vec(), starts: starts.collect() }
        });
        Self { tensors, layers: layers.collect(), stamps }
    }

    /// Each part's stamp at the time its header was read.
    pub fn stamps(&self) -> &[FileStamp] {
        &self.stamps
    }

    /// The file reads needed to load an `extent`.
    pub fn reads(&self, extent: Extent) -> impl Iterator<Item = Read> {
        runs(self.rows(extent)).map(|run| run.read)
    }

    /// The bytes of slot memory that the [reads](Self::reads) for an extent need.
    pub fn room(&self, extent: Extent) -> usize {
        self.reads(extent).last().map_or(0, |read| read.room().end)
    }

    /// Rearranges a `slot` that the [reads](Self::reads) have filled into the extent's pack layout. `lead`
    /// gives the position of a file offset within its I/O block.
    pub fn lay_out(
        &self,
        extent: Extent,
        slot: &mut [u8],
        scratch: &mut [f32],
        lead: impl Fn(u64) -> usize,
    ) {
        runs(self.rows(extent)).for_each(|run| run.lay_out(slot, lead(run.read.offset), scratch));
    }

    /// The maximum number of scratch floats that [`lay_out`](Self::lay_out) needs.
    pub fn scratch_floats(&self) -> usize {
        let tensors = self.tensors.iter().map(|&(tensor, origin)| Rows::new(tensor, origin, 0));
        let clusters =
            self.layers.iter().flat_map(|it| &it.clusters).flat_map(|it| cluster_rows(it, [0; 3]));
        tensors.chain(clusters.flatten()).map(|rows| rows.scratch_floats()).max().unwrap_or(0)
    }

    /// The heap memory that this map uses.
    pub fn heap_bytes(&self) -> usize {
        let layers =
            self.layers.iter().map(|it| size_of_val(&*it.clusters) + size_of_val(&*it.starts));
        size_of_val(&*self.tensors) + size_of_val(&*self.layers) + layers.sum::<usize>()
    }

    fn rows(&self, Extent { offset, len }: Extent) -> impl Iterator<Item = Rows> + use<> {
        let earlier = self.layers.partition_point(|it| it.clusters[0].extent.offset <= offset);
        let rows = match self.layers[..earlier].last() {
            Some(Experts { clusters, starts }) => {
                let first = clusters[0].extent.offset;
                let stride = clusters[clusters.len() - 1].extent.padded_end() - first;
                let (expert, within) = ((offset - first) / stride, (offset - first) % stride);
                let index = clusters.partition_point(|it| it.extent.offset < first + within);
                cluster_rows(&clusters[index], starts[expert as usize])
            }
            None => {
                let index = self.tensors.partition_point(|(it, _)| it.offset <= offset) - 1;
                let (tensor, origin) = self.tensors[index];
                let panel = tensor.format.panel_bytes(tensor.cols) as u64;
                let first = ((offset - tensor.offset) / panel) as usize * PANEL_ROWS;
                let rows = (len.div_ceil(panel) as usize * PANEL_ROWS).min(tensor.rows - first);
                [Some(Rows::new(Tensor { rows, offset: 0, ..tensor }, origin, first)), None, None]
            }
        };
        rows.into_iter().flatten()
    }
}

/// Those of its three matrices that a `cluster` has rows of. Its expert's have these `starts`.
fn cluster_rows(cluster: &Cluster, [gate, up, down]: [u64; 3]) -> [Option<Rows>; 3] {
    let rows = |tensor: Tensor, start, first| {
        (tensor.rows > 0).then(|| Rows::new(tensor, Origin::plain(start, tensor.format), first))
    };
    let down = match cluster.layout {
        ClusterLayout::Down { width, first_row } => {
            rows(cluster.down, down, first_row as usize).map(|it| it.in_bands(width as usize))
        }
        _ => rows(cluster.down, down, 0),
    };
    [
        rows(cluster.gate, gate, cluster.first_neuron),
        rows(cluster.up, up, cluster.first_neuron),
        down,
    ]
}
