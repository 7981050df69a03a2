//! The CPU's peak rate of 8-bit multiply-adds, from registers: the limit for prefill.
//!
//! `cargo run --release --example peak_macs [THREADS]`
//!
//! Prints billions per second, or `null` on a CPU without AVX2.

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::{thread, time::Instant};

use ganglion_benches::{Outcome, argument};

fn main() -> Outcome {
    let threads = argument(1, 2)?;
    let rate = || {
        let start = Instant::now();
        let macs: Option<usize> = thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(multiply)).collect();
            workers.into_iter().map(|worker| worker.join().ok()?).sum()
        });
        Some(macs? as f64 / start.elapsed().as_secs_f64() / 1e9)
    };
    let best = (0..10).filter_map(|_| rate()).reduce(f64::max);
    println!("{}", serde_json::json!(best));
    Ok(())
}

/// Keeps the multipliers busy for a moment, and returns the number of multiply-adds.
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code, reason = "the instructions are chosen at run time")]
fn multiply() -> Option<usize> {
    use std::{arch::x86_64::*, hint::black_box};

    const STEPS: usize = 20_000_000;
    /// Enough independent sums to hide the instructions' latency.
    const SUMS: usize = 12;

    #[inline(always)]
    fn repeat<V: Copy>(ones: V, step: impl Fn(V, V) -> V) -> usize {
        let (mut sums, factor) = black_box(([ones; SUMS], ones));
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = step(*sum, factor);
            }
        }
        black_box(sums);
        STEPS * SUMS * size_of::<V>()
    }

    #[target_feature(enable = "avx512f,avx512vnni")]
    fn vnni() -> usize {
        repeat(_mm512_set1_epi8(1), |sum, factor| _mm512_dpbusd_epi32(sum, factor, factor))
    }

    #[target_feature(enable = "avx2")]
    fn avx2() -> usize {
        repeat(_mm256_set1_epi8(1), |sum, factor| _mm256_maddubs_epi16(sum, factor))
    }

    // SAFETY: Each function is called only if the CPU has its features.
    unsafe {
        match is_x86_feature_detected!("avx512vnni") {
            true => Some(vnni()),
            false => is_x86_feature_detected!("avx2").then(|| avx2()),
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn multiply() -> Option<usize> {
    None
}
