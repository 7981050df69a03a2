//! A block is clusters side by side, seen as one feed-forward network.

use ganglion_kernels::Format;
use ganglion_model::{Activation, Cluster, ClusterLayout, Tensor};

use crate::Error;

/// Clusters of one layer that one static graph computes. They may be of several experts.
///
/// The block's neurons are its clusters' neurons, in order.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// The layer's activation.
    pub activation: Activation,
    /// The width of an input or output row.
    pub hidden: usize,
    /// Each cluster with the bytes of its extent: panels or bundles, as in the pack.
    pub clusters: &'a [(Cluster, &'a [u8])],
}

impl Block<'_> {
    /// All that its costs depend on.
    pub fn shape(&self) -> Shape {
        Shape::new(self.hidden, self.clusters.iter().map(|(cluster, _)| cluster))
    }

    /// Makes sure that its clusters agree with it, and that their bytes are all there.
    ///
    /// # Errors
    ///
    /// If they do not, with the cluster at fault.
    pub fn check(&self) -> Result<(), Error> {
        /// Far beyond any model, and small enough that no size overflows.
        const SIDES: std::ops::Range<usize> = 1..1 << 24;

        let Self { hidden, clusters, .. } = *self;
        let invalid = |what: String| Err(Error::Invalid(what));
        if clusters.is_empty() || !SIDES.contains(&hidden) {
            return invalid(format!("a block of {} clusters, {hidden} wide", clusters.len()));
        }
        for (index, (cluster, bytes)) in clusters.iter().enumerate() {
            if cluster.layout != clusters[0].0.layout {
                return invalid("a block with both panels and bundles".into());
            }
            if !SIDES.contains(&cluster.neurons) || !fits(cluster, hidden, bytes.len()) {
                return invalid(format!(
                    "{} bytes for cluster {index}, which do not hold {} neurons {hidden} wide",
                    bytes.len(),
                    cluster.neurons,
                ));
            }
        }
        Ok(())
    }
}

/// Whether a cluster's matrices are `hidden` wide, and lie within `len` bytes.
fn fits(cluster: &Cluster, hidden: usize, len: usize) -> bool {
    let (neurons, bundle) = (cluster.neurons, cluster.bundle());
    let down = if bundle.is_some() { [neurons, hidden] } else { [hidden, neurons] };
    let matrices =
        [(cluster.gate, [neurons, hidden]), (cluster.up, [neurons, hidden]), (cluster.down, down)];
    matrices.into_iter().all(|(tensor @ Tensor { format, rows, cols, offset }, sides)| {
        let ends_by = |len: u64, limit: usize| offset.saturating_add(len) <= limit as u64;
        [rows, cols] == sides
            && cols.is_multiple_of(format.block_len())
            && match &bundle {
                None => ends_by(tensor.bytes(), len),
                Some(bundle) => {
                    format.suits_bundles()
                        && ends_by(format.bundle_row_bytes(cols) as u64, bundle.bytes())
                        && bundle.bytes() <= len / neurons
                }
            }
    })
}

/// The size of a block, known from a pack's metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    hidden: usize,
    neurons: usize,
    /// The neurons of the largest cluster.
    pub(crate) widest: usize,
    /// The size of its clusters in a pack.
    pub(crate) bytes: u64,
    /// Of the gate, up and down matrices: the narrowest that suits every cluster.
    pub(crate) encodings: [Encoding; 3],
}

impl Shape {
    /// The shape of a block of these clusters.
    pub fn new<'a>(hidden: usize, clusters: impl IntoIterator<Item = &'a Cluster>) -> Self {
        let mut shape =
            Self { hidden, neurons: 0, widest: 0, bytes: 0, encodings: [Encoding::Nibbles; 3] };
        for cluster in clusters {
            shape.neurons += cluster.neurons;
            shape.bytes += cluster.extent.padded_len();
            shape.widest = shape.widest.max(cluster.neurons);
            let mut needs =
                [cluster.gate, cluster.up, cluster.down].map(|it| Encoding::of(it.format));
            if cluster.layout == ClusterLayout::Bundles {
                // A graph's scales run across neurons, and a bundle's along one, so codes change.
                needs[2] = needs[2].max(Encoding::Bytes);
            }
            for (encoding, need) in shape.encodings.iter_mut().zip(needs) {
                *encoding = need.max(*encoding);
            }
        }
        shape
    }

    /// The width of an input or output row.
    pub const fn hidden(&self) -> usize {
        self.hidden
    }

    /// The number of neurons.
    pub const fn neurons(&self) -> usize {
        self.neurons
    }

    /// The number of weights in the three matrices.
    pub const fn weights(&self) -> usize {
        3 * self.hidden * self.neurons
    }
}

/// How many weights share a scale. A graph's neurons are padded with zeros to a multiple of it.
pub(crate) const GROUP: usize = 32;

/// How a graph holds a matrix, from the narrowest to the widest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Encoding {
    /// Codes of 4 bits, with a scale for every 32.
    Nibbles,
    /// Codes of 8 bits, with a scale for every 32.
    Bytes,
    /// F16.
    Halves,
}

impl Encoding {
    /// The width of a code, if it has codes.
    pub(crate) const fn bits(self) -> Option<usize> {
        match self {
            Self::Nibbles => Some(4),
            Self::Bytes => Some(8),
            Self::Halves => None,
        }
    }

    fn of(format: Format) -> Self {
        match format {
            Format::Q4_0 => Self::Nibbles,
            _ if format.is_quantized() => Self::Bytes,
            _ => Self::Halves,
        }
    }
}
