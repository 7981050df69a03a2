//! Where each weight lies in a pack.
//!
//! An [`Extent`] is the unit of reading, and a [`Tensor`] or a [`Vector`] is located by its offset within an
//! extent. The weights that every token needs share the fixed extent. Each [`Cluster`] has its own.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use ganglion_kernels::Format;
use serde::{Deserialize, Serialize};

use crate::{Bundle, FileMap, Part};

/// The alignment of every [`Extent`] in the pack.
pub const EXTENT_ALIGN: u64 = 4096;

/// The alignment of every [`Tensor`] and [`Vector`] within its extent.
pub const TENSOR_ALIGN: u64 = 64;

/// Where all of a model's weights lie.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Layout {
    /// The fixed extent, which holds every weight that is not in a cluster or a [`Table`].
    pub fixed: Extent,
    /// The [`checksum`](crate::checksum()) of the fixed extent.
    pub fixed_checksum: u32,
    /// Where a token's embedding is found.
    pub embedding: Embedding,
    /// The weights of the norm before the output matrix, unless the residual has several streams.
    pub final_norm: Option<Vector>,
    /// The output matrix, `vocab × hidden`.
    pub output: Tensor,
    /// The layers, first to last.
    pub layers: Vec<LayerLayout>,
    /// The weights for per-layer embeddings, if the model has them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer_embedding: Option<LayerEmbedding>,
    /// The tables of the architecture's [`NGrams`](crate::NGrams), by layer. They have too many panels to
    /// keep the checksums in memory, so each panel is [followed by its checksum](Self::SEAL_BYTES).
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ngram_tables: BTreeMap<usize, Table>,
    /// The range of the fixed extent that holds a [dropped](crate::Manifest::drop_draft_head) drafting head.
    #[serde(skip)]
    pub dropped: Extent,
    /// For a GGUF file that runs in place, the map from extents to the file's bytes. The extents then
    /// describe a virtual pack that was never written.
    #[serde(skip)]
    pub in_place: Option<Arc<FileMap>>,
}

impl Layout {
    /// The size of the little-endian [`checksum`](crate::checksum()) that follows each panel in a
    /// pack's table of n-grams.
    pub const SEAL_BYTES: usize = size_of::<u32>();

    /// Every cluster, in the order of the file.
    pub fn clusters(&self) -> impl Iterator<Item = &Cluster> {
        self.layers.iter().flat_map(|layer| &layer.clusters)
    }

    /// The tables of tokens' embeddings, in the order of the file.
    pub fn tables(&self) -> impl Iterator<Item = Table> + use<> {
        self.embedding.table().into_iter().chain(self.layer_embedding.map(|it| it.table))
    }

    /// Every extent with its checksum, in the order of the file.
    pub fn extents(&self) -> impl Iterator<Item = (Extent, u32)> {
        let tables = self.tables().chain(self.ngram_tables.values().copied());
        let tables = tables.map(|table| (table.extent, table.checksum));
        let clusters = self.clusters().map(|cluster| (cluster.extent, cluster.checksum));
        [(self.fixed, self.fixed_checksum)].into_iter().chain(tables).chain(clusters)
    }

    /// In the order of [`extents`](Self::extents).
    pub(crate) fn extents_mut(&mut self) -> impl Iterator<Item = (&mut Extent, &mut u32)> {
        let table = match &mut self.embedding {
            Embedding::Tied => None,
            Embedding::Table(table) => Some(table),
        };
        let tables = table.into_iter().chain(self.layer_embedding.as_mut().map(|it| &mut it.table));
        let tables = tables
            .chain(self.ngram_tables.values_mut())
            .map(|table| (&mut table.extent, &mut table.checksum));
        let clusters = self.layers.iter_mut().flat_map(|layer| &mut layer.clusters);
        let clusters = clusters.map(|cluster| (&mut cluster.extent, &mut cluster.checksum));
        [(&mut self.fixed, &mut self.fixed_checksum)].into_iter().chain(tables).chain(clusters)
    }

    /// Sets the extents one after another, and returns where they end.
    pub(crate) fn place_extents(&mut self) -> u64 {
        self.extents_mut().fold(EXTENT_ALIGN, |end, (extent, _)| {
            extent.offset = end;
            extent.padded_end()
        })
    }

    /// Every cluster of bundles, with their shape.
    pub(crate) fn bundled(&self) -> impl Iterator<Item = (&Cluster, Bundle)> {
        self.clusters().filter_map(|cluster| Some((cluster, cluster.bundle()?)))
    }

