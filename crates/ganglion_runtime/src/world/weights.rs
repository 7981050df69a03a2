//! Where a cluster's weights really are.

use std::mem;

use bevy_ecs::prelude::*;
use ganglion_flash::Slot;
use ganglion_model::Cluster;
use ganglion_trace::ReadId;

use crate::cache::Urgency;

/// Where a cluster lies in the pack, and each of its matrices in it.
#[derive(Component, Debug)]
pub(crate) struct FlashExtent {
    pub shape: Cluster,
    /// Whether a read has matched its checksum, and none has gone wrong since.
    pub verified: bool,
}

/// A slot has one owner: a cluster, or the device while a read is in flight.
#[derive(Component, Debug, Default)]
pub(crate) enum Weights {
    /// Only on flash.
    #[default]
    Absent,
    Reading(Urgency),
    /// With the read that brought them, until they have been computed once.
    Ready(Slot, ReadId),
    /// The read failed or was damaged, so the slot's bytes mean nothing. It is tried again when
    /// the cluster is needed.
    Blank(Slot),
}

impl Weights {
    /// Gives up weights that have proved damaged, and keeps their slot.
    pub fn discard(&mut self) {
        *self = match mem::take(self) {
            Self::Ready(slot, _) => Self::Blank(slot),
            other => other,
        };
    }
}

/// The clusters that this layer needs, and that no queue has been given yet.
#[derive(Default, Resource)]
pub(crate) struct Awaited {
    pub clusters: Vec<Entity>,
    /// Whether this layer's clusters have been handed out at all.
    pub dispatched: bool,
    /// Whether an accelerator holds slots of the stream segment.
    pub is_lending: bool,
}
