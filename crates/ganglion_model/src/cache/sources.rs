//! Tracks the local sources of packs as they are renamed, moved, changed or deleted.

use std::{fs, path::PathBuf};

use super::{
    Cache, CacheEntry, CacheEntryKind,
    names::PackName,
    origin::{self, Origin, SourceState},
    state_of,
};
use crate::source::original::Original;

impl Cache {
    /// The current state of a pack's source. Returns `None` if the entry is not a pack.
    ///
    /// A pack whose source is [`Gone`](SourceState::Gone) or [`Changed`](SourceState::Changed) is
    /// what `ganglion cache prune` removes.
    pub fn source_state(&self, entry: &CacheEntry) -> Option<SourceState> {
        let name = PackName::parse(entry.path.file_name()?.to_str()?)?;
        (entry.kind == CacheEntryKind::Pack).then(|| match Origin::read(&entry.path) {
            _ if is_download(&name) => SourceState::Hub,
            Some(origin) => origin.state(),
            None => SourceState::Unknown,
        })
    }

    /// Records `model`, whose pack is `own`, as the source of its packs in every quantization.
    pub(super) fn note_origin(&self, model: &Original, name: Option<&str>, own: &PackName) {
        for (pack, path) in self.packs().filter(|(pack, _)| pack.key == own.key) {
            let recorded = Origin::read(&path);
            // Its path and another tool's name for it share a pack, which keeps that name.
            let name = name.or(recorded.as_ref().and_then(|it| it.name.as_deref()));
            let Some(origin) = Origin::of(model, name) else { return };
            match &recorded {
                Some(recorded) if pack.state != own.state || *recorded == origin => {}
                None if pack.state != own.state => origin.outdated().write(&path),
                _ => origin.write(&path),
            }
        }
    }

    /// Takes over the packs that `model` had under another path, and removes those that it cannot use.
    ///
    /// Moving a folder leaves the stamps of its files alone. A file that is itself renamed gets a
    /// new change time, as it would from a write, so nothing shows that its old pack is still right.
    pub(super) fn follow_move(&self, model: &Original, own: &PackName) {
        let Some(now) = Origin::of(model, None) else { return };
        for (pack, path) in self.packs().filter(|(it, _)| it.key != own.key && !is_download(it)) {
            let then = Origin::read(&path);
            if pack.state == own.state && now.has_fine_times() {
                let moved = self.path_of(&PackName { key: own.key.clone(), ..pack });
                let is_in_use = then.is_some_and(|then| then.state() == SourceState::Present);
                if !is_in_use && fs::rename(&path, moved).is_ok() {
                    Origin::remove(&path);
                }
            } else if let Some(then) = then.filter(|then| then.resembles(&now))
                && matches!(then.state(), SourceState::Gone | SourceState::Changed)
                && fs::remove_file(&path).is_ok()
            {
                Origin::remove(&path);
            }
        }
    }

    /// Removes the records of packs that are no longer there.
    pub(super) fn forget_origins(&self) {
        for (file, _) in self.files() {
            let pack = file.strip_suffix(origin::SUFFIX).and_then(PackName::parse);
            if let Some(pack) = pack.map(|pack| self.path_of(&pack)).filter(|it| !it.exists()) {
                Origin::remove(&pack);
            }
        }
    }

    fn packs(&self) -> impl Iterator<Item = (PackName, PathBuf)> {
        self.files().filter_map(|(file, path)| Some((PackName::parse(&file)?, path)))
    }
}

/// Either sign is enough: a long id is cut short in a label, and the state changes with the converter.
fn is_download(pack: &PackName) -> bool {
    pack.key.hub_name().is_some() || pack.state == state_of("")
}
