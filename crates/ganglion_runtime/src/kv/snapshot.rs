//! Snapshots: the earlier lengths that a sequence can be rolled back to.
//!
//! Global attention layers can be rolled back to any length. Recurrent layers need their state at that
//! length, and sliding-window layers need the pages that were then in the window.

use std::sync::Arc;

use ganglion_plan::Footprint;

use super::{KvCache, state::State};

/// A length that a sequence can be rolled back to. It keeps the window's pages at that length from being freed.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub len: usize,
    /// A state that is good for that length, if the model has recurrent layers.
    pub state: Option<Arc<State>>,
}

impl Snapshot {
    pub fn is_same(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|it| (it.len, it.state.as_ref().map(Arc::as_ptr)));
        own == others
    }
}

/// The snapshots that a sequence keeps, most valuable first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SnapshotKind {
    /// At the end of what has been computed of its prompt.
    Prompt,
    /// Where its prompt diverges from another.
    Divergence,
}

impl SnapshotKind {
    pub const ALL: [Self; 2] = [Self::Prompt, Self::Divergence];
}

/// A page or a state, which several sequences and snapshots may share.
#[derive(Clone, Copy)]
pub(crate) struct Allocation {
    pub address: usize,
    pub bytes: usize,
}

impl Allocation {
    pub(super) fn of<T>(shared: &Arc<T>, bytes: usize) -> Self {
        Self { address: Arc::as_ptr(shared).addr(), bytes }
    }

    /// Each owner's part of its `bytes`.
    pub(super) fn share<T>(shared: &Arc<T>, bytes: usize) -> usize {
        bytes / Arc::strong_count(shared)
    }
}

impl KvCache {
    pub fn snapshot(&self, kind: SnapshotKind) -> Option<&Snapshot> {
        self.snapshots[kind as usize].as_ref()
    }

    /// A snapshot of its first `len` positions, which it must [reach](Self::reach).
    pub fn snapshot_at(&self, len: usize) -> Snapshot {
        Snapshot { len, state: self.state_for(len).map(|(state, _)| Arc::clone(state)) }
    }

    /// Replaces a snapshot by one at `len`, if it reaches that.
    pub fn take_snapshot(&mut self, kind: SnapshotKind, len: usize) {
        if self.reach(len) == len {
            self.set_snapshot(kind, Some(self.snapshot_at(len)));
        }
    }

    pub fn set_snapshot(&mut self, kind: SnapshotKind, new: Option<Snapshot>) {
        self.snapshots[kind as usize] = new;
    }

    /// The state and the pages that a `snapshot` holds.
    pub fn memory_of(
        &self,
        snapshot: &Snapshot,
        footprint: &Footprint,
    ) -> impl Iterator<Item = Allocation> + Clone {
        let state = snapshot.state.as_ref().map(|state| Allocation::of(state, footprint.state));
        state.into_iter().chain(self.window_memory(snapshot.len))
    }

    /// Drops the snapshots that cost memory, and says whether there were any.
    pub fn drop_snapshots(&mut self) -> bool {
        let mut any = false;
        for kind in SnapshotKind::ALL {
            let costs = |it: &Snapshot| it.state.is_some() || self.has_left_window_of(it.len);
            if self.snapshot(kind).is_some_and(costs) {
                self.set_snapshot(kind, None);
                any = true;
            }
        }
        self.trim_window(|_| false);
        any
    }
}
