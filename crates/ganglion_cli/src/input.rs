//! Text from a file or standard input, read no further than it is needed.
//!
//! A text may be far larger than the memory budget, while a context or a few chunks are all that
//! can be used of it. So it is read in doubling steps, until the caller has enough.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use bevy_ganglion::{Bytes, Request, Tokenizer};
use ganglion_text::decode_text_file;

use crate::{
    failure::{Failure, Result},
    output::note,
};

/// The size of the first read. A prompt that fits a context of 128,000 tokens is likely to end
/// within it.
const FIRST_BYTES: usize = 1 << 20;
/// The maximum size of a text that has to be read in full.
const MAX_WHOLE_BYTES: usize = 32 << 20;
/// The last tokens of a text that was cut short may differ from those of the whole.
const MARGIN_TOKENS: usize = 256;
/// The memory per token while a text is read: its raw bytes, the decoded text, and its id.
const BYTES_PER_TOKEN: u64 = 32;
/// This many tokens fit in the memory that is already set aside for the process.
const FREE_TOKENS: u64 = 16 << 10;

/// An upper bound on the tokens to read: `most`, or the file's size in bytes if that is lower.
pub fn most_tokens(path: &Path, most: usize) -> usize {
    let file = path.metadata().ok().filter(|file| file.is_file());
    file.map_or(most, |file| file.len().min(most as u64) as usize)
}

/// The memory that [`TextInput::tokens`] takes for the first `most` tokens of `path`.
pub fn token_memory(path: &Path, most: usize) -> u64 {
    (most_tokens(path, most) as u64).saturating_sub(FREE_TOKENS).saturating_mul(BYTES_PER_TOKEN)
}

pub struct TextInput {
    name: String,
    is_argument: bool,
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
        let mut input = Self { name, is_argument: false, rest: Some(reader), bytes: Vec::new() };
        input.read_more()?;
        Ok(input)
    }

    pub fn from_argument(text: String) -> Self {
        let name = "the prompt".to_owned();
        Self { name, is_argument: true, rest: None, bytes: text.into_bytes() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_whole(&self) -> bool {
        self.rest.is_none()
    }

    /// Reads more, doubling the amount that has been read.
    pub fn read_more(&mut self) -> Result {
        self.read(self.bytes.len().max(FIRST_BYTES))
    }

    /// Reads more, at most doubling the amount that has been read. Fails if the text exceeds
    /// `limit` bytes.
    fn read_more_within(&mut self, limit: usize) -> Result {
        self.read(self.bytes.len().min(limit.saturating_sub(self.bytes.len())).max(1))?;
        if self.bytes.len() > limit {
            let problem = format!("it is over {} long: give a shorter text", Bytes::from(limit));
            return Err(Failure::in_file(&self.name, problem));
        }
        Ok(())
    }

    fn read(&mut self, wanted: usize) -> Result {
        let Some(rest) = &mut self.rest else { return Ok(()) };
        let read = rest.take(wanted as u64).read_to_end(&mut self.bytes);
        if read.map_err(|cause| Failure::io("read", &self.name, cause))? < wanted {
            self.rest = None;
        }
        Ok(())
    }

    /// The text read so far, without a final character that the last read split.
    pub fn text(&self) -> Result<String> {
        let decode = |cut| decode_text_file(&self.bytes[..self.bytes.len() - cut]);
        let longest_cut = if self.is_whole() { 0 } else { 3 };
        decode(0)
            .or_else(|error| (1..=longest_cut).find_map(|cut| decode(cut).ok()).ok_or(error))
            .map_err(|error| Failure::in_file(&self.name, error))
    }

    /// Like [`text`](Self::text), but converts a file's line endings to LF so that they do not
    /// affect results.
    pub fn prose(&self) -> Result<String> {
        let text = self.text()?;
        let is_plain = self.is_argument || !text.contains('\r');
        Ok(if is_plain { text } else { text.replace("\r\n", "\n").replace('\r', "\n") })
    }

    /// Warns that a file's carriage returns will become tokens.
    pub fn note_kept_line_ends(&self) {
        if !self.is_argument && self.text().is_ok_and(|text| text.contains('\r')) {
            let name = &self.name;
            note(format_args!("note: {name} has carriage returns, which are tokenized unchanged"));
        }
    }

    pub fn whole_text(&mut self) -> Result<String> {
        while !self.is_whole() {
            self.read_more_within(MAX_WHOLE_BYTES)?;
        }
        self.text()
    }

    /// The first `most` tokens of the [prose](Self::prose), or all that there are.
    pub fn tokens(&mut self, tokenizer: &Tokenizer, most: usize) -> Result<Vec<u32>> {
        loop {
            let tokens = tokenizer.encode(&self.prose()?)?;
            if self.is_whole() || tokens.len().saturating_sub(MARGIN_TOKENS) >= most {
                return Ok(tokens[..most.min(tokens.len())].to_vec());
            }
            self.read_more_within(Request::max_prompt_bytes(most.saturating_add(MARGIN_TOKENS)))?;
        }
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
