//! From a model's files to the [`Parts`] of a [`TextModel`](crate::TextModel). Each format is read
//! as its own reference reads it: `transformers` for a folder, llama.cpp for GGUF.

mod configs;
mod gguf;
mod gguf_presets;
mod json;
mod merge_list;
mod stages;
mod transformers;

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::template::Template;
use crate::tokenizer::Tokenizer;
use crate::{TextError, file};

const TOKENIZER: &str = "tokenizer.json";
/// What errors call `gguf_tokenizer.json`, a file that users never see.
const GGUF: &str = "the GGUF file's tokenizer";
/// Keeps every offset within a `u32`. The largest real tokenizers have 35 MB.
const MAX_FILE_BYTES: usize = 1 << 29;

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Debug)]
pub(crate) struct Parts {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) template: Option<Template>,
    /// `bos_token` and its like, which templates read.
    pub(crate) named: BTreeMap<String, String>,
    /// What goes before a raw text: BOS, or nothing.
    pub(crate) prefix: Vec<u32>,
    /// What goes after it: nothing, in nearly every model.
    pub(crate) suffix: Vec<u32>,
    /// Whether a chat gets the prefix too, where its template has not written it.
    pub(crate) prefixes_chats: bool,
    pub(crate) ends: Vec<u32>,
}

pub(crate) fn load(files: &Files) -> Result<Parts, TextError> {
    match read_text(files, "gguf_tokenizer.json")? {
        Some(text) => gguf::load(&text),
        None => transformers::load(files),
    }
}

fn read_text<'a>(files: &'a Files, name: &'static str) -> Result<Option<Cow<'a, str>>, TextError> {
    let Some(bytes) = files.get(name) else { return Ok(None) };
    if bytes.len() > MAX_FILE_BYTES {
        return Err(TextError::malformed(name, "it is larger than 512 MiB"));
    }
    file::decode(bytes).map(Some).map_err(|error| TextError::malformed(name, error))
}
