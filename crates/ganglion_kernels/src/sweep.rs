//! Loops that only read memory, for measuring its bandwidth.

/// A cache line, as vectors of whatever width the target has.
pub type CacheLine = [u64; 8];

/// A loop that reads cache lines and returns their XOR.
pub type Sweep = fn(&[CacheLine]) -> CacheLine;

/// Sweeps of 1, 2, 4 and 8 interleaved streams. Which keeps a core's prefetchers busiest depends on the CPU.
///
/// As a `static`, they are compiled here and vectorized, even if the caller is optimised for size.
pub static SWEEPS: [Sweep; 4] = [sweep::<1>, sweep::<2>, sweep::<4>, sweep::<8>];

/// Reads `lines` as `STREAMS` runs side by side.
fn sweep<const STREAMS: usize>(lines: &[CacheLine]) -> CacheLine {
    let len = lines.len() / STREAMS;
    let streams: [_; STREAMS] = std::array::from_fn(|stream| &lines[stream * len..][..len]);
    let mut sum = CacheLine::default();
    for index in 0..len {
        for stream in streams {
            sum = std::array::from_fn(|lane| sum[lane] ^ stream[index][lane]);
        }
    }
    sum
}
