//! Text from a file or standard input, read no further than it is needed.
//!
//! A text may be far larger than the memory budget, while a context or a few chunks are all that
//! can be used of it. So it is read in doubling steps, until the caller has enough.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use ganglion_text::decode_text_file;

use crate::failure::{Failure, Result};

/// The first step. Any prompt that fits a context of 128,000 tokens is likely to end within it.
const FIRST_BYTES: usize = 1 << 20;

pub struct TextInput {
    name: String,
    /// What has not been read, if anything is left.
    rest: Option<Box<dyn Read>>,
    bytes: Vec<u8>,
}

impl TextInput {
    /// Opens a file, or standard input for `-`, and reads its start.
    pub fn open(path: &Path) -> Result<Self> {
        let (name, reader): (_, Box<dyn Read>) = if path == "-" {
            ("standard input".to_owned(), Box::new(io::stdin()))
        } else {
            let file = File::open(path).map_err(|cause| Failure::io("open", path.display(), cause));
            (path.display().to_string(), Box::new(file?))
        };
        let mut input = Self { name, rest: Some(reader), bytes: Vec::new() };
        input.read_more()?;
        Ok(input)
    }

    pub fn from_argument(text: String) -> Self {
        Self { name: "the prompt".to_owned(), rest: None, bytes: text.into_bytes() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    /// Reads as much again.
    pub fn read_more(&mut self) -> Result {
        let Some(rest) = &mut self.rest else { return Ok(()) };
        let wanted = self.bytes.len().max(FIRST_BYTES);
        let read = rest.take(wanted as u64).read_to_end(&mut self.bytes);
        if read.map_err(|cause| Failure::io("read", &self.name, cause))? < wanted {
            self.rest = None;
        }
        Ok(())
    }

    /// The text that has been read, less a character that the last step cut in two.
    pub fn text(&self) -> Result<String> {
        let decode = |cut| decode_text_file(&self.bytes[..self.bytes.len() - cut]);
        let longest_cut = if self.is_whole() { 0 } else { 3 };
        decode(0)
            .or_else(|error| (1..=longest_cut).find_map(|cut| decode(cut).ok()).ok_or(error))
            .map_err(|error| Failure::in_file(&self.name, error))
    }

    pub fn whole_text(&mut self) -> Result<String> {
        while !self.is_whole() {
            self.read_more()?;
        }
        self.text()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_that_straddles_a_step_waits_for_the_next() {
        let text = "a".repeat(FIRST_BYTES - 1) + "🙂b";
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &text).unwrap();

        let mut input = TextInput::open(file.path()).unwrap();
        assert!(!input.is_whole());
        assert!(input.text().unwrap() == text[..FIRST_BYTES - 1]);
        assert!(input.whole_text().unwrap() == text);
    }
}
