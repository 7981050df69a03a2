//! A saved conversation, under checksums that match, through to its next reply.
//!
//! An input is a file as it stands if it starts with the magic. Otherwise it is a version, which also
//! chooses the engine, then the JSON, a zero, and the KV cache.

#![no_main]

use std::sync::LazyLock;

use bevy_ganglion::prelude::*;
use ganglion_fuzz::*;
use ganglion_model::checksum;
use serde_json::json;

const MAGIC: &[u8] = b"GNGLCONV";
const HEADER_BYTES: usize = 24;
/// Without its checksum.
const CACHE_HEADER_BYTES: usize = 24;

/// Those that write versions 2 and 1.
static ENGINES: LazyLock<[Engine; 2]> = LazyLock::new(|| {
    let models = ["families/lfm2.gguf", "families/qwen2.gguf"];
    models.map(|model| builder(asset(model)).context(512).build().unwrap())
});

libfuzzer_sys::fuzz_target!(init: sow(seeds(), run), |input: &[u8]| drop(run(input)));

fn run(input: &[u8]) -> Outcome {
    let [version, sections @ ..] = input else { return Ok(()) };
    let file = if input.starts_with(MAGIC) { input.to_vec() } else { sealed(*version, sections) };
    let engine = &ENGINES[usize::from(version % 2)];
    let conversation = engine.restore(write("input.chat", &file))?.conversation;
    engine.generate(Request::conversation(&conversation).max_tokens(1))?.finish()?;
    Ok(())
}

fn sealed(version: u8, sections: &[u8]) -> Vec<u8> {
    let mut sections = sections.splitn(2, |&byte| byte == 0);
    let (json, mut cache) =
        (sections.next().unwrap(), sections.next().unwrap_or_default().to_vec());
    seal(&mut cache, 0, CACHE_HEADER_BYTES);
    let end = cache.len().saturating_sub(4);
    seal(&mut cache, CACHE_HEADER_BYTES + 4, end);
    let (sum, len) = (checksum(json).to_le_bytes(), (json.len() as u64).to_le_bytes());
    [MAGIC, &[version, 0, 0, 0], &sum, &len, json, &cache].concat()
}

fn unsealed(file: &[u8]) -> Vec<u8> {
    let len = u64::from_le_bytes(file[16..HEADER_BYTES].try_into().unwrap());
    let (json, cache) = file[HEADER_BYTES..].split_at(len as usize);
    [&[file[MAGIC.len()]], json, &[0], cache].concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let (fixture, path) = (read(asset("formats/version-1.chat")), scratch("seed.chat"));
    let mut seeds = vec![unsealed(&fixture), fixture];
    for engine in &*ENGINES {
        let conversation = Conversation::new([Turn::user("Hi")]).with_max_tokens(2);
        let conversation = conversation.with_stop("\n").with_variable("names", json!(["a", 1.5]));
        engine.reply(&conversation).unwrap().finish().unwrap();
        engine.save(&conversation, &path).unwrap();
        seeds.push(unsealed(&read(&path)));
    }
    seeds
}
