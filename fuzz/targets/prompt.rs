//! An entry of the prompt cache, under checksums that match, through to a reply that starts from it.
//!
//! An input's first byte chooses the engine. The rest is a file as it stands if it starts with the
//! magic, and otherwise what the file's blocks hold.

#![no_main]

use std::{fs, path::PathBuf, sync::LazyLock};

use bevy_ganglion::prelude::*;
use ganglion_fuzz::*;
use ganglion_model::Checksum;

/// The magic and the version.
const START: &[u8] = b"GNGLPRMT\x01\0\0\0";

/// One with only attention, one with states and one with a window. Each has the entry that it wrote,
/// and that one's path.
static ENGINES: LazyLock<[(Engine, Vec<u8>, PathBuf); 3]> = LazyLock::new(|| {
    ["qwen2", "lfm2", "gemma3"].map(|family| {
        let folder = scratch(family);
        let builder = || {
            builder(asset(&format!("families/{family}.gguf"))).context(512).prompt_cache(&folder)
        };
        _ = fs::remove_dir_all(&folder);
        builder().build().unwrap().ask(request()).unwrap();
        let path = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
        (builder().prompt_cache_size(Bytes(0)).build().unwrap(), read(&path), path)
    })
});

libfuzzer_sys::fuzz_target!(init: sow(seeds(), run), |input: &[u8]| drop(run(input)));

fn request() -> Request {
    Request::tokens([5, 6, 7].repeat(24)).sampling(Sampling::greedy()).max_tokens(2)
}

fn run(input: &[u8]) -> Outcome {
    let [choice, rest @ ..] = input else { return Ok(()) };
    let (engine, _, path) = &ENGINES[usize::from(*choice) % ENGINES.len()];
    fs::write(path, if rest.starts_with(&START[..8]) { rest.to_vec() } else { sealed(rest) })?;
    // This takes the last one's place in memory.
    generate(engine)?;
    match engine.ask(request())?.usage.reused_tokens() {
        0 => Err("the entry was passed over".into()),
        _ => Ok(()),
    }
}

fn sealed(contents: &[u8]) -> Vec<u8> {
    let (mut file, mut sum) = (START.to_vec(), Checksum::default());
    for block in contents.chunks(1 << 16) {
        sum.update(block);
        let (len, sum) = (block.len() as u32, sum.clone().finish());
        file.extend([&len.to_le_bytes(), block, &sum.to_le_bytes()].concat());
    }
    file
}

fn unsealed(file: &[u8]) -> Vec<u8> {
    let (mut rest, mut contents) = (&file[START.len()..], Vec::new());
    while let Some((len, after)) = rest.split_first_chunk() {
        let (block, after) = after.split_at(u32::from_le_bytes(*len) as usize);
        contents.extend(block);
        rest = &after[4..];
    }
    contents
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let both = |(choice, (_, file, _)): (u8, &(_, Vec<u8>, _))| {
        [file.clone(), unsealed(file)].map(|it| [vec![choice], it].concat())
    };
    (0..).zip(&*ENGINES).flat_map(both)
}
