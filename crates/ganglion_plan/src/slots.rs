//! The slots that a model's clusters are read into, whose sizes depend on its file.

use ganglion_kernels::KvFormat;
use ganglion_model::{Cluster, Layout, Manifest, ModelFile};

use crate::{Footprint, slot_for};

/// A group of clusters whose slots are interchangeable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotClass {
    /// The size of a slot.
    pub slot_bytes: usize,
    /// Whether the clusters are strips of down matrices. A strip keeps its slot until its expert's
    /// other clusters have been read, so those must never wait for a strip's slot, and strips get their
    /// own class.
    pub is_strip: bool,
    /// The number of clusters.
    pub clusters: usize,
}

impl Footprint {
    /// The footprint of a pack that is, or will be, a file of its own.
    pub fn of_manifest(manifest: &Manifest, kv: KvFormat) -> Self {
        Self::new(manifest, kv, false)
    }

    /// The footprint of an open file.
    pub fn of_file(file: &dyn ModelFile, kv: KvFormat) -> Self {
        Self::new(file.manifest(), kv, file.is_skewed())
    }

    /// The index in [`classes`](Self::classes) for a `cluster` of `layout`.
    pub fn class_of(&self, layout: &Layout, cluster: &Cluster) -> Option<usize> {
        let kind = (slot_for(layout, cluster.extent, self.skewed), cluster.layout.is_strip());
        self.classes.iter().position(|class| (class.slot_bytes, class.is_strip) == kind)
    }

    pub(crate) fn add_clusters(&mut self, Manifest { architecture, layout, .. }: &Manifest) {
        for (layer, weights) in architecture.layers.iter().zip(&layout.layers) {
            let mut bytes = 0;
            for cluster in &weights.clusters {
                let class = self.class_of(layout, cluster).unwrap_or_else(|| {
                    let slot_bytes = slot_for(layout, cluster.extent, self.skewed);
                    let is_strip = cluster.layout.is_strip();
                    self.classes.push(SlotClass { slot_bytes, is_strip, clusters: 0 });
                    self.classes.len() - 1
                });
                self.classes[class].clusters += 1;
                bytes += self.classes[class].slot_bytes;
            }
            self.token += bytes / layer.ffn.experts() * layer.ffn.active();
        }
    }
}
