//! Several names can refer to one GGUF file on the Hub, and only the Hub can resolve them: `owner/name`,
//! `owner/name:Q4_K_M` and `owner/name:MODEL-Q4_K_M`. The pack is named after the last form, the file's stem.
//! Every other name that has been used gets a file `LABEL-PLACE.alias` with the resolved name, so that it
//! works offline too.

use std::{fs, path::PathBuf};

use super::{Cache, entries::key_of, names::Key};
use crate::{hub::HubName, source::original::Location};

impl Cache {
    /// The name that `name` last resolved to, if it was a different one.
    pub(super) fn alias(&self, name: &HubName) -> Option<HubName> {
        HubName::parse(&fs::read_to_string(self.alias_path(name)).ok()?)
    }

    /// Records how the Hub resolved a name. If the write fails, the Hub is asked again next time.
    pub(super) fn note_alias(&self, location: &Location) {
        let Location::Hub(repository) = location else { return };
        let (asked, Some(meant)) = (&repository.asked, repository.listed_name()) else { return };
        let path = self.alias_path(asked);
        _ = if asked == meant { fs::remove_file(path) } else { fs::write(path, meant.as_str()) };
    }

    /// Removes the aliases of a model that has no pack left, whole or partial.
    pub(super) fn forget_aliases(&self, key: &Key) {
        if self.files().any(|(_, path)| key_of(&path).as_ref() == Some(key)) {
            return;
        }
        for (_, path) in self.files().filter(|(name, _)| name.ends_with(".alias")) {
            let meant = fs::read_to_string(&path).ok().and_then(|text| HubName::parse(&text));
            if meant.is_some_and(|meant| Key::on_hub(&meant) == *key) {
                _ = fs::remove_file(path);
            }
        }
    }

    fn alias_path(&self, name: &HubName) -> PathBuf {
        self.folder.join(format!("{}.alias", Key::on_hub(name)))
    }
}
