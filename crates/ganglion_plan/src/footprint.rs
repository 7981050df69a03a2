//! The memory footprint of one model.

use ganglion_flash::{ALIGN, page_size, slot_bytes};
use ganglion_kernels::{KvFormat, PAGE_POSITIONS};
use ganglion_model::{Architecture, Manifest};

use crate::{KvLayout, PageKind, RouteLayout, Slices, SlotClass, StateShape, WindowShape};

/// The maximum number of single-neuron reads in flight: enough for a layer, so that none has to wait.
pub const STAGING_SLOTS: usize = 128;

/// The maximum size of a read that merges neighbouring neurons, unless a single bundle is larger.
pub(crate) const MERGED_READ_BYTES: usize = 24 << 10;

/// The sizes needed to cache and read single neurons. All zeros for a model without a predictor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NeuronFootprint {
    /// The size of the largest bundle.
    pub bundle: usize,
    /// The number of neurons in the model.
    pub neurons: usize,
    /// The number of neurons in the widest layer, over all its experts.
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

    /// The size of a staging slot for neuron reads, with a spare block at each end for alignment.
    pub fn staging_slot(&self) -> usize {
        slot_bytes(self.bundle.max(MERGED_READ_BYTES) + 2 * ALIGN)
    }
}

/// The sizes of a model's parts, in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The fixed weights, which every token needs.
    pub fixed: usize,
    /// The minimum memory that the fixed weights can stream through, which is about one layer's worth.
    pub least_fixed: usize,
    /// An embedding table that can be left on flash, or zero.
    pub table: usize,
    /// One page of the KV cache, for all the layers that keep every position.
    pub global_page: usize,
    /// The part of a global page that stores each position's chosen experts, if [routes are
    /// kept](Self::keeping_routes).
    pub routes: Option<RouteLayout>,
    /// What the layers with a sliding window keep, if there are any.
    pub window: Option<WindowShape>,
    /// One sequence's state in all the recurrent layers, or one snapshot of that.
    pub state: usize,
    /// The clusters, by size.
    pub classes: Vec<SlotClass>,
    /// The size of the clusters of the experts that one token goes through.
    pub token: usize,
    /// The sizes needed to cache single neurons.
    pub neurons: NeuronFootprint,
    /// How keys and values are stored.
    pub kv: KvFormat,
    /// Whether some part of the pack starts off a block boundary, so that a read may span one more block.
    pub(crate) skewed: bool,
}

impl Footprint {
    pub(crate) fn new(manifest: &Manifest, kv: KvFormat, skewed: bool) -> Self {
        let Manifest { architecture, layout, .. } = manifest;
        let slices = Slices::of(manifest);
        let table = layout.embedding.table().and(slices.tables.first());
        let KvLayout { global_page, window, .. } = KvLayout::of(architecture, kv);
        let mut this = Self {
            fixed: slices.bytes(slices.staged()),
            least_fixed: slices.widest_stage(),
            table: table.map_or(0, |table| slices.bytes(table.slices())),
            global_page,
            routes: None,
            window,
            state: 0,
            classes: Vec::new(),
            token: 0,
            neurons: NeuronFootprint::of(manifest),
            kv,
            skewed,
        };
        for shape in StateShape::all(architecture).flatten() {
            this.state += (shape.floats() * size_of::<f32>()).next_multiple_of(page_size());
        }
        this.add_clusters(manifest);
        this
    }

    /// If `wanted`, adds room in the KV cache for the experts that each position chose (its *routes*).
    #[must_use]
    pub fn keeping_routes(self, architecture: &Architecture, wanted: bool) -> Self {
        let Some(routes) = wanted.then(|| RouteLayout::of(architecture, self.kv)).flatten() else {
            return self;
        };
        let global_page = routes.bytes().end.next_multiple_of(page_size());
        Self { global_page, routes: Some(routes), ..self }
    }

    /// How many bytes are pinned in a fixed segment of this `capacity`. If the fixed weights do not all
    /// fit, two stages' worth is left for streaming: the stage being computed, and the next.
    pub fn pinned(&self, capacity: usize) -> usize {
        if capacity >= self.fixed {
            capacity
        } else {
            capacity.saturating_sub(2 * self.least_fixed)
        }
    }

    /// The size of the fixed weights that do not fit in the minimum budget.
    pub(crate) fn unpinned(&self) -> usize {
        self.fixed - self.least_fixed
    }

    /// The size of all the weights that can be held in memory.
    pub fn whole(&self) -> usize {
        self.fixed + self.table + self.whole_cache()
    }

    /// The size of a cache that holds every cluster.
    pub fn whole_cache(&self) -> usize {
        self.classes.iter().map(|class| class.slot_bytes * class.clusters).sum()
    }

    /// The minimum cache that the model can run with: one slot of each class.
    pub fn least_cache(&self) -> usize {
        self.classes.iter().map(|class| class.slot_bytes).sum()
    }

    /// The size of the KV cache for this many positions, including any recurrent state.
    pub fn kv_cache(&self, positions: usize) -> usize {
        self.kv_pages(positions).saturating_add(if positions > 0 { self.state } else { 0 })
    }

    /// The paged part of [`kv_cache`](Self::kv_cache). Sliding-window pages stop growing once the
    /// window is full.
    pub fn kv_pages(&self, positions: usize) -> usize {
        let pages = positions.div_ceil(PAGE_POSITIONS);
        let window = self.window.map_or(0, |it| pages.min(it.most_pages()).saturating_mul(it.page));
        pages.saturating_mul(self.global_page).saturating_add(window)
    }

    /// The maximum that a snapshot adds to the KV cache for this many positions.
    pub fn snapshot(&self, positions: usize) -> usize {
        let window = self.window.map_or(0, |window| {
            let behind = positions.div_ceil(PAGE_POSITIONS).saturating_sub(window.most_pages());
            behind.min(window.most_pages()).saturating_mul(window.page)
        });
        self.state.saturating_add(window)
    }

    /// Whether rolling a sequence far back needs a snapshot, as with recurrent layers or a sliding window.
    pub fn needs_snapshots(&self) -> bool {
        self.state > 0 || self.window.is_some()
    }

    /// The size of a KV page of this `kind`, or zero if no layer has those.
    pub fn page_bytes(&self, kind: PageKind) -> usize {
        match kind {
            PageKind::Global => self.global_page,
            PageKind::Window => self.window.map_or(0, |window| window.page),
        }
    }
}
