//! The names of the cache's files.
//!
//! A pack's name encodes everything that it was made from, so finding it needs neither an index nor the
//! network: `LABEL-PLACE.QUANT.STATE.pack`. `PLACE` is a hash of the source's path or Hub id. `STATE` is a
//! hash of its files' stamps and the converter's revision.

use std::{ffi::OsStr, fmt, fs, path::Path};

use crate::{Quant, checksum, hub::HubName, source::original::Location};

const MAX_LABEL_CHARS: usize = 96;
const MAX_REVISION_CHARS: usize = 64;

/// In the place of a quantization, for a GGUF file whose tensors keep their types.
const KEPT: &str = "kept";

/// What all the packs of one source begin with: `LABEL-PLACE`.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Key {
    label: String,
    place: u32,
}

impl Key {
    pub fn of(location: &Location) -> Self {
        let real = |path: &Path| fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        match location {
            Location::Gguf(parts) => {
                Self::new(parts.first().file_stem(), real(parts.first()).as_os_str())
            }
            Location::Folder(folder, chosen) => {
                let folder = real(&folder.path);
                let place = chosen.iter().fold(folder.clone(), |folder, file| folder.join(file));
                Self::new(folder.file_name(), place.as_os_str())
            }
            Location::Hub(repository) => Self::on_hub(repository.name()),
        }
    }

    pub fn on_hub(name: &HubName) -> Self {
        let tag = name.tag().map(|tag| format!(":{tag}")).unwrap_or_default();
        let [id, tag] = [name.id(), &tag].map(|part| part.replace(['/', ':'], "--"));
        let mut key = Self::new(Some(format!("{id}{tag}").as_ref()), name.as_str().as_ref());
        // No other label has an `@` or a `+`, so `model` can tell the revision from the tag.
        if let Some(revision) = name.revision() {
            let revision = revision.chars().map(|c| if c == '/' { '+' } else { portable(c) });
            let revision: String = revision.take(MAX_REVISION_CHARS).collect();
            key.label.insert_str(id.len().min(MAX_LABEL_CHARS), &format!("@{revision}"));
        }
        key
    }

    fn new(label: Option<&OsStr>, place: &OsStr) -> Self {
        let label = label.unwrap_or_default().to_string_lossy();
        let label = label.chars().map(portable).take(MAX_LABEL_CHARS).collect();
        Self { label, place: checksum(place.as_encoded_bytes()) }
    }

    /// What to call its model: the name on the hub, or else the label.
    pub fn model(&self) -> String {
        self.hub_name().unwrap_or_else(|| self.label.clone())
    }

    /// The name on the hub, if the label spells it out. Such a name has no `--` of its own.
    pub fn hub_name(&self) -> Option<String> {
        let name = self.label.replacen("--", "/", 1).replacen("--", ":", 1).replace("--", "/");
        let name = name.replace('+', "/");
        (checksum(name.as_bytes()) == self.place).then_some(name)
    }
}

fn portable(c: char) -> char {
    if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:08x}", self.label, self.place)
    }
}

pub(super) struct PackName {
    pub key: Key,
    pub quant: Option<Quant>,
    pub state: u32,
}

impl PackName {
    /// `None` for a name that the cache did not give.
    pub fn parse(name: &str) -> Option<Self> {
        let (rest, state) = name.strip_suffix(".pack")?.rsplit_once('.')?;
        let (key, quant) = rest.rsplit_once('.')?;
        let (label, place) = key.rsplit_once('-')?;
        let parsed = Self {
            key: Key { label: label.to_owned(), place: u32::from_str_radix(place, 16).ok()? },
            quant: quant.parse().ok(),
            state: u32::from_str_radix(state, 16).ok()?,
        };
        (parsed.to_string() == name).then_some(parsed)
    }
}

impl fmt::Display for PackName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, quant, state } = self;
        write!(f, "{key}.{}.{state:08x}.pack", quant.map_or(KEPT, Quant::name))
    }
}
