//! Writing a model's pack to a path of the user's choice.

use std::{
    fs,
    path::{Path, PathBuf},
};

use ganglion_model::{Output, Pack, Source, TOKENIZER_FACTOR};

use crate::{
    Bytes, EngineBuilder, Error, ErrorKind, Result,
    engine::builder::{Calibration, demand::check_conversion, resolve, source::LocatedModel},
    lab::Profiler,
};

impl EngineBuilder {
    /// Converts the model to a pack at `path`, and returns the pack's size.
    ///
    /// The file is replaced atomically. An existing model file is overwritten only if it is a pack of
    /// the same architecture.
    ///
    /// A sparse model is also [profiled](Self::calibration), which needs a budget that can run the
    /// model, and disk space for a second copy.
    ///
    /// # Errors
    ///
    /// As [`prepare`](Self::prepare), or if the pack cannot be written.
    pub fn write_pack(mut self, path: impl AsRef<Path>) -> Result<Bytes> {
        let (path, threads) = (path.as_ref(), self.threads);
        let (model, profiler) = self.find_to_convert(&[path.to_owned()], false)?;
        let (name, callbacks) = (model.name().to_owned(), &mut self.callbacks);
        let pack = match (model, profiler) {
            (LocatedModel::Unconverted { source, quant, .. }, None) => {
                callbacks.convert(&source, quant, threads, |how| source.convert(path, how))?
            }
            (LocatedModel::Unconverted { source, quant, .. }, Some(profiler)) => {
                let unsorted = Scratch::new(path, |scratch| {
                    callbacks.convert(&source, quant, threads, |how| source.convert(scratch, how))
                })?;
                profiler.run(&name, &unsorted.pack, path, callbacks)?
            }
            (LocatedModel::InPlace(_), _) => unreachable!("it was not looked for"),
            (LocatedModel::Pack(pack) | LocatedModel::Unprofiled(pack), Some(profiler)) => {
                profiler.run(&name, &pack, path, callbacks)?
            }
            (LocatedModel::Pack(pack) | LocatedModel::Unprofiled(pack), None) => {
                let embedded = || Error::new(ErrorKind::Unsupported, "it is a pack already");
                let copy = pack.path().ok_or_else(|| embedded().about(pack.name()))?;
                let source = Source::open(copy).map_err(Error::model)?;
                callbacks.convert(&source, None, threads, |how| source.convert(path, how))?
            }
        };
        Ok(Bytes(pack.len()))
    }

    /// Writes the model's pack in parts of at most `most` bytes, for a store that limits file sizes.
    ///
    /// The parts are `PATH.001`, `PATH.002` and so on. Returns their paths, any one of which opens the whole pack.
    ///
    /// A model that is not a pack is converted into the cache first.
    ///
    /// # Errors
    ///
    /// As [`write_pack`](Self::write_pack), or if there would be more than 9,999 parts.
    pub fn write_pack_parts(mut self, path: impl AsRef<Path>, most: Bytes) -> Result<Vec<PathBuf>> {
        let path = path.as_ref();
        let (model, profiler) = self.find_to_convert(&Pack::part_paths(path), true)?;
        let (name, callbacks) = (model.name().to_owned(), &mut self.callbacks);
        let model = model.convert(callbacks, self.threads)?;
        let pack = model.pack().expect("it has been converted");
        let sort = |it: Profiler| Scratch::new(path, |to| it.run(&name, pack, to, callbacks));
        let sorted = profiler.map(sort).transpose()?;
        sorted
            .as_ref()
            .map_or(pack, |sorted| &sorted.pack)
            .split(path, most.0)
            .map_err(Error::model)
    }

    /// Finds the model, and its profiler if it needs one. Makes every check on writing to `paths`
    /// before any work starts.
    fn find_to_convert(
        &mut self,
        paths: &[PathBuf],
        is_split: bool,
    ) -> Result<(LocatedModel, Option<Profiler>)> {
        self.in_place = false;
        let (budget, model) = (resolve(self.budget)?, self.find()?);
        let architecture = &model.manifest()?.architecture;
        let files = model.text_files(self.parse_limit());
        if let Err(ganglion_model::Error::OverBudget { needed, .. }) = files {
            // The conversion needs more than the parsing, so its figure is the one to give.
            check_conversion(budget, self.host_memory, (needed / TOKENIZER_FACTOR) as usize)?;
        }
        let (tokenizer, text_bytes) = model.load_tokenizer(files.map_err(Error::model)?)?;
        let is_wanted = !matches!(model, LocatedModel::Pack(_))
            || matches!(self.calibration, Calibration::Text(_));
        let profiler = match is_wanted {
            true => Profiler::new(&model, &tokenizer, budget, self)?,
            false => None,
        };
        check_conversion(budget, self.host_memory, text_bytes)?;
        let output = if is_split { Output::PackPart } else { Output::Pack }(architecture);
        paths.iter().try_for_each(|path| self.model.check_output(output, path))?;
        Ok((model, profiler))
    }
}

/// A pack that is only a step towards another.
struct Scratch {
    pack: Pack,
    /// Dropped after the pack has been closed.
    _name: Option<RemoveOnDrop>,
}

impl Scratch {
    /// Has `write` make one beside `path`, whose disk is the one that is meant to have room.
    fn new(path: &Path, write: impl FnOnce(&Path) -> Result<Pack>) -> Result<Self> {
        let path = path.with_added_extension("unsorted-by-ganglion");
        let pack = write(&path)?;
        // On Unix an open file outlives its name, so not even a process that is killed leaves it.
        Ok(Self { pack, _name: Some(RemoveOnDrop(path)).filter(|_| !cfg!(unix)) })
    }
}

struct RemoveOnDrop(PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}
