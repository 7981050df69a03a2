//! Keeps up a steady stream of small direct reads, and does nothing with them.
//!
//! Run beside a model that is all in memory, it shows what the reads alone cost on this machine.
//!
//! `cargo run --release --example read_load -- FILE READS_A_SECOND SECONDS`

#![expect(clippy::print_stdout, reason = "a benchmark prints its figures")]

use std::{
    env,
    error::Error,
    fs::File,
    hash::{BuildHasher, RandomState},
    thread,
    time::{Duration, Instant},
};

use ganglion_flash::{ALIGN, Arena, Flash, Options, Read};

/// The size of one neuron's bundle in a 7B model with 4-bit weights.
const READ_BYTES: usize = 6944;
/// About how many neurons one layer of that model misses with half of the neurons cached.
const BATCH: u32 = 75;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, rate, seconds] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: read_load FILE READS_A_SECOND SECONDS".into());
    };
    let period = Duration::try_from_secs_f64(f64::from(BATCH) / rate.parse::<f64>()?)?;
    let (file, duration) = (File::open(path)?, Duration::from_secs(seconds.parse()?));
    let len = file.metadata()?.len();
    let places = len.checked_sub(READ_BYTES as u64).ok_or("the file is too short")? + 1;
    let options = Options { depth: BATCH as usize, ..Options::default() };
    let (mut flash, arena) = (Flash::open(&file, 0, len, options)?, Arena::default());
    let mut slots: Vec<_> = (0..BATCH).map_while(|_| arena.slot(READ_BYTES + ALIGN)).collect();

    let (random, start, mut batches, mut id) = (RandomState::new(), Instant::now(), 0, 0);
    while start.elapsed() < duration {
        for slot in slots.drain(..) {
            id += 1;
            flash.submit(Read {
                id,
                offset: random.hash_one(id) % places,
                len: READ_BYTES,
                slot,
            })?;
        }
        flash.flush();
        batches += 1;
        thread::sleep((batches * period).saturating_sub(start.elapsed()));
        while let Some(landed) = flash.wait() {
            landed.result?;
            slots.push(landed.slot);
        }
    }
    println!("{:.0} reads a second", id as f64 / start.elapsed().as_secs_f64());
    Ok(())
}
