//! A GGUF file's header, through to its tokenizer, its conversion and a reply, which must be the
//! same in place.

#![no_main]

use ganglion_fuzz::*;
use ganglion_model::{Conversion, Source};

/// The size that weights fill a file to.
const FILE_BYTES: usize = 1 << 20;
/// An input under this size gets no weights, so that files also end inside their headers.
const SHORT_BYTES: usize = 1 << 10;

libfuzzer_sys::fuzz_target!(init: sow(seeds(), run), |input: &[u8]| drop(run(input)));

fn run(header: &[u8]) -> Outcome {
    let mut file = header.to_vec();
    if file.len() >= SHORT_BYTES {
        // A modest number in each kind of float.
        file.extend_from_slice(&vec![0x3c; FILE_BYTES.saturating_sub(file.len())]);
    }
    let path = write("input.gguf", &file);
    let source = Source::open(&path)?;
    let manifest = source.manifest(None)?;
    // An assistant only drafts for another model, so it can be converted but not run.
    let runs_alone = !manifest.architecture.is_assistant();
    if runs_alone {
        tokenize(&builder(&path).prepare()?)?;
    }
    if is_new(manifest) {
        let pack = scratch("output.pack");
        source.convert(&pack, Conversion { threads: 1, ..Conversion::default() })?;
        if !runs_alone {
            return Ok(());
        }
        // Such weights overflow in some models, which is no reason to refuse a seed.
        let [of_pack, in_place] = [pack, path].map(|model| builder(model).build());
        let (of_pack, in_place) = (generate(&of_pack?).ok(), generate(&in_place?).ok());
        assert_eq!(of_pack, in_place);
    }
    Ok(())
}

/// The header of each GGUF file in `assets/`, which ends soon after the last name of a tensor.
fn seeds() -> Vec<Vec<u8>> {
    let entries = ["", "families"].into_iter().flat_map(|it| asset(it).read_dir().unwrap());
    let paths = entries.map(|entry| entry.unwrap().path());
    let header = |file: Vec<u8>| {
        let last = file.windows(7).rposition(|it| it == b".weight" || it.ends_with(b".bias"));
        file[..last.unwrap() + 256].to_vec()
    };
    paths.filter(|path| path.extension() == Some("gguf".as_ref())).map(read).map(header).collect()
}
