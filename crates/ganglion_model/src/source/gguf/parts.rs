//! The files of a model that was split, which are known by their names.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    Result,
    source::blob::{Blob, LocalFile},
};

/// A name such as `model-00002-of-00003.gguf`.
pub(crate) struct Split<'a> {
    pub stem: &'a str,
    /// Counted from 1.
    pub number: u16,
    count: u16,
}

impl<'a> Split<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let parse = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5);
        let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = start.rsplit_once('-')?;
        let split = Self { stem, number: parse(number)?, count: parse(count)? };
        (1..=split.count).contains(&split.number).then_some(split)
    }

    /// The names of all the parts.
    pub fn names(&self) -> impl Iterator<Item = String> {
        let Self { stem, count, .. } = *self;
        (1..=count).map(move |number| format!("{stem}-{number:05}-of-{count:05}.gguf"))
    }
}

/// A model's files on disk, in order. There is at least one.
pub(crate) struct Parts(pub Vec<PathBuf>);

impl Parts {
    /// `path` alone, unless it is named as a part.
    pub fn of(path: &Path) -> Self {
        Self(match path.file_name().and_then(|name| Split::of(name.to_str()?)) {
            Some(split) => split.names().map(|name| path.with_file_name(name)).collect(),
            None => vec![path.to_owned()],
        })
    }

    pub fn first(&self) -> &Path {
        &self.0[0]
    }

    pub fn open(&self) -> Result<Vec<Arc<dyn Blob>>> {
        self.0.iter().map(|path| Ok(Arc::new(LocalFile::open(path)?) as _)).collect()
    }
}
