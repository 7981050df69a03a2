//! Weight groups, the segments that own their slots, and the transfers of slots between them.

use std::{
    collections::VecDeque,
    ops::{Deref, DerefMut},
};

use bevy_ecs::prelude::*;
use ganglion_flash::Slot;
use ganglion_model::Extent;
use ganglion_trace::ReadId;

/// Weights that are read and cached together: a cluster, a slice of a matrix, or some of a table's rows.
#[derive(Clone, Component, Copy, Debug)]
pub(crate) struct WeightGroup {
    pub segment: Entity,
    /// Its place in the segment's [`Slots`].
    pub index: usize,
    pub slot_bytes: usize,
}

/// Where a group lies in the layout of its model.
#[derive(Component, Debug)]
pub(crate) struct FlashExtent {
    pub extent: Extent,
    /// A pack has none for a slice, so that is noted at load, as the whole extent is checked. A GGUF
    /// file has none at all.
    pub checksum: Option<u32>,
    /// Whether a read has matched the checksum, and none has gone wrong since.
    pub verified: bool,
}

impl FlashExtent {
    pub fn new(extent: Extent, checksum: Option<u32>) -> Self {
        Self { extent, checksum, verified: false }
    }
}

/// A share of the memory for weights: the fixed ones, the clusters of one size, single neurons, or
/// an accelerator's copies. Its figures are those of its index, and its slots may be a little behind.
#[derive(Component, Debug)]
pub struct Segment {
    pub(crate) kind: SegmentKind,
    pub(crate) capacity: u64,
    pub(crate) used: u64,
}

/// What a [`Segment`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SegmentKind {
    /// The weights that every token needs, and all of a draft model.
    Fixed,
    /// Whole clusters of one size.
    Hot,
    /// Single neurons.
    Cold,
    /// An accelerator's copies of clusters.
    Accelerator,
}

impl Segment {
    /// One that is full at this size.
    pub(crate) fn new(kind: SegmentKind, bytes: u64) -> Self {
        Self { kind, capacity: bytes, used: bytes }
    }

    /// What it holds.
    pub fn kind(&self) -> SegmentKind {
        self.kind
    }

    /// The most bytes that it may take now.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// How many bytes it takes.
    pub fn used(&self) -> u64 {
        self.used
    }
}

/// A segment's memory, with an entry for each of its groups.
#[derive(Component, Debug)]
pub(crate) struct Slots(pub Vec<Weights>);

impl Slots {
    pub fn new(groups: usize) -> Self {
        Self((0..groups).map(|_| Weights::Absent).collect())
    }
}

/// A slot has one owner: its segment, or the device while a read is in flight.
#[derive(Debug, Default)]
pub(crate) enum Weights {
    /// Only on flash.
    #[default]
    Absent,
    /// The index has had them from the start, and there is room for them. They are read when they are
    /// needed, or else [in the background](super::fill).
    Unread,
    Reading(Urgency),
    /// A GGUF file's rows, which have yet to be [laid out](super::landing).
    Landed(Slot, ReadId),
    /// With the read that brought them, until they have been computed once.
    Ready(Slot, ReadId),
    /// The read failed or was damaged, so the slot's bytes mean nothing. It is tried again when the
    /// group is needed.
    Failed(Slot),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// The engine cannot go on without it.
    Demand,
    /// A later layer may need it.
    Prefetch,
}

/// A slot changing hands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    /// The group that gives it up. Without one, it is a new slot.
    pub from: Option<Entity>,
    /// The group to read into it. Without one, it goes back to the system.
    pub to: Option<Entity>,
    pub urgency: Urgency,
    /// Whether to wait until the current layer's own reads have landed.
    pub deferred: bool,
}

impl Transfer {
    pub fn read(from: Option<Entity>, to: Entity, urgency: Urgency) -> Self {
        Self { from, to: Some(to), urgency, deferred: false }
    }

    pub fn release(from: Entity) -> Self {
        Self { from: Some(from), to: None, urgency: Urgency::Demand, deferred: false }
    }
}

/// A model's transfers that are decided but have not started. They must start in this order.
#[derive(Component, Default)]
pub(crate) struct Transfers(pub VecDeque<Transfer>);

impl Transfers {
    /// Whether one is waiting for `group`'s slot, which must then not be held up.
    pub fn awaits_slot_of(&self, group: Entity) -> bool {
        self.0.iter().any(|transfer| transfer.from == Some(group))
    }
}

impl Deref for Transfers {
    type Target = VecDeque<Transfer>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Transfers {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