    /// The offset in the fixed extent at which the predictors start. They run to its end.
    pub fn predictors_start(&self) -> u64 {
        let first = self.layers.iter().find_map(|layer| layer.predictors.first());
        first.map_or(self.fixed.len, |predictor| predictor.first.weight.offset)
    }
}

/// A range of bytes in a pack. It is padded to a multiple of [`EXTENT_ALIGN`], so a read of the padded length
/// stays inside the pack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Extent {
    /// Bytes from the start of the pack.
    pub offset: u64,
    /// The size in bytes, without the padding.
    pub len: u64,
}

impl Extent {
    /// The size with the padding.
    pub const fn padded_len(self) -> u64 {
        self.len.next_multiple_of(EXTENT_ALIGN)
    }

    /// The offset just past the padding.
    pub const fn padded_end(self) -> u64 {
        self.offset + self.padded_len()
    }

    /// What to call it in a message.
    pub(crate) fn name(self) -> String {
        format!("the extent at byte {}", self.offset)
    }
}

/// A matrix, in the panels that [`ganglion_kernels::interleave`] makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tensor {
    /// How the weights are encoded.
    pub format: Format,
    /// The number of outputs.
    pub rows: usize,
    /// The number of inputs, a multiple of the format's block length.
    pub cols: usize,
    /// Bytes from the start of its extent.
    pub offset: u64,
}

impl Tensor {
    /// The size in bytes, including the rows that pad the last panel.
    pub const fn bytes(&self) -> u64 {
        let panels = self.rows.div_ceil(ganglion_kernels::PANEL_ROWS);
        panels as u64 * self.format.panel_bytes(self.cols) as u64
    }

    /// Its bytes in an extent that has been read into memory.
    pub const fn range(&self) -> Range<usize> {
        self.offset as usize..(self.offset + self.bytes()) as usize
    }
}

/// Little-endian `f32` values in the fixed extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vector {
    /// The number of values.
    pub len: usize,
    /// Bytes from the start of the fixed extent.
    pub offset: u64,
}

impl Vector {
    /// The size in bytes.
    pub const fn bytes(&self) -> u64 {
        self.len as u64 * size_of::<f32>() as u64
    }

    /// Its bytes in the fixed extent, once that has been read into memory.
    pub const fn range(&self) -> Range<usize> {
        self.offset as usize..(self.offset + self.bytes()) as usize
    }
}

/// The panels of a single column are its values in order.
impl From<Vector> for Tensor {
    fn from(Vector { len, offset }: Vector) -> Self {
        Self { format: Format::F32, rows: len, cols: 1, offset }
    }
}

/// Where a token's embedding is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Embedding {
    /// It is the token's row of [`Layout::output`].
    Tied,
    /// It is a row of a table, `vocab × hidden`.
    Table(Table),
}

impl Embedding {
    /// Its table, unless it is tied.
    pub const fn table(self) -> Option<Table> {
        match self {
            Self::Tied => None,
            Self::Table(table) => Some(table),
        }
    }
}

/// A matrix that can stay on flash, since a token needs only a few of its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    /// Holds the matrix and nothing else.
    pub extent: Extent,
    /// The matrix.
    pub tensor: Tensor,
    /// The [`checksum`](crate::checksum()) of the extent.
    pub checksum: u32,
}

impl Table {
    /// The size of the matrix when each panel is [followed by its checksum](Layout::SEAL_BYTES).
    pub(crate) const fn sealed_bytes(tensor: Tensor) -> u64 {
        let panels = tensor.rows.div_ceil(ganglion_kernels::PANEL_ROWS);
        tensor.bytes() + (panels * Layout::SEAL_BYTES) as u64
    }
}

/// Where the weights for per-layer embeddings are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerEmbedding {
    /// [`Part::LayerEmbedding`].
    pub table: Table,
    /// [`Part::LayerProjection`], in the fixed extent.
    pub projection: Tensor,
    /// [`Part::LayerProjectionNorm`].
    pub norm: Vector,
}

/// Where a layer's weights lie. All but the clusters are in the fixed extent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "crate::pack::stored_layer::StoredLayer")]
#[non_exhaustive]
pub struct LayerLayout {
    /// The layer's weights, except its clusters and predictors. A [vector](Part::is_vector) is one column of `f32`.
    pub weights: BTreeMap<Part, Tensor>,
    /// Ordered by expert, then by first neuron. They cover every neuron once.
    #[serde(serialize_with = "crate::pack::cluster_table::serialize")]
    pub clusters: Vec<Cluster>,
    /// One for each expert, if the layer has a [`Predictor`](crate::Predictor).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub predictors: Vec<PredictorLayout>,
    /// For each cluster, the fraction of its (token, neuron) pairs that were needed. All tokens count,
    /// whether or not they were routed to its expert. Empty unless the model was profiled.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub firing: Vec<f32>,
}

