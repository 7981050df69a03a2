//! Where weights are on the GPU: resident, or passing through the window.

use ganglion_flash::Lease;
use ganglion_gpu::{
    BufferId, Gpu,
    kernels::{Multiply, Piece, Rows},
};
use ganglion_plan::SlicedTensor;

use super::{Allotment, Offload, Operand, Support};
use crate::weights::Model;

/// Larger allocations are more often refused.
const LARGEST_BUFFER: usize = 1 << 30;

/// Where a group's bytes start.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spot {
    pub buffer: BufferId,
    pub at: usize,
}

/// A place for any one of a layer's clusters.
pub(super) struct ClusterSlot {
    pub spot: Spot,
    /// The one that it holds, by its place among the layer's.
    pub cluster: usize,
}

#[derive(Default)]
pub(crate) struct Residents {
    /// By the index of the slice.
    pub(super) slices: Vec<Option<Spot>>,
    /// By layer.
    pub(super) clusters: Vec<Vec<ClusterSlot>>,
    /// The buffer that other weights stream through, and its size.
    pub(super) window: Option<(BufferId, usize)>,
    /// What has yet to be uploaded. The GPU gets no work until that is nothing.
    pub(super) missing: Vec<Missing>,
}

#[derive(Clone, Copy)]
pub(super) enum Missing {
    Slice(usize, Spot),
    Cluster {
        layer: usize,
        index: usize,
        spot: Spot,
    },
    /// The experts' biases are a slice, and go to this word of the activations.
    Biases(usize, usize),
}

impl Residents {
    /// Makes the buffers for an `allotment`. `hottest` gives a layer's clusters in the order of their claims.
    pub(super) fn place(
        gpu: &mut Gpu,
        (model, support): (&Model, &[Support]),
        allotment: &Allotment,
        hottest: impl Fn(usize) -> Vec<usize>,
    ) -> Self {
        let matrices = support[..allotment.layers].iter().flat_map(|it| &it.matrices);
        let matrices = matrices.chain(allotment.has_output.then_some(&model.output));
        let slices = matrices
            .flat_map(|it| it.slices().map(move |slice| (slice, it.slice_bytes(slice - it.first))));
        let slots = support
            .iter()
            .zip(&allotment.clusters)
            .flat_map(|(it, &count)| vec![it.slot_bytes(); count]);
        let mut spots = pack(gpu, slices.clone().map(|(_, bytes)| bytes).chain(slots)).into_iter();

        let mut this = Self {
            window: Some((gpu.weights_buffer(allotment.window), allotment.window)),
            ..Self::default()
        };
        this.slices.resize(model.output.slices().end, None);
        for ((slice, _), spot) in slices.zip(&mut spots) {
            this.slices[slice] = Some(spot);
            this.missing.push(Missing::Slice(slice, spot));
        }
        for (layer, &count) in allotment.clusters.iter().enumerate() {
            let mut chosen = hottest(layer);
            chosen.truncate(count);
            chosen.sort_unstable();
            let slots: Vec<_> = chosen
                .into_iter()
                .zip(&mut spots)
                .map(|(cluster, spot)| ClusterSlot { spot, cluster })
                .collect();
            this.missing.extend(slots.iter().map(|it| Missing::Cluster {
                layer,
                index: it.cluster,
                spot: it.spot,
            }));
            this.clusters.push(slots);
        }
        this
    }

    pub fn has(&self, matrix: &SlicedTensor) -> bool {
        self.slices[matrix.first].is_some()
    }

    pub fn cluster_count(&self, layer: usize) -> usize {
        self.clusters[layer].len()
    }
}

/// Gives groups of these `sizes` places, end to end in as few buffers as will do.
fn pack(gpu: &mut Gpu, sizes: impl Iterator<Item = usize>) -> Vec<Spot> {
    let (most, mut sizes, mut spots) =
        (gpu.info().largest_buffer.min(LARGEST_BUFFER), sizes.peekable(), Vec::new());
    while sizes.peek().is_some() {
        let (mut starts, mut end) = (Vec::new(), 0);
        while let Some(bytes) = sizes.next_if(|bytes| end == 0 || end + bytes <= most) {
            starts.push(end);
            end += bytes;
        }
        let buffer = gpu.weights_buffer(end);
        spots.extend(starts.into_iter().map(|at| Spot { buffer, at }));
    }
    spots
}

impl Offload {
    /// Whether it has all that it is meant to hold, and room for a step of this many `rows`.
    pub fn is_ready_for(&self, rows: usize) -> bool {
        self.residents.window.is_some()
            && self.residents.missing.is_empty()
            && rows <= self.activations.rows
    }

    /// Multiplies `rows` of an `input` by a fixed matrix, which is streamed from its `leases` unless it
    /// is resident. The `product` says where the outputs go.
    pub fn multiply(
        &mut self,
        (matrix, leases): (&SlicedTensor, &[Option<Lease>]),
        (input, rows): (Operand, usize),
        product: Multiply,
    ) {
        let (Self { gpu, residents, .. }, tensor) = (self, matrix.tensor);
        let (window, window_bytes) = residents.window.expect("work follows an allotment");
        let stride = product.stride.max(tensor.rows);
        let product = Multiply {
            input: input.floats,
            rounded: input.rounded,
            cols: tensor.cols,
            outputs: tensor.rows,
            stride,
            ..product
        };
        let (mut pieces, mut buffer, mut filled) = (Vec::new(), window, 0);
        for (index, slice) in matrix.slices().enumerate() {
            let (resident, bytes) = (residents.slices[slice], matrix.slice_bytes(index));
            if resident.map_or(filled + bytes > window_bytes, |spot| spot.buffer != buffer) {
                gpu.multiply(Rows::dense(rows), (buffer, tensor.format), &pieces, product);
                pieces.clear();
                filled = 0;
            }
            let spot = resident.unwrap_or_else(|| {
                let lease = leases[slice]
                    .as_ref()
                    .expect("a stage's slices are in memory while it is computed");
                gpu.write_weights(window, filled, lease);
                filled += bytes;
                Spot { buffer: window, at: filled - bytes }
            });
            let first = index * matrix.slice_rows;
            pieces.push(Piece {
                at: spot.at,
                first,
                len: matrix.slice_rows.min(tensor.rows - first),
            });
            buffer = spot.buffer;
        }
        gpu.multiply(Rows::dense(rows), (buffer, tensor.format), &pieces, product);
    }
}
