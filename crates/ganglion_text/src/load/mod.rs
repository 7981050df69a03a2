//! Loads a model's files into the [`Parts`] of a [`TextModel`](crate::TextModel). Each format
//! follows its reference implementation: `transformers` for a folder, `mistral_common` for
//! `tekken.json`, and llama.cpp for GGUF.

mod configs;
mod gguf;
mod gguf_presets;
mod json;
mod merge_list;
pub(crate) mod pooling;
mod protobuf;
mod sampling;
mod sentencepiece;
mod stages;
mod tekken;
mod transformers;

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::template::Template;
use crate::tokenizer::Tokenizer;
use crate::{Sampling, TextError, file, quote_non_finite};

const TOKENIZER: &str = "tokenizer.json";
const SENTENCEPIECE: &str = "tokenizer.model";
const TEKKEN: &str = "tekken.json";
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
    pub(crate) suppressed: Vec<u32>,
    pub(crate) sampling: Sampling,
}

pub(crate) fn load(files: &Files) -> Result<Parts, TextError> {
    if let Some(text) = read_text(files, "gguf_tokenizer.json")? {
        return gguf::load(files, &text);
    }
    if !files.contains_key(TOKENIZER) {
        if let Some(text) = read_text(files, TEKKEN)? {
            return tekken::load(files, &text);
        }
        if let Some(bytes) = read(files, SENTENCEPIECE)? {
            return sentencepiece::load(files, bytes);
        }
    }
    transformers::load(files)
}

fn read<'a>(files: &'a Files, name: &'static str) -> Result<Option<&'a [u8]>, TextError> {
    let bytes = files.get(name).map(Vec::as_slice);
    if bytes.is_some_and(|bytes| bytes.len() > MAX_FILE_BYTES) {
        return Err(TextError::malformed(name, "it is larger than 512 MiB"));
    }
    Ok(bytes)
}

fn read_text<'a>(files: &'a Files, name: &'static str) -> Result<Option<Cow<'a, str>>, TextError> {
    let Some(bytes) = read(files, name)? else { return Ok(None) };
    file::decode(bytes).map(Some).map_err(|error| TextError::malformed(name, error))
}

/// The text of a JSON file of settings, which Python may have written.
fn read_config<'a>(
    files: &'a Files,
    name: &'static str,
) -> Result<Option<Cow<'a, str>>, TextError> {
    Ok(read_text(files, name)?.map(quote_non_finite))
}
