//! What an engine reads its weights from.

use std::{fmt::Debug, fs::File, path::Path};

use crate::{EXTENT_ALIGN, Manifest, Pack, Result};

/// A [`Pack`], or a [`GgufFile`](crate::GgufFile) in place.
pub trait ModelFile: Debug + Send + Sync {
    /// What the model computes, and where its weights lie.
    fn manifest(&self) -> &Manifest;

    /// What to call it in a message.
    fn name(&self) -> &str;

    /// Its path or that of one of its parts, unless it was given as an open file.
    fn path(&self) -> Option<&Path>;

    /// Ranges of files, each an offset and a length, to be laid end to end. There is at least one.
    fn windows(&self) -> Vec<(&File, u64, u64)>;

    /// Tells it from a file with other weights and an equal manifest. Checksums leave no need for that.
    fn identity(&self) -> u32 {
        0
    }

    /// The checksum of each panel of each table, if it has those.
    fn panel_checksums(&self) -> Result<Option<Vec<Vec<u32>>>> {
        Ok(None)
    }

    /// The size of all its windows.
    fn size(&self) -> u64 {
        self.windows().iter().map(|&(.., len)| len).sum()
    }

    /// Whether some window starts off a block boundary in its file, so that a direct read of an
    /// extent can take a block more.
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
