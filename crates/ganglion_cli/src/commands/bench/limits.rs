//! Measures this machine's memory and flash bandwidth. Decoding reads every weight that it uses
//! from memory, and every cache miss from flash, so these two rates bound its speed.

use std::{
    fs::File,
    hint::black_box,
    io,
    path::Path,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use ganglion_flash::{Flash, Options, Pages};
use ganglion_kernels::{CacheLine, SWEEPS, Sweep};

/// Well past the last-level cache of any CPU that this is for.
pub const MEMORY_BUFFER_BYTES: usize = 512 << 20;
const MEMORY_TIME: Duration = Duration::from_millis(100);

/// Reads of about a cluster, enough of them at once to keep a drive busy.
const FLASH_READ_BYTES: u64 = 1 << 20;
const FLASH_DEPTH: usize = 16;
const FLASH_TIME: Duration = Duration::from_millis(400);

/// The rate, in bytes/s, at which `threads` threads read a buffer of this size on huge pages.
pub fn memory_bandwidth(buffer_bytes: usize, threads: usize) -> io::Result<f64> {
    let mut buffer = Pages::new(buffer_bytes - buffer_bytes % size_of::<CacheLine>())?;
    // Pages that were never written would all be the system's one page of zeros.
    buffer.fill(1);
    let lines: &[CacheLine] = bytemuck::cast_slice(&buffer);
    Ok(SWEEPS.into_iter().map(|sweep| best_pass(lines, threads, sweep)).fold(0.0, f64::max))
}

/// The best rate of several passes, in each of which every thread sweeps its own part.
fn best_pass(lines: &[CacheLine], threads: usize, sweep: Sweep) -> f64 {
    let parts: Vec<_> = lines.chunks(lines.len().div_ceil(threads)).collect();
    let (began, mut best) = (Instant::now(), 0.0_f64);
    while began.elapsed() < MEMORY_TIME {
        let ready = Barrier::new(parts.len());
        let timed = |part| {
            ready.wait();
            let start = Instant::now();
            black_box(sweep(black_box(part)));
            (start, Instant::now())
        };
        let span = thread::scope(|scope| {
            let workers: Vec<_> = parts.iter().map(|part| scope.spawn(|| timed(*part))).collect();
            let spans = workers.into_iter().filter_map(|worker| worker.join().ok());
            spans.reduce(|all, one| (all.0.min(one.0), all.1.max(one.1)))
        });
        if let Some((start, end)) = span {
            best = best.max(size_of_val(lines) as f64 / (end - start).as_secs_f64());
        }
    }
    best
}

/// The rate, in bytes/s, of large random reads from `pack`.
pub fn flash_bandwidth(pack: &Path) -> io::Result<f64> {
    let file = File::open(pack)?;
    let len = file.metadata()?.len();
    let mut flash = Flash::open(&file, 0, len, Options::default())?;
    let depth = if flash.page_cache_bytes() == 0 { FLASH_DEPTH } else { FLASH_DEPTH / 2 };
    ganglion_flash::measure(&mut flash, FLASH_READ_BYTES.min(len) as usize, depth, FLASH_TIME)
}
