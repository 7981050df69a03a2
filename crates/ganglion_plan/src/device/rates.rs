//! The optional parts of a device profile, in the units of its file.

use ganglion_kernels::Format;
use ganglion_npu::Provider;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use crate::document::{self, figures};

/// The bandwidth of flash at one read size and a queue depth too low to saturate it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DepthRate {
    /// The size of a read, in KiB.
    #[serde(deserialize_with = "read_kib")]
    pub read_kib: f64,
    /// The number of reads in flight.
    #[serde(deserialize_with = "depth")]
    pub depth: usize,
    /// The bandwidth, in MB/s.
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
    /// The CPU time that a read takes from the kernels, by read size.
    #[serde(deserialize_with = "document::list")]
    pub read_costs: Vec<ReadCost>,
    /// The cost of each weight format. One that is not listed is assumed to be memory-bound and as fast
    /// as `q4_0`.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "document::list")]
    pub formats: Vec<FormatCost>,
}

/// The CPU cost of one weight in some format. The unit is one multiply-add of a batched product in `q4_0`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct FormatCost {
    /// Which format.
    pub format: Format,
    /// The cost for a step's first row, which includes unpacking the weight.
    #[serde(deserialize_with = "first_row")]
    pub first_row: f64,
    /// The cost for each further row.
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
    /// GB/s of weights, for a matrix-vector product in memory.
    #[serde(deserialize_with = "matrix_gb_per_s")]
    pub matrix_gb_per_s: f64,
    /// GB/s of weights, for one row through bundles that are scattered in memory.
    #[serde(deserialize_with = "bundle_gb_per_s")]
    pub bundle_gb_per_s: f64,
    /// Billions of multiply-adds per second in a batched product, while all the class's cores are busy.
    #[serde(deserialize_with = "giga_macs_per_s")]
    pub giga_macs_per_s: f64,
}

/// The time that the cores lose to one read: submitting it, its interrupt, and its share of the bus.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ReadCost {
    /// The size of the read, in KiB.
    #[serde(deserialize_with = "read_kib")]
    pub read_kib: f64,
    /// The time in microseconds, summed over the cores.
    #[serde(deserialize_with = "core_us")]
    pub core_us: f64,
}

/// The speed of a dense back end, for blocks that it holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DenseRates {
    /// The ONNX Runtime execution provider.
    pub provider: Provider,
    /// The fixed overhead of launching a job, in microseconds.
    #[serde(deserialize_with = "launch_us")]
    pub launch_us: f64,
    /// One for each of its static graphs.
    #[serde(deserialize_with = "document::list")]
    pub batches: Vec<BatchRate>,
}

/// A dense back end's speed at one batch size, in billions of weights per second.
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
    /// For weights that are passed as inputs of each job.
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

/// Rounds a measurement to three significant digits, within the range that a profile file accepts.
pub(super) fn rounded(figure: f64) -> f64 {
    format!("{:.2e}", figure.clamp(0.001, 1e6)).parse().unwrap_or(figure)
}
