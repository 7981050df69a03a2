//! Sharing tiles between threads of different speeds, so that a slow one holds nobody up.
//!
//! Equal tiles go to whoever asks, except that a slow thread declines one if the faster threads
//! would finish all that is left before it finished that one. Tiles that shrink are cut so small
//! that the slowest thread can take any.

/// What one thread knows of those that are at least twice as fast. No others can finish a tile of
/// their own and then a further one in the time that it takes over one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rivals {
    threads: usize,
    /// How many further tiles they are sure to finish in that time.
    tiles: usize,
}

impl Rivals {
    /// The rivals of a thread of `speed`, among threads of `speeds`.
    pub fn of(speed: f64, speeds: &[f64]) -> Self {
        let laps = speeds.iter().map(|other| (other / speed) as usize).filter(|&laps| laps >= 2);
        Self { threads: laps.clone().count(), tiles: laps.map(|laps| laps - 1).sum() }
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

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINES: [&[f64]; 4] = [
        &[1.0, 0.85, 0.85, 0.85, 0.85, 0.85, 0.37, 0.37],
        &[1.0, 0.8, 0.8, 0.8, 0.3, 0.3, 0.3, 0.3],
        &[1.0, 1.0, 0.6, 0.6, 0.6, 0.6],
        &[1.0, 0.2],
    ];

    /// When `work` is done, if each thread asks `cut` for a tile whenever it is free. That is given
    /// the thread's speed and the work left. The slowest thread asks first, which is the worst case.
    fn finish(speeds: &[f64], mut work: usize, cut: impl Fn(f64, usize) -> Option<usize>) -> f64 {
        let mut threads: Vec<_> = speeds.iter().map(|&speed| (0.0, speed)).collect();
        let mut end = 0.0_f64;
        while work > 0 {
            threads.sort_by(|a, b| a.partial_cmp(b).unwrap());
            let (free, speed) = threads[0];
            threads[0].0 = cut(speed, work).map_or(free + 0.01, |tile| {
                work -= tile;
                end = end.max(free + tile as f64 / speed);
                free + tile as f64 / speed
            });
        }
        end
    }

    fn with_declining(speeds: &[f64], tiles: usize) -> f64 {
        finish(speeds, tiles, |speed, left| {
            (!Rivals::of(speed, speeds).would_finish_sooner(left, tiles - left)).then_some(1)
        })
    }

    #[test]
    fn a_thread_five_times_slower_leaves_up_to_five_tiles_to_the_other() {
        let times = [2, 3, 4, 5, 6].map(|tiles| with_declining(MACHINES[3], tiles).round());
        assert_eq!(times, [2.0, 3.0, 4.0, 5.0, 5.0]);
    }

    #[test]
    fn declining_never_costs_time_and_can_save_half() {
        let mut best_saving = 0.0_f64;
        for speeds in MACHINES {
            for tiles in 2..100 {
                let (ours, greedy) =
                    (with_declining(speeds, tiles), finish(speeds, tiles, |_, _| Some(1)));
                assert!(ours <= greedy + 0.02, "{tiles} tiles on {speeds:?}: {ours}, {greedy}");
                best_saving = best_saving.max(1.0 - ours / greedy);
            }
        }
        assert!(best_saving > 0.5, "{best_saving}");
    }

    #[test]
    fn shrinking_tiles_end_within_a_hundredth_of_the_ideal() {
        for speeds in MACHINES {
            let divisor = tile_divisor(speeds);
            let time = finish(speeds, 1 << 16, |_, left| Some(left.div_ceil(divisor)));
            let ideal = f64::from(1 << 16) / speeds.iter().sum::<f64>();
            assert!(time < 1.01 * ideal, "{speeds:?}: {time}, {ideal}");
        }
    }

    #[test]
    fn equal_threads_decline_nothing() {
        for (threads, divisor) in [(1, 1), (2, 3), (6, 11)] {
            let speeds = vec![0.3; threads];
            assert!(!Rivals::of(0.3, &speeds).exist());
            assert_eq!(tile_divisor(&speeds), divisor);
        }
    }
}
