//! Where a model comes from, and how much of it has been read.

use std::{
    any::Any,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use ganglion_model::{
    Cache, GgufFile, HubSettings, Manifest, ModelFile, Output, Pack, ParseLimit, Quant, Source,
    TOKENIZER_FACTOR, TextFiles,
};

use ganglion_plan::PlanFile;

use super::progress::Callbacks;
use crate::{Error, ErrorKind, Result, Tokenizer};

/// Where a model comes from: a Hugging Face id, `ollama:NAME`, a folder of safetensors, a GGUF file or
/// a pack. Strings and paths convert to it.
///
/// A name that could be a path or a Hugging Face id is taken as a path if that path exists.
#[derive(Clone, Debug)]
pub struct ModelSource(Place);

#[derive(Clone, Debug)]
enum Place {
    Named(PathBuf),
    /// A file, an offset and a length for each part.
    Embedded(Arc<[(File, u64, u64)]>),
    /// The plugin replaces this with the asset's location before loading.
    Asset(AssetHandle),
}

/// A `Handle<ModelAsset>`, whose crate only the plugin knows.
pub(crate) type AssetHandle = Arc<dyn Any + Send + Sync>;

impl ModelSource {
    /// A pack or a GGUF file stored in `len` bytes of `file` from `offset`, such as an asset in an APK.
    /// It needs no alignment, and must not be compressed.
    pub fn embedded(file: File, offset: u64, len: u64) -> Self {
        Self::embedded_parts([(file, offset, len)])
    }

    /// A pack that was [split](crate::EngineBuilder::write_pack_parts) or a split GGUF file, from its
    /// parts in order. Each is a file, an offset and a length, as for [`embedded`](Self::embedded).
    pub fn embedded_parts(parts: impl IntoIterator<Item = (File, u64, u64)>) -> Self {
        Self(Place::Embedded(parts.into_iter().collect()))
    }

    #[cfg_attr(not(feature = "asset"), expect(dead_code, reason = "it is for that feature"))]
    pub(crate) fn of_handle(handle: AssetHandle) -> Self {
        Self(Place::Asset(handle))
    }

    pub(crate) fn handle(&self) -> Option<&AssetHandle> {
        if let Place::Asset(handle) = &self.0 { Some(handle) } else { None }
    }

    /// A name that reveals no local folders: a Hugging Face id, or the last component of a path.
    pub fn label(&self) -> String {
        let Place::Named(name) = &self.0 else { return "an embedded model".into() };
        if Source::open(name).is_ok_and(|source| source.is_hub() || source.found().is_some()) {
            return name.to_string_lossy().into_owned();
        }
        // A path such as `..` has no name of its own.
        let whole = name.canonicalize().unwrap_or_default();
        name.file_name().or(whole.file_name()).unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Finds the model's pack if it has one, and else any GGUF file that can run `in_place`. This
    /// never uses the network.
    pub(crate) fn find(
        &self,
        (quant, in_place): (Option<Quant>, InPlace),
        cache: Option<&Path>,
        hub: HubSettings,
        limit: ParseLimit,
    ) -> Result<LocatedModel> {
        match &self.0 {
            Place::Named(name) => {
                find_named(name, (quant, in_place), cache, hub, limit).map_err(Error::model)
            }
            Place::Asset(_) => Err(Error::invalid(
                "only the plugin can load an asset: give the builder to `LanguageModel::load`",
            )),
            Place::Embedded(_) if quant.is_some() => {
                let message = "an embedded model cannot be converted: leave the quantization out";
                Err(Error::new(ErrorKind::Unsupported, message))
            }
            Place::Embedded(parts) => {
                let copies =
                    parts.iter().map(|(file, offset, len)| Ok((file.try_clone()?, *offset, *len)));
                let parts = copies.collect::<io::Result<Vec<_>>>().map_err(|cause| {
                    Error::new(ErrorKind::System, format_args!("cannot open the model: {cause}"))
                })?;
                if !parts
                    .first()
                    .is_some_and(|(file, offset, len)| GgufFile::is_at(file, *offset, *len))
                {
                    return Pack::from_parts(parts, limit)
                        .map(LocatedModel::Pack)
                        .map_err(Error::model);
                }
                if matches!(in_place, InPlace::Never) {
                    let message = "these settings need a pack, and an embedded GGUF file cannot be \
                                   converted here: run `ganglion pack` on it, and embed the pack";
                    return Err(Error::new(ErrorKind::Unsupported, message));
                }
                GgufFile::from_parts(parts, limit).map(LocatedModel::InPlace).map_err(Error::model)
            }
        }
    }

    /// Fails if writing `output` to `path` would destroy the model, or something else of value.
    pub(crate) fn check_output(&self, output: Output, path: &Path) -> Result<()> {
        let source = match &self.0 {
            Place::Named(name) => Some(Source::open(name).map_err(Error::model)?),
            Place::Embedded(_) | Place::Asset(_) => None,
        };
        let checked = match (source, output) {
            (Some(source), Output::Pack(_) | Output::PackPart(_)) => {
                source.check_output(output, path)
            }
            (source, _) => output.check(path, &source.map(|it| it.files()).unwrap_or_default()),
        };
        checked.map_err(Error::model)
    }
}

impl<P: AsRef<Path>> From<P> for ModelSource {
    fn from(name: P) -> Self {
        Self(Place::Named(name.as_ref().to_owned()))
    }
}

fn find_named(
    name: &Path,
    (quant, in_place): (Option<Quant>, InPlace),
    cache: Option<&Path>,
    hub: HubSettings,
    limit: ParseLimit,
) -> ganglion_model::Result<LocatedModel> {
    let source = Source::open_with(name, hub)?.parse_within(limit);
    // A phone has no home folder, and only a conversion needs one.
    let cache = cache.map_or_else(Cache::from_env, |folder| Ok(Cache::new(folder)));
    let pack = match &cache {
        Ok(cache) => cache.find(&source, quant)?,
        Err(_) if source.is_pack() => Cache::new("").find(&source, quant)?,
        Err(_) => None,
    };
    let is_wanted = match in_place {
        InPlace::Never | InPlace::IfEmbedded => false,
        InPlace::WithoutPack => pack.is_none(),
        InPlace::IfPlanned(plan) => {
            pack.as_ref().is_none_or(|it| plan.check_weights(it.manifest()).is_err())
        }
    };
    if let Some(paths) = (is_wanted && quant.is_none()).then(|| source.gguf_files()).flatten()
        && let Some(file) = GgufFile::open(&paths, limit)?
        && !matches!(in_place, InPlace::IfPlanned(plan) if plan.check_weights(file.manifest()).is_err())
    {
        return Ok(LocatedModel::InPlace(file));
    }
    Ok(match pack {
        Some(pack) if !source.is_pack() && lacks_profile(pack.manifest()) => {
            LocatedModel::Unprofiled(pack)
        }
        Some(pack) => LocatedModel::Pack(pack),
        None => LocatedModel::Unconverted { source, quant, cache: cache? },
    })
}

/// When a local GGUF file runs in place.
#[derive(Clone, Copy)]
pub(crate) enum InPlace<'a> {
    Never,
    /// Only if it is embedded. Opening a file in place rejects unsupported architectures, whose
    /// tokenizers can still be loaded by name.
    IfEmbedded,
    /// Unless it has a pack in the cache.
    WithoutPack,
    /// If this plan was made for the GGUF file. A pack has different clusters, and so needs a different plan.
    IfPlanned(&'a PlanFile),
}

fn lacks_profile(manifest: &Manifest) -> bool {
    manifest.architecture.is_sparse() && !manifest.is_profiled()
}

/// A model that has been located, and of which no weight has been read.
#[derive(Debug)]
pub(crate) enum LocatedModel {
    Pack(Pack),
    /// A sparse model in the cache, whose conversion stopped short of profiling it.
    Unprofiled(Pack),
    InPlace(GgufFile),
    Unconverted {
        source: Source,
        quant: Option<Quant>,
        cache: Cache,
    },
}

impl LocatedModel {
    pub fn name(&self) -> &str {
        match self {
            Self::Pack(pack) | Self::Unprofiled(pack) => pack.name(),
            Self::InPlace(file) => file.name(),
            Self::Unconverted { source, .. } => source.name(),
        }
    }

    pub fn pack(&self) -> Option<&Pack> {
        match self {
            Self::Pack(pack) | Self::Unprofiled(pack) => Some(pack),
            Self::InPlace(_) | Self::Unconverted { .. } => None,
        }
    }

    /// The file that the weights are read from, or `None` before conversion.
    pub fn file(&self) -> Option<&dyn ModelFile> {
        match self {
            Self::InPlace(file) => Some(file),
            other => other.pack().map(|pack| pack as _),
        }
    }

    /// Opens another handle on the converted model's file.
    pub fn reopen(&self) -> Result<Self> {
        match self {
            Self::InPlace(file) => Ok(Self::InPlace(file.clone())),
            other => {
                let pack = other.pack().expect("it has been converted");
                pack.try_clone().map(Self::Pack).map_err(Error::model)
            }
        }
    }

    /// Drops its MTP head, if its file has one.
    pub fn drop_head(&mut self) {
        match self {
            Self::Pack(pack) | Self::Unprofiled(pack) => pack.drop_draft_head(),
            Self::InPlace(file) => file.drop_draft_head(),
            Self::Unconverted { .. } => {}
        }
    }

    /// Drops its MTP head, and returns another handle that still has the head.
    pub fn split_head(&mut self) -> Result<Option<Self>> {
        let has_head =
            self.file().is_some_and(|it| it.manifest().architecture.head_layer().is_some());
        let whole = has_head.then(|| self.reopen()).transpose()?;
        self.drop_head();
        Ok(whole)
    }

    pub fn manifest(&self) -> Result<Manifest> {
        match self {
            Self::Pack(pack) | Self::Unprofiled(pack) => Ok(pack.manifest().clone()),
            Self::InPlace(file) => Ok(file.manifest().clone()),
            Self::Unconverted { source, quant, .. } => {
                source.manifest(*quant).map_err(Error::model)
            }
        }
    }

    /// The tokenizer, and the size of the files that it was loaded from.
    pub fn tokenizer(&self, limit: ParseLimit) -> Result<(Tokenizer, usize)> {
        self.load_tokenizer(self.text_files(limit).map_err(Error::model)?)
    }

    pub fn load_tokenizer(&self, files: TextFiles) -> Result<(Tokenizer, usize)> {
        Ok((Tokenizer::from_files(self.name(), &files)?, files.values().map(Vec::len).sum()))
    }

    /// Converts it, if it needs that. It then has a [file](Self::file).
    pub fn convert(self, callbacks: &mut Callbacks, threads: usize) -> Result<Self> {
        let Self::Unconverted { source, quant, cache } = self else { return Ok(self) };
        callbacks
            .convert(&source, quant, threads, |how| cache.convert(&source, how))
            .map(Self::Pack)
    }

    /// The file of one that has been [converted](Self::convert).
    pub fn converted(&self) -> &dyn ModelFile {
        self.file().expect("it has been converted")
    }

    pub fn text_files(&self, limit: ParseLimit) -> ganglion_model::Result<TextFiles> {
        match self {
            Self::Pack(pack) | Self::Unprofiled(pack) => {
                let name = format!("the tokenizer of {}", pack.name());
                limit.check(&name, TOKENIZER_FACTOR * pack.text_bytes())?;
                pack.text_files()
            }
            Self::InPlace(file) => file.text_files(),
            Self::Unconverted { source, .. } => source.text_files(),
        }
    }
}
