//! What one model takes in memory.

use ganglion_flash::{ALIGN, page_size, slot_bytes};
use ganglion_kernels::{HeadPage, KvFormat, PAGE_POSITIONS, PANEL_ROWS};
use ganglion_model::{Attention, Extent, Manifest, Pack, Table, Tensor};

use crate::StateShape;

/// The entity, the manifest's entry and the arena's record of one cluster.
const CLUSTER_RECORD_BYTES: usize = 768;

/// A layer's tables of where its weights lie.
const LAYER_RECORD_BYTES: usize = 6 << 10;

/// How many reads of single neurons can be in flight: a layer's worth, so that none starts late.
pub const STAGING_SLOTS: usize = 128;

/// How many neurons that the cache does not keep can be on their way at once.
pub const TRANSIT_SLOTS: usize = 192;

/// The longest read that neighbouring neurons share, unless one bundle is longer.
pub(crate) const MERGED_READ_BYTES: usize = 24 << 10;

/// What it takes to cache and read single neurons. It is all zeros for a model without a predictor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NeuronFootprint {
    /// The size of the largest bundle.
    pub bundle: usize,
    /// The number of neurons in the model.
    pub neurons: usize,
    /// The most neurons in a layer, over all its experts.
    pub widest_layer: usize,
}

impl NeuronFootprint {
    fn of(Manifest { architecture, layout, .. }: &Manifest) -> Self {
        let layers = architecture.layers.iter().map(|layer| layer.ffn);
        if layers.clone().all(|ffn| ffn.predictor.is_none()) {
            return Self::default();
        }
        let widths = layers.map(|ffn| ffn.experts() * ffn.neurons);
        let bundles = layout.clusters().filter_map(|cluster| cluster.bundle());
        Self {
            bundle: bundles.map(|bundle| bundle.bytes()).max().unwrap_or(0),
            neurons: widths.clone().sum(),
            widest_layer: widths.max().unwrap_or(0),
        }
    }

    /// The size of a slot that a read lands in. It has a block to spare at each end.
    pub fn staging_slot(&self) -> usize {
        slot_bytes(self.bundle.max(MERGED_READ_BYTES) + 2 * ALIGN)
    }

    /// The buffers, an entry for each neuron, and the lists of a layer's hits and misses.
    fn bytes(&self) -> usize {
        if self.neurons == 0 {
            return 0;
        }
        STAGING_SLOTS * self.staging_slot()
            + slot_bytes(TRANSIT_SLOTS * self.bundle)
            + self.neurons * size_of::<u32>()
            + self.widest_layer * 60
    }
}

/// The clusters that need slots of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotClass {
    /// The size of a slot.
    pub slot_bytes: usize,
    /// The number of clusters.
    pub clusters: usize,
}

