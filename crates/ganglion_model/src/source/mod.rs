//! A source is anything that the user can name as a model: a Hub id, `ollama:NAME`, a folder, a GGUF file or a pack.
//!
//! Sources are read lazily. Opening one only determines its kind, computing its manifest reads the settings
//! and the tensor headers, and only conversion reads weights.

pub(crate) mod allowance;
pub(crate) mod blob;
pub(crate) mod checkpoint;
mod fp8;
pub(crate) mod gguf;
pub(crate) mod json;
mod mxfp4;
pub(crate) mod original;
mod predictors;
pub(crate) mod safetensors;
pub(crate) mod scales;
mod shard_names;
pub(crate) mod sniff;
mod tensors;
pub(crate) mod text;

use std::{
    fmt, io,
    path::{Path, PathBuf},
};

use blob::{Blob, LocalFile, LocalFolder};
use original::{Location, Original};
use sniff::FileKind;

use crate::{
    Conversion, Error, FoundModel, HubSettings, Manifest, Output, Pack, ParseLimit, Quant, Result,
    TextFiles, check_distinct, convert,
    hub::{HubName, Repository},
    pack::parts,
};

/// A model, in any form that is or can become a pack.
pub struct Source {
    name: String,
    parse_limit: ParseLimit,
    pub(crate) kind: Kind,
    found: Option<FoundModel>,
    /// The hub id that `found` stands in for. The cache may have a download of it.
    repository: Option<Repository>,
}

pub(crate) enum Kind {
    Pack(PathBuf),
    Original(Box<Original>),
}

