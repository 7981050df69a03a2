//! A recording, under checksums that match, or a route trace in CSV, through to a replay.

#![no_main]

use bevy_ganglion::prelude::*;
use ganglion_fuzz::*;
use ganglion_model::checksum;
use rawzip::ZipArchive;

libfuzzer_sys::fuzz_target!(init: sow(seeds(), run), |input: &[u8]| drop(run(input)));

fn run(input: &[u8]) -> Outcome {
    let mut file = input.to_vec();
    let sums = checksums(input).unwrap_or_default();
    for (claimed, true_sum) in sums.into_iter().filter(|(claimed, found)| claimed != found) {
        // It is in the directory, and again before or after the array.
        let places = input.windows(4).enumerate().filter(|(_, bytes)| *bytes == claimed);
        places.take(2).for_each(|(at, _)| file[at..at + 4].copy_from_slice(&true_sum));
    }
    let recording = Recording::open(write("input.npz", &file))?;
    let names: Vec<_> = Policy::names().collect();
    let choice = checksum(input) as usize;
    let policy = names[choice / 2 % names.len()].parse()?;
    let is_as_recorded = choice.is_multiple_of(2) && recording.has_cache_sizes();
    let cache = (!is_as_recorded).then(|| Bytes(recording.whole_cache().0 * 3 / 4));
    recording.replay(&policy, cache, &Device::default())?;
    Ok(())
}

/// The checksum that each member of an archive claims, and the one that it has.
fn checksums(file: &[u8]) -> Result<Vec<([u8; 4], [u8; 4])>, rawzip::Error> {
    let archive = ZipArchive::from_slice(file)?;
    let sums = archive.entries().map(|entry| {
        let entry = entry?;
        let data = archive.get_entry(entry.wayfinder())?.data();
        Ok((entry.crc32().to_le_bytes(), checksum(data).to_le_bytes()))
    });
    sums.collect()
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let run = scratch("seed.npz");
    let engine = builder(asset("families/mixtral.gguf")).record(&run).build().unwrap();
    generate(&engine).unwrap();
    engine.finish_recording().unwrap();
    let data = |name| asset("../crates/ganglion_trace/tests/data").join(name);
    [asset("formats/version-1.npz"), data("neurons.npz"), data("route.csv"), run]
        .into_iter()
        .map(read)
}
