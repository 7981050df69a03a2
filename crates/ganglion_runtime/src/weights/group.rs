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
    /// Its index in the segment's [`Slots`].
    pub index: usize,
    pub slot_bytes: usize,
}

/// Where a group lies in the layout of its model.
#[derive(Component, Debug)]
pub(crate) struct FlashExtent {
    pub extent: Extent,
    /// A pack stores no checksum per slice, so a slice's is computed at load, while the whole extent is
    /// verified. It is `None` for a GGUF file.
    pub checksum: Option<u32>,
    /// Whether a read has matched the checksum, and none has gone wrong since.
    pub verified: bool,
}

impl FlashExtent {
    pub fn new(extent: Extent, checksum: Option<u32>) -> Self {
        Self { extent, checksum, verified: false }
    }
}

/// A share of the memory for weights, with its own eviction rule.
///
/// It holds the fixed weights, the clusters of one size, single neurons, or an accelerator's copies. Its
/// sizes come from the cache index, so reads may still be pending for some of what they count.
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
    /// A segment whose capacity and use are both `bytes`.
    pub(crate) fn new(kind: SegmentKind, bytes: u64) -> Self {
        Self { kind, capacity: bytes, used: bytes }
    }

    /// What the segment holds.
    pub fn kind(&self) -> SegmentKind {
        self.kind
    }

    /// The segment's current capacity, in bytes.
    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// The bytes in use.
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
    /// Counted in the index since load, with room reserved, but not read yet. The weights are read when they
    /// are needed, or else [in the background](super::fill).
    Unread,
    Reading(Urgency),
    /// A GGUF file's rows, which have yet to be [laid out](super::landing).
    Landed(Slot, ReadId),
    /// Ready to compute. The id of the read is kept until they have been computed once.
    Ready(Slot, ReadId),
    /// The read failed or returned corrupt data, so the slot's contents are invalid. The read is retried when
    /// the group is needed.
    Failed(Slot),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// The engine cannot go on without it.
    Demand,
    /// A later layer may need it.
    Prefetch,
}

/// A reassignment of a slot from one weight group to another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    /// The group that is evicted. With `None`, a new slot is allocated.
    pub from: Option<Entity>,
    /// The group to read into the slot. With `None`, the slot is freed.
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
    /// Whether a transfer is waiting for `group`'s slot, which must then be released promptly.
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
