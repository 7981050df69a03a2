//! Load balancing between threads of different speeds, so that a slow thread does not delay the rest.
//!
//! Equal-sized tiles go to any thread that asks, except that a slow thread declines one if the faster threads
//! would finish all remaining tiles before it finished that one. Shrinking tiles are cut small enough for the
//! slowest thread to take any of them.

/// Describes the threads that are at least twice as fast as a given thread. Only they can finish their
/// current tile and another one while that thread computes a single tile.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FasterThreads {
    threads: usize,
    /// How many further tiles they are sure to finish in that time.
    tiles: usize,
}

impl FasterThreads {
    /// The threads among `speeds` that are at least twice as fast as `speed`.
    pub fn of(speed: f64, speeds: &[f64]) -> Self {
        let ratios =
            speeds.iter().map(|other| (other / speed) as usize).filter(|&ratio| ratio >= 2);
        Self { threads: ratios.clone().count(), tiles: ratios.map(|ratio| ratio - 1).sum() }
    }

    pub fn exist(self) -> bool {
        self.threads > 0
    }

    /// Whether to leave them the tiles that are `left`, after `taken` have been handed out.
    pub fn would_finish_sooner(self, left: usize, taken: usize) -> bool {
        let idle = self.threads.saturating_sub(taken);
        (1..=self.tiles + idle).contains(&left)
    }
}

/// The divisor that sizes the next tile, so that the slowest thread finishes it well before the others finish
/// the remaining work. For `n` equal threads it is `2n - 1`.
pub(super) fn tile_divisor(speeds: &[f64]) -> usize {
    let slowest = speeds.iter().copied().fold(f64::INFINITY, f64::min);
    let in_all: f64 = speeds.iter().map(|speed| speed / slowest).sum();
    (2.0 * in_all).ceil() as usize - 1
}
