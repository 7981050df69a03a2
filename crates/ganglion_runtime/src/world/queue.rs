//! XPU queues: clusters that are in memory, waiting to be computed.

use std::time::Duration;

use bevy_ecs::prelude::*;
use ganglion_flash::{Lease, Slot};
use ganglion_model::Cluster;
use ganglion_trace::ReadId;

use crate::neurons::Located;

#[derive(Component, Default)]
pub(crate) struct XpuQueue {
    pub pending: Vec<Work>,
    /// How long it has computed for, if an accelerator's systems want to know.
    pub busy: Option<Duration>,
    /// Scratch for the needed neurons of the pending clusters, if they are bundles.
    pub(super) neurons: Vec<Located>,
}

/// The queue for hits.
#[derive(Component)]
pub(crate) struct Dense;

/// The queue for the clusters that arrive, and for the hits that a policy places on it.
#[derive(Component)]
pub(crate) struct Sparse;

pub(crate) struct Work {
    /// Keeps the slot from being reused.
    pub weights: Lease,
    pub shape: Cluster,
    /// The read that it has been waiting for, if any.
    pub read: ReadId,
}

impl XpuQueue {
    pub fn push(&mut self, shape: Cluster, slot: &Slot, read: &mut ReadId) {
        let read = std::mem::replace(read, ReadId::NONE);
        self.pending.push(Work { weights: slot.lease(), shape, read });
    }

    /// Drops its work, and says how much there was.
    pub fn clear(&mut self) -> usize {
        self.pending.drain(..).len()
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }
}
