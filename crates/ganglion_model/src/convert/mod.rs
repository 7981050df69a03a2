//! Conversion lays the whole pack out from metadata, then reads the source once, in order, and
//! writes each piece to its place. It holds a few megabytes whatever the size of the model.
//!
//! 1. [`mod@arrange`] gives each weight a place, in the format that [`inventory`] chooses.
//! 2. [`stream`] has the [`pipeline`]'s workers take [`pieces`] from the [`reader`]. They write
//!    them as [`panels`], or leave them for [`staging`] to make bundles of.
//! 3. The [`writer`] adds the index, and the [`partial`] file gets its name. Until then the
//!    [`journal`] lets a download resume.
//!
//! The same parts make a pack of a program's weights in [`mod@assemble`], and of another pack in
//! [`reorder`] and [`predictors`].

mod arrange;
mod assemble;
mod cluster_width;
mod combiner;
mod encoder;
mod inventory;
pub(crate) mod journal;
mod latent;
mod panels;
pub(crate) mod partial;
mod pieces;
mod pipeline;
mod predictors;
mod reader;
mod reorder;
mod rewrite;
mod staging;
mod stream;
pub(crate) mod targets;
mod writer;

use std::{
    fs,
    io::Read,
    num::NonZero,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

pub(crate) use arrange::arrange;
pub use assemble::assemble;
use journal::Journal;
use partial::{Partial, WriteOrder};
use writer::PackWriter;

use crate::{Error, Manifest, Pack, Quant, Result, source::original::Original};

/// The maximum memory that a conversion adds to the process, including page cache.
pub const CONVERSION_BYTES: u64 = 20 << 20;

/// The progress of a conversion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// Bytes of the source's weights that have been converted.
    pub done: u64,
    /// Total bytes of the source's weights. Weights that need a second pass are counted again.
    pub total: u64,
}

/// How to convert a model.
pub struct Conversion<'a> {
    /// How to store floats. With `None`, a GGUF file keeps its formats and other sources get
    /// [`Quant::Q4KM`].
    pub quant: Option<Quant>,
    /// The maximum number of threads that quantize at once. The pack's bytes do not depend on it.
    pub threads: usize,
    /// Called on the converting thread. The first call reports zero, or the point that a download resumes
    /// from, and the last reports completion.
    pub progress: Option<&'a mut dyn FnMut(Progress)>,
    /// Set it to end the conversion with [`Error::Cancelled`].
    pub cancel: Option<&'a AtomicBool>,
}

impl Default for Conversion<'_> {
    fn default() -> Self {
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        Self { quant: None, threads, progress: None, cancel: None }
    }
}

impl Conversion<'_> {
    fn report(&mut self, done: u64, total: u64) -> Result<()> {
        if let Some(progress) = &mut self.progress {
            progress(Progress { done, total });
        }
        check_cancel(self.cancel)
    }
}

pub(crate) fn check_cancel(cancel: Option<&AtomicBool>) -> Result<()> {
    match cancel {
        Some(flag) if flag.load(Ordering::Relaxed) => Err(Error::Cancelled),
        _ => Ok(()),
    }
}

/// Converts `model` to `path`. After taking the file's lock it calls `made_meanwhile`, in case another
/// process has produced the pack in the meantime.
pub(crate) fn convert(
    model: &Original,
    path: &Path,
    conversion: Conversion,
    made_meanwhile: impl FnOnce() -> Option<Pack>,
) -> Result<Pack> {
    let checkpoint = model.checkpoint()?;
    let manifest = arrange(checkpoint, model.quant(conversion.quant))?;
    let file = Partial::create(path, || check_cancel(conversion.cancel))?;
    if let Some(pack) = made_meanwhile() {
        return Ok(pack);
    }

    let mut pack = PackWriter::new(&file, &manifest);
    let mut journal = Journal::new(&file, checkpoint, &manifest);
    let is_resumed = journal.resume(&mut pack);
    if !is_resumed {
        file.reserve(pack.end(), WriteOrder::Scattered)?;
        model.copy_text(&mut pack)?;
    }
    let written =
        stream::write_weights(checkpoint, &manifest.layout, &pack, &mut journal, conversion);
    // A hash does not say which bytes were wrong, so none can be kept.
    if let Err(Error::Damaged { .. }) = written {
        file.keep(false);
    }
    written?;
    pack.finish(manifest)?;
    if model.has_changed() {
        let problem = "it changed while it was being read";
        return Err(Error::unsupported(&checkpoint.name, problem, "Retry once it is complete"));
    }
    file.commit()?;
    // Data from an earlier process may have been corrupted since, for example by a power cut.
    let checked = |pack: Pack| if is_resumed { pack.verify().map(|()| pack) } else { Ok(pack) };
    Pack::open(path).and_then(checked).inspect_err(|error| {
        if matches!(error, Error::Damaged { .. }) {
            _ = fs::remove_file(path);
        }
    })
}

/// Makes the pack that `manifest` describes at `path`, with the text and weights that `fill` writes.
fn write_pack(
    path: &Path,
    manifest: Manifest,
    conversion: Conversion,
    fill: impl FnOnce(&Manifest, &mut PackWriter, Conversion) -> Result<()>,
) -> Result<Pack> {
    let file = Partial::create(path, || check_cancel(conversion.cancel))?;
    let mut pack = PackWriter::new(&file, &manifest);
    file.reserve(pack.end(), WriteOrder::Scattered)?;
    fill(&manifest, &mut pack, conversion)?;
    pack.finish(manifest)?;
    file.commit()?;
    Pack::open(path)
}

/// Copies a pack's bytes, and adds its panels' checksums if it lacks them.
pub(crate) fn copy(pack: &Pack, path: &Path, mut conversion: Conversion) -> Result<Pack> {
    let file = Partial::create(path, || check_cancel(conversion.cancel))?;
    let appendix = pack.missing_panel_checksums(|| check_cancel(conversion.cancel))?;
    let len = pack.header_with(appendix.as_ref()).pack_len;
    file.reserve(len, WriteOrder::Sequential)?;
    let (mut reader, mut buffer) = (pack.reader(appendix.as_ref()), vec![0; 1 << 20]);
    for offset in (0..len).step_by(buffer.len()) {
        conversion.report(offset, len)?;
        buffer.truncate((len - offset).min(buffer.len() as u64) as usize);
        reader.read_exact(&mut buffer).map_err(Error::io("read", pack.name()))?;
        file.write_at(&buffer, offset)?;
        file.flush_if_due()?;
    }
    conversion.report(len, len)?;
    file.commit()?;
    Pack::open(path)
}
