//! A timing model of a storage device, for planning and simulation.

use std::sync::Arc;
use std::time::Duration;

use thiserror::Error;

const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// The timing of storage with one queue.
///
/// The queue serves one read at a time, each for its [`service_time`](Self::service_time), and the read
/// completes one [`latency`](Self::latency) later. A queue that is kept full therefore delivers the
/// table's bandwidth, and a lone read takes its service time plus the latency.
///
/// ```
/// # use std::time::Duration;
/// # use ganglion_flash::FlashModel;
/// let model = FlashModel::new(Duration::from_micros(100), [(1_000_000, 2_000_000_000)])?;
/// assert_eq!(model.service_time(1_000_000), Duration::from_micros(500));
/// # Ok::<(), ganglion_flash::InvalidModel>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlashModel {
    latency: Duration,
    /// Not empty, and in order of size.
    table: Arc<[(u64, u64)]>,
}

/// Why [`FlashModel::new`] rejected a bandwidth table.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
#[non_exhaustive]
pub enum InvalidModel {
    /// The table has no rows.
    #[error("the table of bandwidths is empty")]
    Empty,
    /// A size or a bandwidth is zero.
    #[error("the table of bandwidths has a zero in it")]
    Zero,
    /// Two rows are for reads of this many bytes.
    #[error("the table of bandwidths has two rows for reads of {0} bytes")]
    Repeated(u64),
}

impl FlashModel {
    /// Builds a model from rows of `(read size in bytes, bytes per second)`, in any order. Each
    /// bandwidth is the one that a full queue of reads of that size delivers.
    pub fn new(
        latency: Duration,
        table: impl IntoIterator<Item = (u64, u64)>,
    ) -> Result<Self, InvalidModel> {
        let mut table: Vec<_> = table.into_iter().collect();
        table.sort_unstable();
        if table.is_empty() {
            Err(InvalidModel::Empty)
        } else if table.iter().any(|&(bytes, rate)| bytes == 0 || rate == 0) {
            Err(InvalidModel::Zero)
        } else if let Some(pair) = table.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Err(InvalidModel::Repeated(pair[0].0))
        } else {
            Ok(Self { latency, table: table.into() })
        }
    }

    /// The time that a read takes in addition to its service time. Other reads are served meanwhile.
    pub fn latency(&self) -> Duration {
        self.latency
    }

    /// The rows of `(read size in bytes, bytes per second)`, smallest size first.
    pub fn table(&self) -> &[(u64, u64)] {
        &self.table
    }

    /// How long the queue is busy with a read of `bytes`.
    ///
    /// Between two rows of the table the time is linear in the size: a cost for each read, and a
    /// cost for each byte. Beyond either end, the nearest row's bandwidth holds.
    pub fn service_time(&self, bytes: u64) -> Duration {
        let nanos_at = |bytes: u64, rate: u64| {
            (u128::from(bytes) * NANOS_PER_SECOND).div_ceil(rate.into()) as f64
        };
        let above = self.table.partition_point(|&(size, _)| size < bytes);
        let (small, small_rate) = self.table[above.saturating_sub(1)];
        let (large, large_rate) = self.table[above.min(self.table.len() - 1)];
        let nanos = if small == large {
            nanos_at(bytes, small_rate)
        } else {
            let (from, to) = (nanos_at(small, small_rate), nanos_at(large, large_rate));
            from + (to - from) * (bytes - small) as f64 / (large - small) as f64
        };
        Duration::from_nanos(nanos.round() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_linear_between_rows_and_bandwidth_is_level_beyond_them() {
        // 1,000 bytes take 10 µs, and 5,000 take 20 µs.
        let table = [(5000, 250_000_000), (1000, 100_000_000)];
        let model = FlashModel::new(Duration::ZERO, table).unwrap();
        let micros = [0, 500, 1000, 3000, 5000, 50_000].map(|bytes| model.service_time(bytes));
        assert_eq!(micros, [0, 5, 10, 15, 20, 200].map(Duration::from_micros));
    }

    #[test]
    fn a_table_that_describes_no_device_is_refused() {
        let refusal = |table: &[_]| FlashModel::new(Duration::ZERO, table.to_vec()).unwrap_err();
        assert_eq!(refusal(&[]), InvalidModel::Empty);
        assert_eq!(refusal(&[(1, 1), (2, 0)]), InvalidModel::Zero);
        assert_eq!(refusal(&[(7, 1), (2, 1), (7, 3)]), InvalidModel::Repeated(7));
    }
}
