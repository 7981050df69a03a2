//! A benchmark's figures, as a table or as JSON.

use std::time::Duration;

use bevy_ganglion::Engine;
use serde::Serialize;

use crate::{
    failure::Result,
    output::{self, mebibytes},
};

/// Rates in GB/s are powers of ten, and shares run from 0 to 1.
#[derive(Serialize)]
pub struct Report {
    pub kernels: &'static str,
    pub threads: usize,
    pub memory_bytes: u64,
    pub peak_rss_bytes: Option<u64>,
    pub prefill_tokens: usize,
    pub prefill_tok_s: f64,
    pub decode_tokens: usize,
    pub decode_tok_s: f64,
    pub dram_gb_s: f64,
    pub dram_limit_gb_s: f64,
    pub dram_share: f64,
    pub flash_gb_s: f64,
    pub flash_limit_before_gb_s: f64,
    pub flash_limit_after_gb_s: f64,
    pub flash_share: f64,
    pub flash_mib_per_token: f64,
    pub cache_hit_rate: f64,
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
    /// From a second run, if sticky routing could save anything.
    pub sticky_decode_tok_s: Option<f64>,
    pub sticky_flash_mib_per_token: Option<f64>,
    #[serde(flatten)]
    pub latency: Latency,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuReport>,
}

/// What a GPU did, and what was measured of it when the engine started.
#[derive(Serialize)]
pub struct GpuReport {
    share: f64,
    /// The weight bandwidth of a matrix-vector product. The next field is that of a plain copy.
    matrix_gb_s: f64,
    memory_limit_gb_s: f64,
    /// The rate of a product with many rows, in billions of multiply-adds per second.
    giga_macs_s: f64,
    upload_gb_s: f64,
    latency_us: f64,
}

impl GpuReport {
    #[cfg(feature = "gpu")]
    pub fn of(engine: &Engine) -> Option<Self> {
        engine.gpu_rates().map(|rates| Self {
            share: engine.accelerated_share(),
            matrix_gb_s: rates.matrix / 1e9,
            memory_limit_gb_s: rates.memory / 1e9,
            giga_macs_s: rates.macs / 1e9,
            upload_gb_s: rates.upload / 1e9,
            latency_us: rates.latency * 1e6,
        })
    }

    #[cfg(not(feature = "gpu"))]
    pub fn of(_: &Engine) -> Option<Self> {
        None
    }

    fn rows(&self) -> [(&'static str, String); 4] {
        let Self { share, matrix_gb_s, memory_limit_gb_s, giga_macs_s, upload_gb_s, latency_us } =
            self;
        let of_limit = 100.0 * ratio(*matrix_gb_s, *memory_limit_gb_s);
        [
            (
                "GPU",
                format!(
                    "{:.0}% of the work, and {latency_us:.0} µs for a round trip",
                    100.0 * share
                ),
            ),
            (
                "  one row",
                format!(
                    "{matrix_gb_s:.2} GB/s, {of_limit:.0}% of its memory bandwidth of {memory_limit_gb_s:.1}"
                ),
            ),
            ("  many rows", format!("{giga_macs_s:.1} billion multiply-adds/s")),
            ("  uploads", format!("{upload_gb_s:.2} GB/s")),
        ]
    }
}

/// The time from one token to the next.
#[derive(Debug, PartialEq, Serialize)]
pub struct Latency {
    latency_p50_ms: f64,
    latency_p90_ms: f64,
    latency_p99_ms: f64,
    latency_p99_over_mean: f64,
}

impl Latency {
    /// Percentiles by nearest rank.
    pub fn of(mut times: Vec<Duration>) -> Self {
        times.sort_unstable();
        let milliseconds = |time: Duration| time.as_nanos() as f64 / 1e6;
        let percentile = |percent: usize| {
            let rank = (times.len() * percent).div_ceil(100);
            times.get(rank.saturating_sub(1)).copied().map_or(0.0, milliseconds)
        };
        let mean = ratio(milliseconds(times.iter().sum()), times.len() as f64);
        Self {
            latency_p50_ms: percentile(50),
            latency_p90_ms: percentile(90),
            latency_p99_ms: percentile(99),
            latency_p99_over_mean: ratio(percentile(99), mean),
        }
    }
}

/// A quotient that is zero where there is nothing to divide by.
pub fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

impl Report {
    pub fn print_table(&self) -> Result {
        let speed = |rate: f64, tokens| format!("{rate:.1} tokens/s, over {tokens} tokens");
        let usage = |rate: f64, share: f64| format!("{rate:.2} GB/s, {:.0}%", 100.0 * share);
        let Self { dram_limit_gb_s, flash_limit_before_gb_s, flash_limit_after_gb_s, .. } = self;
        let Latency { latency_p50_ms, latency_p90_ms, latency_p99_ms, .. } = self.latency;
        let (dram, flash) =
            (usage(self.dram_gb_s, self.dram_share), usage(self.flash_gb_s, self.flash_share));
        let peak = self.peak_rss_bytes.map(|peak| format!("{:.0} MiB", mebibytes(peak)));
        let peak = peak.unwrap_or_else(|| "unknown".to_owned());

        let mut rows = vec![
            ("Kernels", format!("{}, on {} threads", self.kernels, self.threads)),
            ("Prefill", speed(self.prefill_tok_s, self.prefill_tokens)),
            ("Decode", speed(self.decode_tok_s, self.decode_tokens)),
            ("  from memory", format!("{dram} of the limit of {dram_limit_gb_s:.1}")),
            (
                "  from flash",
                format!(
                    "{flash} of the limit of {flash_limit_before_gb_s:.2} before \
                     and {flash_limit_after_gb_s:.2} after"
                ),
            ),
            ("  read per token", format!("{:.1} MiB", self.flash_mib_per_token)),
            ("  cache hit rate", format!("{:.1}%", 100.0 * self.cache_hit_rate)),
            (
                "  latency",
                format!(
                    "P50 {latency_p50_ms:.1} ms, P90 {latency_p90_ms:.1} ms, \
                     P99 {latency_p99_ms:.1} ms, which is {:.2}× the mean",
                    self.latency.latency_p99_over_mean
                ),
            ),
        ];
        if let drafted @ 1.. = self.drafted_tokens {
            rows.push(("  drafts", format!("{} of {drafted} accepted", self.accepted_tokens)));
        }
        rows.extend(self.gpu.iter().flat_map(GpuReport::rows));
        rows.push(("Peak memory", format!("{peak} of {:.0} MiB", mebibytes(self.memory_bytes))));
        let sticky = self.sticky_decode_tok_s.zip(self.sticky_flash_mib_per_token);
        rows.extend(sticky.map(|(speed, read)| output::sticky_row(speed, read)));
        output::print_table(&rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let latency = Latency::of((1..=199).rev().map(Duration::from_millis).collect());
        let expected = Latency {
            latency_p50_ms: 100.0,
            latency_p90_ms: 180.0,
            latency_p99_ms: 198.0,
            latency_p99_over_mean: 1.98,
        };
        assert_eq!(latency, expected);
    }
}
