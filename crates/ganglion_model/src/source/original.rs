//! A model as its publisher made it, before it is a pack.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use ganglion_flash::FileStamp;

use super::{
    allowance::{Allowance, ParseLimit},
    blob::{LocalFile, LocalFolder, TextSink},
    checkpoint::Checkpoint,
    gguf,
    safetensors::{self, Shards},
    text::collect_text,
};
use crate::{Quant, Result, TextFiles, hub::Repository};

pub(crate) struct Original {
    pub location: Location,
    /// The most memory that parsing its files may take.
    pub parse_limit: ParseLimit,
    /// The checkpoint, and the files' stamp from before it was read.
    read: OnceLock<(Checkpoint, String)>,
}

pub(crate) enum Location {
    Gguf(gguf::Parts),
    /// A folder, and the safetensors file in it if one was named.
    Folder(LocalFolder, Option<String>),
    Hub(Repository),
}

impl Original {
    pub fn new(location: Location) -> Self {
        Self { location, parse_limit: ParseLimit::NONE, read: OnceLock::new() }
    }

    /// What a request for `quant` comes to. `None` keeps every tensor as it is.
    pub fn quant(&self, quant: Option<Quant>) -> Option<Quant> {
        match &self.location {
            Location::Gguf(_) => quant,
            Location::Hub(repository) => repository.quant(quant),
            Location::Folder(..) => quant.or(Some(Quant::Q4KM)),
        }
    }

    pub fn checkpoint(&self) -> Result<&Checkpoint> {
        if let Some((checkpoint, _)) = self.read.get() {
            return Ok(checkpoint);
        }
        let (stamp, allowance) = (self.stamp(), &self.allowance());
        let checkpoint = match &self.location {
            Location::Gguf(parts) => gguf::read(parts.open()?, allowance)?,
            Location::Folder(folder, chosen) => {
                safetensors::read(folder, chosen.as_deref(), allowance)?
            }
            Location::Hub(repository) => {
                let model = repository.model()?;
                match model.gguf_parts().collect::<Result<Vec<_>>>()? {
                    parts if parts.is_empty() => {
                        safetensors::read(&*model.folder, None, allowance)?
                    }
                    parts => gguf::read(parts, allowance)?,
                }
            }
        };
        Ok(&self.read.get_or_init(|| (checkpoint, stamp)).0)
    }

    pub fn copy_text(&self, sink: &mut dyn TextSink) -> Result<()> {
        match &self.location {
            Location::Gguf(parts) => {
                gguf::copy_text(&LocalFile::open(parts.first())?, sink, &self.allowance())
            }
            Location::Folder(folder, _) => safetensors::copy_text(folder, sink),
            Location::Hub(repository) => {
                let model = repository.model()?;
                match model.gguf_parts().next() {
                    Some(first) => gguf::copy_text(&*first?, sink, &self.allowance()),
                    None => safetensors::copy_text(&*model.folder, sink),
                }
            }
        }
    }

    /// Errors call the model `name`.
    pub fn text_files(&self, name: &str) -> Result<TextFiles> {
        collect_text(name, self.parse_limit, |sink| self.copy_text(sink))
    }

    fn allowance(&self) -> Allowance {
        Allowance::new(self.parse_limit)
    }

    /// Whether its files differ from those that [`checkpoint`](Self::checkpoint) read.
    pub fn has_changed(&self) -> bool {
        self.read.get().is_some_and(|(_, stamp)| *stamp != self.stamp())
    }

    /// Changes whenever one of its files on disk is written to, replaced, added or removed.
    pub fn stamp(&self) -> String {
        let describe = |path: &Path| {
            // Opening a pipe would wait for its writer.
            let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
            Some(format!("{} {}\n", path.file_name()?.display(), FileStamp::of(&file).ok()?))
        };
        self.local_files().iter().filter_map(|path| describe(path)).collect()
    }

    /// The files on disk that it is read from. A model on the hub has none.
    pub fn local_files(&self) -> Vec<PathBuf> {
        match &self.location {
            Location::Gguf(parts) => parts.0.clone(),
            Location::Folder(folder, chosen) => {
                let shards = Shards::list(folder, chosen.as_deref());
                let shards = shards.iter().map(String::as_str);
                let others = safetensors::text_files(folder);
                let others =
                    others.iter().copied().chain([safetensors::INDEX, safetensors::ADAPTER]);
                shards.chain(others).map(|file| folder.path.join(file)).collect()
            }
            Location::Hub(_) => Vec::new(),
        }
    }
}
