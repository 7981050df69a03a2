//! Upgrades a cached download by adding small files that an older release did not keep.
//!
//! A model on disk is simply converted again. One on the hub would have to be downloaded again, so
//! only the missing file is fetched, and it is appended to the pack where that lies.

use std::io::{self, Write};

use super::Cache;
use crate::{
    Pack,
    hub::Repository,
    source::{
        blob::TextSink,
        gguf::{SAMPLING, TOKENIZER},
        original::{Location, Original},
        safetensors::PROCESSOR_TEMPLATE,
    },
};

/// Far more than a template or a few settings take.
const MAX_FILE_BYTES: usize = 1 << 20;

impl Cache {
    /// Returns `pack`, upgraded if the Hub answers promptly. Otherwise it is used unchanged, and the next run
    /// tries again.
    pub(super) fn refresh(&self, pack: Pack, repository: &Repository) -> Pack {
        let Some(name) = missing_file(&pack) else { return pack };
        let meant = self.alias(&repository.asked).unwrap_or_else(|| repository.asked.clone());
        let model = Original::new(Location::Hub(repository.single_attempt(meant)));
        let refreshed = fetch(&model, name).and_then(|bytes| pack.append_text(name, &bytes).ok());
        refreshed.unwrap_or(pack)
    }
}

fn missing_file(pack: &Pack) -> Option<&'static str> {
    if pack.has_text(TOKENIZER) {
        return Some(SAMPLING).filter(|name| !pack.has_text(name));
    }
    let has_own_file = pack.has_text("chat_template.jinja") || pack.has_text(PROCESSOR_TEMPLATE);
    let is_in_config = || {
        let key = b"\"chat_template\"";
        let config = pack.text_file("tokenizer_config.json").unwrap_or_default();
        config.windows(key.len()).any(|window| window == key)
    };
    (!has_own_file && !is_in_config()).then_some(PROCESSOR_TEMPLATE)
}

/// The file, or an empty object if the hub says that there is none, so that it is not asked again.
fn fetch(model: &Original, name: &'static str) -> Option<Vec<u8>> {
    let mut only = OneFile { name, is_current: false, bytes: None };
    model.copy_text(&mut only).ok()?;
    let is_listed = matches!(&model.location, Location::Hub(it) if it.listed_name().is_some());
    only.bytes.or(is_listed.then(|| b"{}".into()))
}

/// A sink that keeps one text file and discards the others.
struct OneFile {
    name: &'static str,
    is_current: bool,
    bytes: Option<Vec<u8>>,
}

impl TextSink for OneFile {
    fn begin(&mut self, name: &str) {
        self.is_current = name == self.name;
    }
}

impl Write for OneFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_current {
            let kept = self.bytes.get_or_insert_default();
            if kept.len() + bytes.len() > MAX_FILE_BYTES {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            kept.extend(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
