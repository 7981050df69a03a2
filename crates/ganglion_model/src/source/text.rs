//! Text files in memory, as far as a budget has room to load a tokenizer from them.

use std::{
    io::{self, Write},
    mem,
};

use crate::{
    ParseLimit, Result, TOKENIZER_FACTOR, TextFiles,
    manifest::{MAX_TEXT_BYTES, text_too_long},
    source::blob::TextSink,
};

/// The files that `copy` writes. Errors call the model `name`.
pub(crate) fn collect_text(
    name: &str,
    limit: ParseLimit,
    copy: impl FnOnce(&mut dyn TextSink) -> Result<()>,
) -> Result<TextFiles> {
    let mut collected = Collected { room: limit.room() / TOKENIZER_FACTOR, ..Collected::default() };
    copy(&mut collected)?;
    collected.begin("");
    limit.check(&format!("the tokenizer of {name}"), TOKENIZER_FACTOR * collected.total_len)?;
    Ok(collected.files)
}

#[derive(Default)]
struct Collected {
    files: TextFiles,
    name: String,
    bytes: Vec<u8>,
    /// The size of the current file and of all of them. Past `room`, bytes are only counted.
    len: u64,
    total_len: u64,
    room: u64,
}

impl TextSink for Collected {
    fn begin(&mut self, name: &str) {
        self.len = 0;
        let finished = mem::replace(&mut self.name, name.to_owned());
        if !finished.is_empty() {
            self.bytes.shrink_to_fit();
            self.files.insert(finished, mem::take(&mut self.bytes));
        }
    }
}

impl Write for Collected {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // As JSON, a GGUF file's tokenizer can be six times the size of its header.
        self.len += bytes.len() as u64;
        self.total_len += bytes.len() as u64;
        if self.len > MAX_TEXT_BYTES {
            return Err(io::Error::other(text_too_long(&self.name)));
        }
        if self.total_len > self.room { Ok(bytes.len()) } else { self.bytes.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
