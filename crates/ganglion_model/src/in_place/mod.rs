//! Runs a GGUF file in place, without converting it.
//!
//! The file gets the manifest of the pack that it would convert to, so the engine plans, caches and computes
//! as it would for that pack. Two things differ. A down matrix that spans several clusters is [`split`] into
//! strips of rows, since a file cannot be read by columns. And the [`FileMap`] says which [`runs`] of the
//! file's rows make up an extent, and rearranges them into panels after each read.

mod map;
mod runs;
mod split;

use std::{
    fs::File,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicBool},
};

use ganglion_flash::FileStamp;
pub use map::FileMap;

use crate::{
    Error, Manifest, ModelFile, ParseLimit, Result, TextFiles, checksum, convert,
    disk::{self, RangeReader},
    pack::bytes::Window,
    source::{
        allowance::Allowance,
        blob::{Blob, Stream},
        checkpoint::{Checkpoint, Start},
        gguf,
        sniff::{self, FileKind},
        text::collect_text,
    },
};

/// How much of the start of each tensor goes into the manifest's checksum.
const SAMPLE_BYTES: u64 = 256;
/// How many samples are asked for at once. Each holds some pages of the system's cache meanwhile.
const SAMPLES_AT_ONCE: usize = 128;

/// An open GGUF file, or the parts of one, whose header has been checked. Its weights have no
/// checksums, so it is trusted only for as long as its [stamps](FileMap::stamps) stay the same.
#[derive(Clone, Debug)]
pub struct GgufFile {
    parts: Vec<Arc<Window>>,
    path: Option<PathBuf>,
    manifest: Arc<Manifest>,
    parse_limit: ParseLimit,
}

impl GgufFile {
    /// Opens the parts at `paths`, which must not be empty. Returns `None` for a model that has to be
    /// converted because its neurons are read one by one.
    pub fn open(paths: &[PathBuf], parse_limit: ParseLimit) -> Result<Option<Self>> {
        let open = |path: &PathBuf| Window::open(path, "The model needs it: download it too");
        let parts = paths.iter().map(open).collect::<Result<_>>()?;
        Self::read(parts, paths.first().cloned(), parse_limit)
    }

    /// Whether the `len` bytes of `file` at `offset` start like a GGUF file.
    pub fn is_at(file: &File, offset: u64, len: u64) -> bool {
        let window =
            file.try_clone().ok().and_then(|it| Window::new(it, offset, len, "".into()).ok());
        let kind = window.and_then(|window| sniff::identify("", &window.head().ok()?).ok());
        matches!(kind, Some(FileKind::Gguf))
    }

    /// Opens a GGUF model that is embedded in other files. Each part is a file, an offset at any alignment
    /// and a length. There must be at least one part.
    pub fn from_parts(parts: Vec<(File, u64, u64)>, parse_limit: ParseLimit) -> Result<Self> {
        let window = |(file, offset, len)| {
            Window::new(file, offset, len, format!("the GGUF model at byte {offset} of its file"))
        };
        let parts = parts.into_iter().map(window).collect::<Result<Vec<_>>>()?;
        let name = parts[0].name.clone();
        Self::read(parts, None, parse_limit)?.ok_or_else(|| {
            let advice = "Embed the pack that `ganglion pack` makes of it";
            Error::unsupported(name, "a sparse model cannot run in place", advice)
        })
    }

    fn read(
        parts: Vec<Window>,
        path: Option<PathBuf>,
        parse_limit: ParseLimit,
    ) -> Result<Option<Self>> {
        // Taken before any byte is read, so that the stamps cover the header too.
        let stamp =
            |part: &Window| FileStamp::settled(&part.file).map_err(Error::io("open", &part.name));
        let stamps = parts.iter().map(stamp).collect::<Result<_>>()?;
        let parts: Vec<_> = parts.into_iter().map(Arc::new).collect();
        let blobs = parts.iter().map(|part| Arc::clone(part) as _).collect();
        let checkpoint = gguf::read(blobs, &Allowance::new(parse_limit))?;
        if !FileMap::suits(&checkpoint) {
            return Ok(None);
        }
        let mut manifest = convert::arrange(&checkpoint, None)?;
        split::split_experts(&mut manifest.layout);
        manifest.layout.fixed_checksum = sample(&checkpoint, &parts)?;
        manifest.layout.in_place =
            Some(Arc::new(FileMap::new(&checkpoint, &manifest.layout, stamps)));
        Ok(Some(Self { parts, path, manifest: Arc::new(manifest), parse_limit }))
    }

    /// Removes the multi-token prediction head: see [`Manifest::drop_draft_head`].
    pub fn drop_draft_head(&mut self) {
        Arc::make_mut(&mut self.manifest).drop_draft_head();
    }

    /// Reads the tokenizer's files.
    pub fn text_files(&self) -> Result<TextFiles> {
        let allowance = Allowance::new(self.parse_limit);
        collect_text(self.name(), self.parse_limit, |sink| {
            gguf::copy_text(&*self.parts[0], sink, &allowance)
        })
    }
}

impl ModelFile for GgufFile {
    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn name(&self) -> &str {
        &self.parts[0].name
    }

    fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    fn windows(&self) -> Vec<(&File, u64, u64)> {
        self.parts.iter().map(|part| (&part.file, part.offset, part.len)).collect()
    }

    /// A fine-tune may differ from its base only where no sample looks, but it is another file, or
    /// another window of one.
    fn identity(&self) -> u32 {
        let stamps = self.manifest.layout.in_place.iter().flat_map(|map| map.stamps());
        let line = |(part, stamp): (&Arc<Window>, _)| {
            // Two files that were written in one tick of the clock can have the same stamp.
            let file = cfg_select! {
                unix => part.file.metadata().ok().as_ref().map(std::os::unix::fs::MetadataExt::ino),
                _ => self.path.as_ref().and_then(|path| path.canonicalize().ok()),
            };
            format!("{file:?} {} {stamp}\n", part.offset)
        };
        checksum(self.parts.iter().zip(stamps).map(line).collect::<String>().as_bytes())
    }
}

/// A checksum of the first bytes of every tensor but a head's, which is the same for every copy of a file.
fn sample(checkpoint: &Checkpoint, parts: &[Arc<Window>]) -> Result<u32> {
    let depth = checkpoint.architecture.depth();
    let tensors = checkpoint.tensors.iter().filter(|(slot, _)| slot.layer < depth);
    let starts = tensors.filter_map(|(_, stored)| stored.starts.values().next());
    let mut starts: Vec<_> = starts.map(|&(Start { file, offset }, _)| (file, offset)).collect();
    starts.sort_unstable();
    let mut samples = Vec::new();
    for starts in starts.chunks(SAMPLES_AT_ONCE) {
        let ranges = starts.iter().map(|&(file, offset)| {
            let Window { file, offset: start, len, .. } = &*parts[file];
            (file, start + offset..start + (offset + SAMPLE_BYTES).min(*len))
        });
        let done = samples.len();
        samples.resize(done + starts.len() * SAMPLE_BYTES as usize, 0);
        disk::gather(ranges, &mut samples[done..]).map_err(Error::io("read", &checkpoint.name))?;
    }
    Ok(checksum(&samples))
}

impl Blob for Window {
    fn name(&self) -> &str {
        &self.name
    }

    fn len(&self) -> u64 {
        self.len
    }

    fn stream(&self, range: Range<u64>, _: Option<&AtomicBool>) -> Result<Stream<'_>> {
        Ok(Box::new(RangeReader::new(
            &self.file,
            self.offset + range.start..self.offset + range.end,
        )))
    }
}
