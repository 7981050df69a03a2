//! A pack's header, index and text files, under checksums that match, through to a reply.
//!
//! An input's first byte chooses a sound pack, its second a [`Section`], and the rest replaces that.

#![no_main]

use std::{ops::Range, sync::LazyLock};

use ganglion_fuzz::*;
use ganglion_model::{Pack, checksum};
use serde_json::{Value, json};

/// Without its checksum.
const HEADER_BYTES: usize = 40;

static PACKS: LazyLock<Vec<Sound>> = LazyLock::new(|| {
    let old = ["formats/version-1.pack", "formats/version-2.pack"].map(asset);
    let families = ["gemma4", "gptoss", "lfm2moe", "qwen4exp", "glm4moelite", "nemotronhmoe"]
        .map(|it| format!("families/{it}.gguf"));
    let models = families.iter().map(String::as_str).chain(["tiny-turbosparse-mixtral"]);
    let new = models.map(|model| convert(model).path().unwrap().to_owned());
    old.into_iter().chain(new).map(read).map(Sound::new).collect()
});

libfuzzer_sys::fuzz_target!(init: sow(seeds(), run), |input: &[u8]| drop(run(input)));

fn run(input: &[u8]) -> Outcome {
    let [pack, section, bytes @ ..] = input else { return Ok(()) };
    let sound = &PACKS[usize::from(*pack) % PACKS.len()];
    let sections = sound.sections();
    let path =
        write("input.pack", &sound.with(sections[usize::from(*section) % sections.len()], bytes));
    let pack = Pack::open(&path)?;
    let prepared = builder(&path).prepare()?;
    tokenize(&prepared)?;
    if is_new(pack.manifest()) {
        generate(&prepared.load()?)?;
        pack.verify()?;
    }
    Ok(())
}

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    PACKS.iter().zip(0..).flat_map(|(sound, pack)| {
        let sections = sound.sections().into_iter().zip(0..);
        sections.map(move |(it, section)| [&[pack, section], sound.bytes(it)].concat())
    })
}

#[derive(Clone, Copy)]
enum Section<'a> {
    Header,
    Index,
    Text(&'a str),
}

struct Sound {
    file: Vec<u8>,
    index_range: Range<usize>,
    index: Value,
}

impl Sound {
    fn new(file: Vec<u8>) -> Self {
        let [offset, len] =
            [16, 24].map(|at| u64::from_le_bytes(*file[at..].first_chunk().unwrap()) as usize);
        let index_range = offset..offset + len;
        Self {
            index: serde_json::from_slice(&file[index_range.clone()]).unwrap(),
            file,
            index_range,
        }
    }

    fn sections(&self) -> Vec<Section<'_>> {
        let texts = self.index["text_files"].as_object().unwrap().keys();
        [Section::Header, Section::Index]
            .into_iter()
            .chain(texts.map(|it| Section::Text(it)))
            .collect()
    }

    fn bytes(&self, section: Section) -> &[u8] {
        match section {
            Section::Header => &self.file[..HEADER_BYTES],
            Section::Index => &self.file[self.index_range.clone()],
            Section::Text(name) => {
                let field = |key| self.index["text_files"][name]["extent"][key].as_u64().unwrap();
                &self.file[field("offset") as usize..][..field("len") as usize]
            }
        }
    }

    /// The file with `bytes` in place of a section.
    fn with(&self, section: Section, bytes: &[u8]) -> Vec<u8> {
        let mut file = self.file.clone();
        match section {
            Section::Header => {
                file[..HEADER_BYTES].iter_mut().zip(bytes).for_each(|(a, b)| *a = *b);
            }
            Section::Index => append_index(&mut file, bytes),
            Section::Text(name) => {
                let (mut index, extent) =
                    (self.index.clone(), json!({"offset": file.len(), "len": bytes.len()}));
                index["text_files"][name] = json!({"extent": extent, "checksum": checksum(bytes)});
                file.extend_from_slice(bytes);
                append_index(&mut file, index.to_string().as_bytes());
            }
        }
        seal(&mut file, 0, HEADER_BYTES);
        file
    }
}

fn append_index(file: &mut Vec<u8>, index: &[u8]) {
    let fields = [file.len(), index.len(), file.len() + index.len()];
    file[12..16].copy_from_slice(&checksum(index).to_le_bytes());
    file[16..HEADER_BYTES]
        .copy_from_slice(fields.map(|it| (it as u64).to_le_bytes()).as_flattened());
    file.extend_from_slice(index);
}
