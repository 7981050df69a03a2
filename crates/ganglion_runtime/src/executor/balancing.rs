//! Load balancing between threads of different speeds, so that a slow one holds nobody up.
//!
//! Equal tiles go to whoever asks, except that a slow thread declines one if the faster threads
//! would finish all that is left before it finished that one. Tiles that shrink are cut so small
//! that the slowest thread can take any.

/// What one thread knows of those that are at least twice as fast. No others can finish a tile of
/// their own and then a further one in the time that it takes over one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FasterThreads {
    threads: usize,
    /// How many further tiles they are sure to finish in that time.
    tiles: usize,
}

impl FasterThreads {
    /// Those of a thread of `speed`, among threads of `speeds`.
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

/// The number to divide some work by, so that the slowest thread is done with that much before the
/// others are done with the rest, with time in hand. For `n` equal threads it is `2n - 1`.
pub(super) fn tile_divisor(speeds: &[f64]) -> usize {
    let slowest = speeds.iter().copied().fold(f64::INFINITY, f64::min);
    let in_all: f64 = speeds.iter().map(|speed| speed / slowest).sum();
    (2.0 * in_all).ceil() as usize - 1
}
