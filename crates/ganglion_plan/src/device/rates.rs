//! What a profile can say besides its flash model, in the units in which it is written.

use ganglion_kernels::Format;
use ganglion_npu::Provider;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use crate::document::{self, figures};

/// What flash delivers while fewer reads are in flight than would fill its queue.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DepthRate {
    /// The size of a read.
    #[serde(deserialize_with = "read_kib")]
    pub read_kib: f64,
    /// How many are in flight.
    #[serde(deserialize_with = "depth")]
    pub depth: usize,
    /// What they deliver.
    #[serde(deserialize_with = "mb_per_s")]
    pub mb_per_s: f64,
}

/// How fast a machine's CPU runs the kernels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ComputeRates {
    /// The instruction set.
    pub kernels: String,
    /// Its classes of core, fastest first. There is at least one.
    #[serde(deserialize_with = "cores")]
    pub cores: Vec<CoreRates>,
    /// What reads take away from the kernels, by their size.
    #[serde(deserialize_with = "document::list")]
    pub read_costs: Vec<ReadCost>,
    /// A format that is not here is taken to be limited by memory alone, and as fast as `q4_0`.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "document::list")]
    pub formats: Vec<FormatCost>,
}

/// What a weight of some format takes of a core, in multiply-adds of a batch in `q4_0`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct FormatCost {
    /// Which format.
    pub format: Format,
    /// For a step's first row, which unpacks it.
    #[serde(deserialize_with = "first_row")]
    pub first_row: f64,
    /// For each of the others.
    #[serde(deserialize_with = "next_row")]
    pub next_row: f64,
}

/// The speed of one core of a class, on four-bit weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CoreRates {
    /// How many such cores may be busy at once.
    #[serde(deserialize_with = "count")]
    pub count: usize,
    /// For one row through a matrix in memory.
    #[serde(deserialize_with = "matrix_gb_per_s")]
    pub matrix_gb_per_s: f64,
    /// For one row through bundles that lie anywhere in memory.
    #[serde(deserialize_with = "bundle_gb_per_s")]
    pub bundle_gb_per_s: f64,
    /// Billions of multiply-adds a second for many rows, while all of the class are busy.
    #[serde(deserialize_with = "giga_macs_per_s")]
    pub giga_macs_per_s: f64,
}

/// The time that the cores lose to one read: submitting it, its interrupt, and its share of the bus.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ReadCost {
    /// The size of the read.
    #[serde(deserialize_with = "read_kib")]
    pub read_kib: f64,
    /// Summed over the cores.
    #[serde(deserialize_with = "core_us")]
    pub core_us: f64,
}

/// The speed of a dense back end, for blocks that it holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DenseRates {
    /// Which one.
    pub provider: Provider,
    /// What a job takes however small its block.
    #[serde(deserialize_with = "launch_us")]
    pub launch_us: f64,
    /// One for each of its static graphs.
    #[serde(deserialize_with = "document::list")]
    pub batches: Vec<BatchRate>,
}

/// A dense back end's speed at one batch size, in billions of weights a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BatchRate {
    /// The batch size.
    #[serde(deserialize_with = "rows")]
    pub rows: usize,
    /// For weights that are constants of a session.
    #[serde(deserialize_with = "resident")]
    pub resident: f64,
    /// For weights that go in with the job.
    #[serde(deserialize_with = "streamed")]
    pub streamed: f64,
}

figures! {
    read_kib: f64 = 0.5..=1_048_576.0;
    depth: usize = 1..=4096;
    mb_per_s: f64 = 0.1..=1e6;
    count: usize = 1..=4096;
    matrix_gb_per_s: f64 = 0.001..=1e4;
    bundle_gb_per_s: f64 = 0.001..=1e4;
    giga_macs_per_s: f64 = 0.001..=1e6;
    first_row: f64 = 0.001..=1e6;
    next_row: f64 = 0.001..=1e6;
    core_us: f64 = 0.0..=1e6;
    launch_us: f64 = 0.0..=1e6;
    rows: usize = 1..=65_536;
    resident: f64 = 0.001..=1e6;
    streamed: f64 = 0.001..=1e6;
}

fn cores<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<CoreRates>, D::Error> {
    let cores = document::list(input)?;
    if cores.is_empty() { Err(Error::custom("`cores` is empty")) } else { Ok(cores) }
}

/// A measured figure, to the three digits that mean something, and no less than a file may hold.
pub(super) fn rounded(figure: f64) -> f64 {
    format!("{:.2e}", figure.clamp(0.001, 1e6)).parse().unwrap_or(figure)
}
