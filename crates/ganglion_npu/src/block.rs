//! Blocks: several clusters treated as one feed-forward network.

use ganglion_kernels::Format;
use ganglion_model::{Activation, Cluster, ClusterLayout};

/// Clusters of one layer that one static graph computes. They may belong to different experts.
///
/// The block's neurons are its clusters' neurons, in order.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// The layer's activation.
    pub activation: Activation,
    /// The width of an input or output row.
    pub hidden: usize,
    /// Each cluster with its weights, laid out as in the pack: panels or bundles.
    pub clusters: &'a [(Cluster, &'a [u8])],
}

impl Block<'_> {
    /// The block's dimensions and encodings, which determine its memory costs.
    pub fn shape(&self) -> Shape {
        Shape::new(self.hidden, self.clusters.iter().map(|(cluster, _)| cluster))
    }
}

/// The size of a block, known from a pack's metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    hidden: usize,
    neurons: usize,
    /// The number of neurons in the largest cluster.
    pub(crate) widest: usize,
    /// For the gate, up and down matrices, the narrowest encoding that suits every cluster.
    pub(crate) encodings: [Encoding; 3],
}

impl Shape {
    /// The shape of a block of these clusters.
    pub fn new<'a>(hidden: usize, clusters: impl IntoIterator<Item = &'a Cluster>) -> Self {
        let mut shape = Self { hidden, neurons: 0, widest: 0, encodings: [Encoding::Nibbles; 3] };
        for cluster in clusters {
            shape.neurons += cluster.neurons;
            shape.widest = shape.widest.max(cluster.neurons);
            let mut needs =
                [cluster.gate, cluster.up, cluster.down].map(|it| Encoding::of(it.format));
            if cluster.layout == ClusterLayout::Bundles {
                // A graph's scales span neurons, but a bundle's lie within one, so it is
                // requantized.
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
    /// The bits per code, or `None` for float weights.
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
