//! The trait for files that an engine can read weights from.

use std::{fmt::Debug, fs::File, path::Path};

use crate::{EXTENT_ALIGN, Manifest, Pack, Result};

/// A [`Pack`], or a [`GgufFile`](crate::GgufFile) in place.
pub trait ModelFile: Debug + Send + Sync {
    /// What the model computes, and where its weights lie.
    fn manifest(&self) -> &Manifest;

    /// The name to use in messages.
    fn name(&self) -> &str;

    /// Its path or that of one of its parts, unless it was given as an open file.
    fn path(&self) -> Option<&Path>;

    /// The byte ranges that make up the model when concatenated, as (file, offset, length). There is at least one.
    fn windows(&self) -> Vec<(&File, u64, u64)>;

    /// A value that distinguishes this file from one with an equal manifest but different weights. A pack
    /// does not need one, because its manifest includes checksums.
    fn identity(&self) -> u32 {
        0
    }

    /// The checksum of each panel of each table, if the file stores them.
    fn panel_checksums(&self) -> Result<Option<Vec<Vec<u32>>>> {
        Ok(None)
    }

    /// The total size of its [windows](Self::windows) in bytes.
    fn size(&self) -> u64 {
        self.windows().iter().map(|&(.., len)| len).sum()
    }

    /// Whether any window starts off a block boundary in its file. Reading an extent with direct I/O can then
    /// take one extra block.
    fn is_skewed(&self) -> bool {
        self.windows().iter().any(|(_, offset, _)| !offset.is_multiple_of(EXTENT_ALIGN))
    }
}

impl ModelFile for Pack {
    fn manifest(&self) -> &Manifest {
        self.manifest()
    }

    fn name(&self) -> &str {
        self.name()
    }

    fn path(&self) -> Option<&Path> {
        self.path()
    }

    fn windows(&self) -> Vec<(&File, u64, u64)> {
        self.windows().collect()
    }

    fn panel_checksums(&self) -> Result<Option<Vec<Vec<u32>>>> {
        self.panel_checksums()
    }
}