/// The sizes of a model's parts, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The weights that every token needs, and the records that describe the rest.
    pub fixed: usize,
    /// An embedding table that can be left on flash, or zero.
    pub table: usize,
    /// One page of the KV cache, for all layers.
    pub kv_page: usize,
    /// One sequence's state in all the recurrent layers, or one snapshot of that.
    pub state: usize,
    /// The clusters, by size.
    pub classes: Vec<SlotClass>,
    /// The size of the clusters of the experts that one token goes through.
    pub token: usize,
    /// What single neurons take, which is part of [`fixed`](Self::fixed).
    pub neurons: NeuronFootprint,
    /// Whether some part of the pack starts off a block boundary, so that reads span a block more.
    skewed: bool,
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

    fn new(manifest: &Manifest, kv: KvFormat, skewed: bool) -> Self {
        let Manifest { architecture, layout, .. } = manifest;
        let (classes, neurons) = (Vec::new(), NeuronFootprint::of(manifest));
        let mut this =
            Self { fixed: 0, table: 0, kv_page: 0, state: 0, classes, token: 0, neurons, skewed };
        this.fixed = this.slot_bytes(layout.fixed) + neurons.bytes();
        this.table = layout.embedding.table().map_or(0, |table| this.slot_bytes(table.extent));
        for Table { tensor, .. } in layout.tables() {
            this.fixed += slot_bytes(table_window(tensor, tensor.rows / architecture.vocab));
            // Each panel's checksum is kept, for when it is read alone.
            this.fixed += (1 + tensor.rows.div_ceil(PANEL_ROWS)) * size_of::<u32>();
        }
        for (layer, weights) in architecture.layers.iter().zip(&layout.layers) {
            if let Some(attention) = layer.mixer.attention() {
                this.kv_page += attention.cached_heads() * head_page(attention, kv).bytes();
            }
            if let Some(shape) = StateShape::of(layer.mixer, architecture.hidden) {
                this.state += (shape.floats() * size_of::<f32>()).next_multiple_of(page_size());
            }
            // Norms and biases are copied out of the fixed extent, which may not be aligned.
            let copied =
                weights.weights.iter().filter(|(it, _)| it.is_vector() && !it.is_expert_bias());
            let vectors: usize = copied.map(|(_, vector)| vector.rows).sum();
            let predictors =
                weights.predictors.iter().flat_map(|it| [it.first.bias, it.second.bias]);
            let biases: usize = predictors.flatten().map(|bias| bias.len).sum();
            this.fixed += (vectors + biases) * size_of::<f32>() + LAYER_RECORD_BYTES;
            let clusters = weights.clusters.iter().map(|cluster| this.slot_bytes(cluster.extent));
            this.token += clusters.sum::<usize>() / layer.ffn.experts() * layer.ffn.active();
        }
        this.kv_page = this.kv_page.next_multiple_of(page_size());
        for cluster in layout.clusters() {
            this.fixed += CLUSTER_RECORD_BYTES;
            match this.class_of(cluster.extent) {
                Some(class) => this.classes[class].clusters += 1,
                None => this
                    .classes
                    .push(SlotClass { slot_bytes: this.slot_bytes(cluster.extent), clusters: 1 }),
            }
        }
        this
    }

    /// The size of the slot that `extent` is read into.
    pub fn slot_bytes(&self, extent: Extent) -> usize {
        slot_bytes(extent.len as usize + if self.skewed { ALIGN } else { 0 })
    }

    /// The index in [`classes`](Self::classes) for a cluster's extent.
    pub fn class_of(&self, extent: Extent) -> Option<usize> {
        self.classes.iter().position(|class| class.slot_bytes == self.slot_bytes(extent))
    }

    /// The cache that holds every cluster.
    pub fn whole_cache(&self) -> usize {
        self.classes.iter().map(|class| class.slot_bytes * class.clusters).sum()
    }

    /// The smallest cache that the model runs with: a slot of each size.
    pub fn least_cache(&self) -> usize {
        self.classes.iter().map(|class| class.slot_bytes).sum()
    }

    /// How much of the `spare` bytes that the cache could have may go to what only saves time: all
    /// that it has no use for, or else a third.
    pub fn allowance(&self, spare: usize) -> usize {
        (spare / 3).max(spare.saturating_sub(self.whole_cache() - self.least_cache()))
    }

    /// The KV cache for this many positions, with any recurrent state.
    pub fn kv_cache(&self, positions: usize) -> usize {
        self.kv_pages(positions).saturating_add(if positions > 0 { self.state } else { 0 })
    }

    /// The part of that which grows.
    pub(crate) fn kv_pages(&self, positions: usize) -> usize {
        positions.div_ceil(PAGE_POSITIONS).saturating_mul(self.kv_page)
    }
}

/// The layout of each of a layer's heads in a page of the KV cache.
pub fn head_page(attention: &Attention, format: KvFormat) -> HeadPage {
    HeadPage { format, head_dim: attention.head_dim }
}

/// The size of the buffer that one token's `rows` of a table on flash are read into.
pub fn table_window(table: Tensor, rows: usize) -> usize {
    (1 + (rows - 1).div_ceil(PANEL_ROWS)) * table.format.panel_bytes(table.cols) + ALIGN
}
