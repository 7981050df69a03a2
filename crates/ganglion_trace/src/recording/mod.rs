//! Which clusters and neurons each token needed: record a run once, and replay it under many policies.
//!
//! A [`RecordingWriter`] streams a run into a file that `numpy.load` opens. [`Recording::open`]
//! reads that file, or a route trace in CSV. `docs/formats.md` describes both.
//!
//! ```
//! use ganglion_trace::recording::*;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("run.npz");
//! let cluster = |expert| ClusterShape { expert, bytes: 900, slot_bytes: 1024, ..Default::default() };
//! let geometry = Geometry {
//!     model: "two experts".into(),
//!     hidden: 64,
//!     layers: vec![LayerShape { experts: 2, active: 1, fixed_bytes: 4096, ..Default::default() }],
//!     clusters: vec![cluster(0), cluster(1)],
//!     output_bytes: 8192,
//!     ..Default::default()
//! };
//! let mut writer = RecordingWriter::create(&path, &geometry, None)?;
//! writer.begin_step(&[Row { sequence: 0, position: 0, token: Some(7) }], true, None, None)?;
//! writer.layer(&[Choice { row: 0, expert: 1, weight: 1.0 }], &[], &[], &[])?;
//! writer.finish()?;
//!
//! assert_eq!(Recording::open(&path)?.steps[0].layers[0].choices[0].expert, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod check;
mod error;
mod format;
mod npy;
mod reader;
mod route_csv;
mod writer;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use error::Problem;
pub use error::RecordingError;
use serde::{Deserialize, Serialize};
pub use writer::RecordingWriter;

/// The experts and neurons that each step of a run needed. After [`open`](Self::open), every index is in
/// range and every array has the length that its documentation gives.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recording {
    /// The model's shapes and sizes.
    pub geometry: Geometry,
    /// The passes through the model, in order.
    pub steps: Vec<Step>,
    /// How the run's cache was set up, if it recorded that.
    pub tuning: Option<CacheTuning>,
}

impl Recording {
    /// Reads a recording or a route trace in CSV, which it tells apart by their content.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, RecordingError> {
        let path = path.as_ref();
        Self::read(path).map_err(|problem| problem.at(path))
    }

    fn read(path: &Path) -> Result<Self, Problem> {
        let mut file = File::open(path).map_err(Problem::Read)?;
        let mut bytes = Vec::new();
        (&mut file).take(4096).read_to_end(&mut bytes).map_err(Problem::Read)?;
        if bytes.starts_with(b"PK\x03\x04") {
            return reader::read(file);
        }
        route_csv::recognize(&bytes)?;
        file.read_to_end(&mut bytes).map_err(Problem::Read)?;
        route_csv::read(&bytes)
    }
}

/// The settings of a run's plan that affect its cache's contents. They need no validation: any values are safe.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheTuning {
    /// The size, while decoding, of a hot segment's ring: the part that holds new reads and prefetches.
    pub stream_bytes: u64,
    /// The prefetch depth per row, or `None` if it was left to the policy.
    pub prefetch_depth: Option<usize>,
    /// The indices into [`Geometry::clusters`] that were read first at load.
    pub hot_set: Vec<u32>,
}

/// A model's shapes and sizes: everything needed to simulate its cache without its weights.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Geometry {
    /// The model's name, which may be any text.
    pub model: String,
    /// The width of a router's input, or 0 if it is not known.
    pub hidden: usize,
    /// The layers. There is at least one.
    pub layers: Vec<LayerShape>,
    /// The clusters, in pack order. Each expert of a mixture-of-experts layer has at least one.
    pub clusters: Vec<ClusterShape>,
    /// The size of the fixed weights (those that every token needs) outside the layers.
    pub output_bytes: u64,
    /// The size of the cache that was filled at load. With `None` it started empty.
    pub first_cache_bytes: Option<u64>,
    /// Each cluster's heat (its retention score) at load. The values are finite, and the list may be empty.
    pub first_heats: Vec<f32>,
    /// Pairs of a read size and its bandwidth in bytes per second: the
    /// [`FlashModel`](ganglion_flash::FlashModel) from which the run chose its read sizes. Empty unless
    /// a layer is read by neuron.
    pub read_rates: Vec<(u64, u64)>,
}

