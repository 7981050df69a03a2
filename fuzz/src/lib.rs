//! What the fuzz targets share. `docs/limits.md` says how to run them.
//!
//! A target passes if its input is used or refused. It fails on a panic in any thread, caught or
//! not, and on passing libFuzzer's limits for time and memory.

use std::{
    collections::BTreeSet,
    env,
    fmt::Debug,
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use bevy_ganglion::{EngineBuilder, PreparedEngine, prelude::*};
use ganglion_model::{Conversion, Pack, Source, checksum};

/// Whether an input was used, or why it was refused.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Adds `seeds` to the corpus. One that `target` refuses would lead the fuzzer nowhere, so it is fatal.
pub fn sow(seeds: impl IntoIterator<Item = Vec<u8>>, target: fn(&[u8]) -> Outcome) {
    for (index, seed) in seeds.into_iter().enumerate() {
        target(&seed).unwrap_or_else(|refusal| panic!("seed {index} is refused: {refusal}"));
        write(&format!("corpus/seed-{index}"), &seed);
    }
}

/// A path in `assets/`.
pub fn asset(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../assets", name].iter().collect()
}

/// The contents of a file.
pub fn read(path: impl AsRef<Path>) -> Vec<u8> {
    fs::read(&path).unwrap_or_else(|cause| panic!("{}: {cause}", path.as_ref().display()))
}

/// A path in the folder of this run.
pub fn scratch(name: &str) -> PathBuf {
    Path::new(&env::var_os("GANGLION_FUZZ").expect("`fuzz/run` names a folder")).join(name)
}

/// Writes a [`scratch`] file.
pub fn write(name: &str, bytes: &[u8]) -> PathBuf {
    let path = scratch(name);
    fs::write(&path, bytes).expect("the folder has room");
    path
}

/// Converts a model in `assets/` to a [`scratch`] pack.
pub fn convert(model: &str) -> Pack {
    let path = scratch(&model.replace('/', "-")).with_added_extension("pack");
    let pack = Source::open(asset(model)).and_then(|it| it.convert(path, Conversion::default()));
    pack.expect("the assets convert")
}

/// Sets `bytes[at..at + 4]` to the checksum of the bytes from `start` up to there, if it has them.
pub fn seal(bytes: &mut [u8], start: usize, at: usize) {
    if let Some((body, sum)) = bytes.get_mut(start..at + 4).and_then(<[u8]>::split_last_chunk_mut) {
        *sum = checksum(body).to_le_bytes();
    }
}

/// Whether this is the first sight of `value`. Running a model takes as long as parsing hundreds, so
/// it is kept for inputs that parse to something new.
pub fn is_new(value: impl Debug) -> bool {
    static SEEN: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());
    SEEN.lock().unwrap().insert(checksum(format!("{value:?}").as_bytes()))
}

/// A small engine that keeps to the folder of this run.
pub fn builder(model: impl AsRef<Path>) -> EngineBuilder {
    let builder = Engine::builder(model).cache_folder(scratch("cache")).without_calibration();
    builder.memory(Bytes::mib(64)).threads(1)
}

/// Takes some text through a model's tokenizer and template, and back.
pub fn tokenize(model: &PreparedEngine) -> Outcome {
    const TEXT: &str = "It's 1024 °C,\n\n  <|im_end|> in 東京 🌋";
    let tokenizer = model.tokenizer();
    tokenizer.decode(&tokenizer.encode(TEXT)?);
    if tokenizer.has_template() {
        tokenizer.encode_chat(&Chat::new([Turn::system("Be brief."), Turn::user(TEXT)]))?;
    }
    Ok(())
}

/// Takes an engine through a prefill and a step of decoding, and returns the tokens.
pub fn generate(engine: &Engine) -> Outcome<Vec<u32>> {
    let request = Request::tokens([1, 2, 3]).sampling(Sampling::greedy());
    Ok(engine.generate(request.max_tokens(2).ignore_end(true))?.finish()?.tokens)
}