impl Source {
    /// Determines what kind of source `model` is, without using the network. A local path takes precedence
    /// over a Hub id. An id may include a revision and the tag of a GGUF file: `owner/name@main:Q4_K_M`.
    ///
    /// If [another tool](crate::Tool) has downloaded the GGUF file for a Hub id, that copy is used.
    /// `ollama:NAME` refers to a model that Ollama has downloaded.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(model, HubSettings::from_env())
    }

    /// Like [`open`](Self::open), but with explicit Hub settings instead of the environment's.
    pub fn open_with(model: impl AsRef<Path>, hub: HubSettings) -> Result<Self> {
        let name = model.as_ref().display().to_string();
        let path = &*parts::resolve(model.as_ref());
        let location = match path.metadata() {
            Ok(metadata) if metadata.is_dir() => Location::Folder(LocalFolder::new(path), None),
            Ok(_) => match sniff::identify(&name, &LocalFile::open(path)?.head()?)? {
                FileKind::Pack => return Ok(Self::new(name, Kind::Pack(path.to_owned()))),
                FileKind::Gguf => Location::Gguf(gguf::Parts::of(path)),
                FileKind::Safetensors => Location::Folder(
                    LocalFolder::new(path.parent().unwrap_or(path)),
                    path.file_name().map(|name| name.to_string_lossy().into_owned()),
                ),
            },
            Err(_) if let Some(found) = FoundModel::in_ollama(&name, &hub) => {
                return Ok(Self::of_found(found?, None));
            }
            Err(_) if let Some(id) = HubName::parse(&name) => {
                let (found, repository) = (FoundModel::on_hub(&id, &hub), Repository::new(id, hub));
                match found {
                    Some(found) => return Ok(Self::of_found(found, Some(repository))),
                    None => Location::Hub(repository),
                }
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                let advice =
                    "Check the path, or give a hub id such as owner/name or owner/name:Q4_K_M";
                return Err(Error::missing(name, advice));
            }
            Err(cause) => return Err(Error::io("open", name)(cause)),
        };
        Ok(Self::new(name, Kind::Original(Box::new(Original::new(location)))))
    }

    fn new(name: String, kind: Kind) -> Self {
        Self { name, parse_limit: ParseLimit::NONE, kind, found: None, repository: None }
    }

    fn of_found(found: FoundModel, repository: Option<Repository>) -> Self {
        let model = Original::new(Location::Gguf(gguf::Parts(found.files.clone())));
        let source = Self::new(found.model.clone(), Kind::Original(Box::new(model)));
        Self { found: Some(found), repository, ..source }
    }

    /// Limits the memory used to parse the model's files. A file that would exceed `limit` gives [`Error::OverBudget`].
    #[must_use]
    pub fn parse_within(mut self, limit: ParseLimit) -> Self {
        self.parse_limit = limit;
        if let Kind::Original(model) = &mut self.kind {
            model.parse_limit = limit;
        }
        self
    }

    /// The path or Hub id that the source was opened with. Once an id has been resolved to a GGUF file, on
    /// disk or on the Hub, it includes that file's name.
    pub fn name(&self) -> &str {
        match &self.kind {
            Kind::Original(model) if let Location::Hub(repository) = &model.location => {
                repository.name().as_str()
            }
            _ => &self.name,
        }
    }

    /// Whether it is a hub id. Converting it may download it, unless it was [`found`](Self::found).
    pub fn is_hub(&self) -> bool {
        self.repository().is_some()
    }

    pub(crate) fn repository(&self) -> Option<&Repository> {
        match &self.kind {
            Kind::Original(model) if let Location::Hub(repository) = &model.location => {
                Some(repository)
            }
            _ => self.repository.as_ref(),
        }
    }

    /// The GGUF file downloaded by another tool that the name resolved to, if any.
    pub fn found(&self) -> Option<&FoundModel> {
        self.found.as_ref()
    }

    /// The manifest that its pack will have, from metadata alone. The checksums are zero, unless
    /// the source is itself a pack.
    pub fn manifest(&self, quant: Option<Quant>) -> Result<Manifest> {
        match &self.kind {
            Kind::Pack(path) => Ok(self.open_pack(path, quant)?.manifest().clone()),
            Kind::Original(model) => convert::arrange(model.checkpoint()?, model.quant(quant)),
        }
    }

    /// Reads the tokenizer's files. This needs neither weights nor a supported architecture.
    pub fn text_files(&self) -> Result<TextFiles> {
        match &self.kind {
            Kind::Pack(path) => Pack::open(path)?.text_files(),
            Kind::Original(model) => model.text_files(&self.name),
        }
    }

    /// Whether it is a pack already.
    pub fn is_pack(&self) -> bool {
        matches!(self.kind, Kind::Pack(_))
    }

    /// The local files that the source is read from. Listing them takes little memory, and ignores the parse limit.
    pub fn files(&self) -> Vec<PathBuf> {
        match &self.kind {
            Kind::Pack(path) => vec![path.clone()],
            Kind::Original(model) => model.local_files(),
        }
    }

    /// The parts of its GGUF file, in order, if they are all on disk. This never uses the network.
    pub fn gguf_files(&self) -> Option<Vec<PathBuf>> {
        match &self.kind {
            Kind::Original(model) if let Location::Gguf(parts) = &model.location => {
                Some(parts.0.clone())
            }
            _ => None,
        }
    }

    /// Checks that a pack of this source can safely be written to `path` as `output`. A pack may overwrite itself.
    pub fn check_output(&self, output: Output, path: &Path) -> Result<()> {
        output.check(path, &if self.is_pack() { Vec::new() } else { self.files() })?;
        convert::partial::check_target(path)
    }

    /// Converts the source to a pack at `path`, which is replaced only once the pack is complete. A source
    /// that is already a pack is copied, and its parts are joined.
    pub fn convert(&self, path: impl AsRef<Path>, conversion: Conversion<'_>) -> Result<Pack> {
        let path = path.as_ref();
        match &self.kind {
            Kind::Pack(from) => {
                convert::copy(&self.open_pack(from, conversion.quant)?, path, conversion)
            }
            Kind::Original(model) => {
                check_distinct(path, &self.files())?;
                convert::partial::check_target(path)?;
                convert::convert(model, path, conversion, || None)
            }
        }
    }

    pub(crate) fn open_pack(&self, path: &Path, quant: Option<Quant>) -> Result<Pack> {
        let Some(quant) = quant else { return Pack::open_within(path, self.parse_limit) };
        Err(Error::unsupported(
            path.display(),
            format!("a pack cannot be converted to {quant}"),
            "Leave the quantization out, or start from the original model",
        ))
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.name).finish()
    }
}