/// One layer of a [`Geometry`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerShape {
    /// How many experts it has. A dense layer has one.
    pub experts: usize,
    /// How many of them a token chooses, or 0 in a dense layer.
    pub active: usize,
    /// The size of its weights that always stay in memory.
    pub fixed_bytes: u64,
    /// The size of one neuron's bundle (its gate, up and down rows) if the layer is read by neuron,
    /// which means that a predictor selects the neurons to read. Otherwise 0.
    pub bundle_bytes: usize,
    /// The bytes from the start of a bundle to the end of its gate row: more than 0 and less than
    /// `bundle_bytes`. It is 0 if the layer is not read by neuron.
    pub gate_bytes: usize,
}

/// One cluster of a [`Geometry`]: a block of feed-forward weights that is read and cached as a unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClusterShape {
    /// An index into [`Geometry::layers`].
    pub layer: usize,
    /// The expert that it belongs to.
    pub expert: usize,
    /// The bytes that a miss reads from flash. Never 0.
    pub bytes: u64,
    /// The bytes that it occupies in the cache: `bytes` or more.
    pub slot_bytes: u64,
    /// Its size class. Clusters of one class share cache slots. It is less than the number of clusters.
    pub class: usize,
    /// How many neurons it has, whose bundles fit in `bytes`. An expert's clusters cover its neurons in
    /// order, and all experts of a layer have the same total. 0 means unknown, which is not allowed in a
    /// layer that is read by neuron.
    pub neurons: usize,
}

/// One pass of a batch through the model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// The batch. A step without rows only changes `cache_bytes`.
    pub rows: Vec<Row>,
    /// Whether it counts as decode rather than prefill.
    pub decode: bool,
    /// The size that the cache had during the step, if it is known.
    pub cache_bytes: Option<u64>,
    /// The plan's share of the cache for single neurons during the step, from 0 to 1.
    pub cold_share: Option<f32>,
    /// One record per layer, from the first. The last layers are missing if the step was abandoned.
    pub layers: Vec<LayerRecord>,
}

/// One token of a [`Step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// The conversation that it belongs to.
    pub sequence: u32,
    /// Its position in that sequence.
    pub position: u32,
    /// Its id, if it is known.
    pub token: Option<u32>,
}

/// What one layer's router and predictor saw and chose in a [`Step`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LayerRecord {
    /// The chosen experts, sorted by row and then best first. A row may have none, and has at most
    /// [`LayerShape::active`], or one in a dense layer.
    pub choices: Vec<Choice>,
    /// The scores of the next layer's router for this layer's input: `[rows][next layer's experts]`, or empty.
    pub next_scores: Vec<f32>,
    /// The scores of this layer's router: `[rows][experts]`, or empty.
    pub scores: Vec<f32>,
    /// The router's input: `[rows][hidden]`, or empty.
    pub inputs: Vec<f32>,
    /// The neurons that the predictor selected, as bit masks: `[routes][words]`. The routes are
    /// `choices`, ordered by expert and then by row. Neuron `n` of an expert is bit `n % 64` of word
    /// `n / 64`, and no bit past the last neuron is set. Empty unless the layer is read by neuron.
    pub predicted: Vec<u64>,
    /// The neurons in `predicted` whose gate was not zero, in the same shape.
    pub open: Vec<u64>,
}

/// An expert that a row needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// An index into [`Step::rows`].
    pub row: u32,
    /// Less than [`LayerShape::experts`].
    pub expert: u32,
    /// The expert's share of the row's output, or NaN if it is not known.
    pub weight: f32,
}
