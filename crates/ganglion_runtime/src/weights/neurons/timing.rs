//! How long reads take on this device, which decides between a few large ones and many small.

use std::{io, time::Duration};

use bevy_ecs::prelude::*;
use ganglion_flash::{ALIGN, Flash, FlashModel, Options, measure};
use ganglion_model::Layout;

/// How long one size of read is timed for, in each round. The best round counts, since a pause
/// only ever slows one.
const ROUND: Duration = Duration::from_millis(2);
const ROUNDS: usize = 3;
/// Longer reads are taken to be no faster.
const LONGEST_READ: usize = 1 << 20;
/// How many clusters are read at once, each into memory that the cache has yet to take.
const CLUSTER_DEPTH: usize = 4;

/// Times the smallest reads and a cluster's on an idle `flash`, unless it is simulated.
pub(crate) fn measure_reads(
    flash: &mut Flash,
    layout: &Layout,
    options: &Options,
) -> io::Result<FlashModel> {
    if let Some(model) = &options.simulate {
        return Ok(model.clone());
    }
    let cluster = layout.clusters().map(|cluster| cluster.extent.padded_len()).max();
    let cluster = (cluster.unwrap_or(0) as usize).clamp(2 * ALIGN, LONGEST_READ);
    let mut table = [(ALIGN as u64, 1), (cluster as u64, 1)];
    for _ in 0..ROUNDS {
        for ((bytes, best), depth) in table.iter_mut().zip([flash.depth(), CLUSTER_DEPTH]) {
            *best = (measure(flash, *bytes as usize, depth, ROUND)? as u64).max(*best);
        }
    }
    FlashModel::new(Duration::ZERO, table).map_err(io::Error::other)
}

#[derive(Component)]
pub(crate) struct ReadTimes(pub FlashModel);

impl ReadTimes {
    /// How long a full queue is busy with `bytes` that start anywhere, and so touch a block more.
    pub fn of(&self, bytes: usize) -> Duration {
        self.0.service_time((bytes + ALIGN) as u64)
    }

    /// The longest gap that is quicker to read across than to start a second read after.
    pub fn widest_gap(&self, bundle: usize, most: usize) -> usize {
        let pays = |gap: &usize| self.of(2 * bundle + gap) <= 2 * self.of(bundle);
        (0..=most).step_by(bundle.max(ALIGN / 4)).take_while(pays).last().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_is_read_across_while_it_costs_less_than_a_read() {
        // A read takes 4 µs, and 1 µs for each block: 5 µs for one, and 104 for a hundred.
        let table = [(4096, 819_200_000), (409_600, 3_938_461_539)];
        let times = ReadTimes(FlashModel::new(Duration::ZERO, table).unwrap());
        // Apart, two bundles of two blocks take 2 × 7 µs. Together they take 9 µs and the gap.
        assert_eq!(times.widest_gap(8192, 1 << 20), 16_384);
        assert_eq!(times.widest_gap(8192, 10_000), 8192);
    }
}
