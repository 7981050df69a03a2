//! A model's side of the conversation: its tokenizer, its chat template and its end tokens.
#![allow(unused_variables, reason = "the tokenizer is not connected")]

use std::collections::BTreeMap;

use crate::{Chat, EncodedChat, TextError};

/// A tokenizer, a chat template and the tokens that end a reply.
#[derive(Debug)]
pub struct TextModel(std::convert::Infallible);

impl TextModel {
    /// Loads a model's verbatim files, by name.
    pub fn from_files(files: &BTreeMap<String, Vec<u8>>) -> Result<Self, TextError> {
        Err(TextError::NoTokenizer)
    }
    /// Tokenizes text as it stands, control tokens included.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>, TextError> {
        match self.0 {}
    }
    /// Renders a chat and tokenizes it.
    pub fn encode_chat(&self, chat: &Chat) -> Result<EncodedChat, TextError> {
        match self.0 {}
    }
    /// The text of these tokens, control tokens included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        match self.0 {}
    }
    /// Whether the model has a chat template.
    pub fn has_template(&self) -> bool {
        match self.0 {}
    }
    /// One more than the highest token id.
    pub fn vocab_len(&self) -> usize {
        match self.0 {}
    }
    /// Whether this token ends a reply.
    pub fn is_end(&self, token: u32) -> bool {
        match self.0 {}
    }
    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> &[u32] {
        match self.0 {}
    }
    /// Whether this token is markup, not text.
    pub fn is_control(&self, token: u32) -> bool {
        match self.0 {}
    }
    /// Equal for two models whose ids mean the same tokens.
    pub fn vocab_fingerprint(&self) -> u64 {
        match self.0 {}
    }
    /// An upper estimate of the memory that this holds.
    pub fn heap_bytes(&self) -> usize {
        match self.0 {}
    }
    /// Appends the bytes that a token stands for.
    pub fn append_token_bytes(&self, token: u32, bytes: &mut Vec<u8>) {
        match self.0 {}
    }
    pub(crate) fn pads_first_word(&self) -> bool {
        match self.0 {}
    }
}