impl LayerLayout {
    /// The layer's [`weights`](Self::weights) that are used in matrix multiplications.
    pub fn matrices(&self) -> impl Iterator<Item = Tensor> {
        self.weights.iter().filter(|(part, _)| !part.is_vector()).map(|(_, &tensor)| tensor)
    }

    /// One expert's clusters.
    pub fn clusters_of(&self, expert: usize) -> &[Cluster] {
        let rest = &self.clusters[self.clusters.partition_point(|it| it.expert < expert)..];
        &rest[..rest.partition_point(|it| it.expert == expert)]
    }
}

/// Where an expert's [`Predictor`](crate::Predictor) lies in the fixed extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PredictorLayout {
    /// `rank × hidden`.
    pub first: Projection,
    /// `neurons × rank`.
    pub second: Projection,
}

/// A linear projection: a matrix and an optional bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Projection {
    /// The matrix.
    pub weight: Tensor,
    /// A value for each row.
    pub bias: Option<Vector>,
}

impl Projection {
    /// The matrix, and then any bias as a column.
    pub(crate) fn tensors(self) -> impl Iterator<Item = Tensor> {
        [self.weight].into_iter().chain(self.bias.map(Tensor::from))
    }
}

/// A run of one expert's neurons with their weights: the unit of reading, caching and computing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cluster {
    /// The expert, which is 0 in a dense layer.
    pub expert: usize,
    /// The first neuron, counted within the expert.
    pub first_neuron: usize,
    /// The number of neurons.
    pub neurons: usize,
    /// Holds the three tensors.
    pub extent: Extent,
    /// How the weights are arranged in the extent.
    pub layout: ClusterLayout,
    /// The neurons' rows of the gate matrix, `neurons × hidden`. It has no rows if they have no gate.
    pub gate: Tensor,
    /// The neurons' rows of the up matrix, `neurons × hidden`.
    pub up: Tensor,
    /// The neurons' columns of the down matrix, `hidden × neurons`; in bundles, transposed.
    pub down: Tensor,
    /// The [`checksum`](crate::checksum()) of the extent.
    pub checksum: u32,
}

impl Cluster {
    /// The target size of a cluster, which is large enough for flash to read it at full speed.
    pub(crate) const IDEAL_BYTES: u64 = 896 << 10;
    /// Clusters of unequal widths must be this many times nearer to the ideal size to be chosen.
    pub(crate) const UNEQUAL_PENALTY: f64 = 1.5;

    /// Its neurons, counted within the expert.
    pub const fn neuron_range(&self) -> Range<usize> {
        self.first_neuron..self.first_neuron + self.neurons
    }
}

/// How a cluster's weights are arranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ClusterLayout {
    /// Three matrices in panels, read and computed whole.
    Panels,
    /// A [`Bundle`](crate::Bundle) for each neuron, back to back. A layer has them exactly when its
    /// activation is sparse.
    ///
    /// The cluster's three tensors are then all `neurons × hidden`, and their offsets are those of
    /// the first bundle's rows. They are not in panels: find their bytes with [`Cluster::bundle`].
    Bundles,
    /// Only gate and up rows, in panels. This is for a GGUF file in place, where an expert's down matrix
    /// cannot be read by columns.
    #[serde(skip)]
    GateUp {
        /// The number of neurons in a cluster of the equivalent pack. This cluster has a multiple of that.
        width: u32,
    },
    /// A strip of rows of the down matrix that goes with [`GateUp`](Self::GateUp) clusters. It has no neurons
    /// of its own. It consists of bands of [`BAND_ROWS`](Self::BAND_ROWS) rows, and each band has one matrix
    /// in panels for every `width` columns. Those matrices are multiplied one by one, as a pack's clusters
    /// are, so the sums are bit-identical.
    #[serde(skip)]
    Down {
        /// The number of neurons in a cluster of the equivalent pack.
        width: u32,
        /// The index of the strip's first row in the whole matrix.
        first_row: u32,
    },
}

impl ClusterLayout {
    /// The number of rows in a band of a strip.
    pub const BAND_ROWS: usize = 32;

    /// The width of the pack's clusters, if this is a part of an expert that is split by matrix.
    pub const fn split_width(self) -> Option<usize> {
        match self {
            Self::GateUp { width } | Self::Down { width, .. } => Some(width as usize),
            Self::Panels | Self::Bundles => None,
        }
    }

    /// Whether it is a strip of a down matrix.
    pub const fn is_strip(self) -> bool {
        matches!(self, Self::Down { .. })
    }
}
