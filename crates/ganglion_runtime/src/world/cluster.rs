//! Neuron clusters: the unit of reading, caching and computing.

use bevy_ecs::prelude::*;
use ganglion_flash::Slot;
use ganglion_model::{Cluster, Extent};

/// A layer's index in its model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LayerId(pub usize);

/// A run of feed-forward neurons whose gate, up and down weights are stored together.
#[derive(Component, Debug)]
#[require(Residency, Heat)]
pub(crate) struct NeuronCluster {
    pub layer: LayerId,
    /// Its expert, its neurons, and where each matrix lies in its extent.
    pub shape: Cluster,
    /// The segments for clusters of its size.
    pub segments: SegmentPair,
}

/// The two segments that share the slots of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SegmentPair {
    pub hot: Entity,
    pub stream: Entity,
}

/// Where a cluster lies in the pack.
#[derive(Component, Debug)]
pub(crate) struct FlashExtent {
    pub extent: Extent,
    /// The checksum, until a read has matched it.
    pub unverified: Option<u32>,
}

/// Where a cluster's weights are now.
#[derive(Component, Debug, Default)]
pub(crate) enum Residency {
    /// Only on flash.
    #[default]
    Flash,
    /// On their way into a slot of the stream segment.
    Reading(Standing),
    /// In the stream segment, until another read takes the slot.
    Streamed(Slot, Standing),
    /// In the hot segment, until a hotter cluster takes its place.
    Hot(Slot),
}

impl Residency {
    pub fn slot(&self) -> Option<&Slot> {
        match self {
            Self::Flash | Self::Reading(_) => None,
            Self::Streamed(slot, _) | Self::Hot(slot) => Some(slot),
        }
    }

    pub fn standing_mut(&mut self) -> Option<&mut Standing> {
        match self {
            Self::Reading(standing) | Self::Streamed(_, standing) => Some(standing),
            Self::Flash | Self::Hot(_) => None,
        }
    }
}

/// A streamed cluster's claim to its slot, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// It has been found too cold for the hot segment.
    Ranked,
    /// This layer needed it, and the retention policy has yet to see that.
    Used,
    /// It was read on a guess, for a layer that is still to come.
    Ahead,
    /// This layer is waiting to compute it, so no read may take its slot.
    Awaited,
}

/// How much the retention policy wants a cluster kept. Only the order matters.
///
/// It is zero until the cluster's layer has first been scored.
#[derive(Clone, Component, Copy, Debug, Default)]
pub(crate) struct Heat(pub f64);
