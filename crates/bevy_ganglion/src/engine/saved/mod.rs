//! A conversation in a file, as `docs/formats.md` lays it out.
//!
//! The messages cannot be recreated, so corruption in them is an error. The KV cache only saves time,
//! so if anything is wrong with it the conversation is restored without it.

mod cache;
mod messages;
mod serialized;

use std::{fs, io, path::Path};

use ganglion_flash::{Destination, Uncached};
use ganglion_model::Output;

use crate::{Conversation, Engine, Error, ErrorKind, Result};
use messages::Version;

/// A conversation that [`Engine::restore`] has read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Restored {
    /// Its messages and its settings.
    pub conversation: Conversation,
    /// Whether its KV cache was restored.
    pub cache: RestoredCache,
}

/// Whether a saved KV cache was restored, and if not, why.
///
/// Unless it was [`Loaded`](Self::Loaded), the next reply starts with a prefill. The reply's text is
/// the same either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RestoredCache {
    /// The KV cache was loaded into memory.
    #[non_exhaustive]
    Loaded {
        /// How many tokens it holds.
        tokens: usize,
    },
    /// The conversation had none when it was saved.
    NotSaved,
    /// It was computed with different weights, a different KV cache format or different arithmetic.
    OtherModel,
    /// The memory budget or the context has no room for it.
    NoRoom,
    /// It is truncated, cannot be read, or does not match its checksum.
    Damaged,
    /// No model was loaded at the time.
    NoModel,
}

impl Conversation {
    /// Reads the messages and settings of a saved conversation. This needs no engine.
    ///
    /// # Errors
    ///
    /// If the file is missing, is not a saved conversation, has a newer version, or its messages are corrupt.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        open(path.as_ref()).map(|(conversation, _)| conversation)
    }

    /// Saves the messages and settings, without a KV cache. This needs no engine.
    ///
    /// # Errors
    ///
    /// As [`Engine::save`].
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        write(self, path.as_ref(), |json, version, mut file| {
            let written = messages::write(&json, version, &mut file);
            Ok(written.and_then(|()| cache::write_none(&mut file)).map(|()| file))
        })
    }
}

impl Engine {
    /// Saves a conversation with its KV cache, also while suspended or in the middle of a reply.
    ///
    /// The file is replaced atomically, and its folder is created if needed. Replies pause while the KV
    /// cache is written.
    ///
    /// # Errors
    ///
    /// If the file cannot be written, `path` is a model file, or a sampling setting is NaN. Any
    /// existing file is left unchanged.
    pub fn save(&self, conversation: &Conversation, path: impl AsRef<Path>) -> Result<()> {
        let owner = conversation.owner.clone();
        write(conversation, path.as_ref(), |json, version, mut file| {
            self.thread.call(move |runtime| {
                messages::write(&json, version.max(cache::version(runtime)), &mut file)?;
                cache::write(runtime, &owner, &mut file).map(|()| file)
            })
        })
    }

    /// Reads a saved conversation, with its KV cache if that can be used.
    ///
    /// # Errors
    ///
    /// As [`Conversation::read`].
    pub fn restore(&self, path: impl AsRef<Path>) -> Result<Restored> {
        let (conversation, file) = open(path.as_ref())?;
        self.read_cache(&conversation, file).map(|cache| Restored { conversation, cache })
    }

    /// Restores only the KV cache from a file, for a `conversation` whose messages were saved elsewhere. Only the
    /// prefix that matches the conversation is used, so a stale file costs nothing but time.
    ///
    /// # Errors
    ///
    /// As [`Conversation::read`].
    pub fn restore_cache(
        &self,
        conversation: &Conversation,
        path: impl AsRef<Path>,
    ) -> Result<RestoredCache> {
        self.read_cache(conversation, open(path.as_ref())?.1)
    }

    fn read_cache(&self, conversation: &Conversation, mut file: Uncached) -> Result<RestoredCache> {
        let (owner, context) = (conversation.owner.clone(), self.context());
        let cache =
            self.thread.call(move |runtime| cache::read(runtime, &owner, context, &mut file))?;
        Ok(cache.unwrap_or(RestoredCache::Damaged))
    }
}

/// Reads the messages, and leaves the file at the start of the cache.
fn open(path: &Path) -> Result<(Conversation, Uncached)> {
    let read = || {
        let mut file = Uncached::open(path).map_err(messages::unreadable)?;
        Ok((messages::read(&mut file)?, file))
    };
    read().map_err(|error: Error| error.about(&path.to_string_lossy()))
}

fn write(
    conversation: &Conversation,
    path: &Path,
    fill: impl FnOnce(String, Version, Uncached) -> Result<io::Result<Uncached>>,
) -> Result<()> {
    let unwritable = |cause: io::Error| {
        let message = format!(
            "cannot save the conversation: {cause}. Check the folder and the free space; any \
             earlier save is unchanged"
        );
        Error::new(ErrorKind::System, message)
    };
    let write = || {
        let (json, version) = messages::encode(conversation)?;
        path.parent().map(fs::create_dir_all).transpose().map_err(unwritable)?;
        let (file, partial) =
            Destination::new(path).and_then(Destination::begin_private).map_err(unwritable)?;
        fill(json, version, Uncached::new(file))?
            .and_then(|file| partial.commit(file))
            .map_err(unwritable)
    };
    Output::Conversation.check(path, &[]).map_err(Error::model)?;
    write().map_err(|error| error.about(&path.to_string_lossy()))
}
