//! The slots that a model's clusters are read into, whose sizes depend on its file.

use ganglion_flash::{ALIGN, slot_bytes};
use ganglion_kernels::KvFormat;
use ganglion_model::{Extent, Manifest, Pack};

use crate::Footprint;

/// The clusters that need slots of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotClass {
    /// The size of a slot.
    pub slot_bytes: usize,
    /// The number of clusters.
    pub clusters: usize,
}

impl Footprint {
    /// The footprint of a pack that is, or will be, a file of its own.
    pub fn of_manifest(manifest: &Manifest, kv: KvFormat) -> Self {
        Self::new(manifest, kv, false)
    }

    /// The footprint of an open pack.
    pub fn of_pack(pack: &Pack, kv: KvFormat) -> Self {
        Self::new(pack.manifest(), kv, pack.is_skewed())
    }

    /// The size of the slot that `extent` is read into.
    pub fn slot_bytes(&self, extent: Extent) -> usize {
        slot_bytes(extent.len as usize + if self.skewed { ALIGN } else { 0 })
    }

    /// The index in [`classes`](Self::classes) for a cluster's extent.
    pub fn class_of(&self, extent: Extent) -> Option<usize> {
        self.classes.iter().position(|class| class.slot_bytes == self.slot_bytes(extent))
    }

    pub(crate) fn add_clusters(&mut self, Manifest { architecture, layout, .. }: &Manifest) {
        for (layer, weights) in architecture.layers.iter().zip(&layout.layers) {
            let clusters = weights.clusters.iter().map(|cluster| self.slot_bytes(cluster.extent));
            self.token += clusters.sum::<usize>() / layer.ffn.experts() * layer.ffn.active();
        }
        for cluster in layout.clusters() {
            match self.class_of(cluster.extent) {
                Some(class) => self.classes[class].clusters += 1,
                None => self
                    .classes
                    .push(SlotClass { slot_bytes: self.slot_bytes(cluster.extent), clusters: 1 }),
            }
        }
    }
}
