//! Text to tokens and back, as the model's own files say.

use std::sync::Arc;

use ganglion_model::TextFiles;
use ganglion_text::{Chat, EncodedChat, Sampling, TextModel};

use crate::{Error, Result};

/// A model's tokenizer and chat template. Clones share one copy.
#[derive(Clone, Debug)]
pub struct Tokenizer(pub(crate) Arc<TextModel>);

impl Tokenizer {
    pub(crate) fn from_files(model: &str, files: &TextFiles) -> Result<Self> {
        let text = TextModel::from_files(files).map_err(|error| Error::text(error).about(model))?;
        Ok(Self(Arc::new(text)))
    }

    /// Tokenizes `text` without a chat template, parsing any control tokens in it. BOS is prepended if
    /// the model uses it.
    ///
    /// # Errors
    ///
    /// If the tokenizer cannot get through the text in reasonable time.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.encode_raw(text).map_err(Error::text)
    }

    /// Renders a chat with the model's template, and tokenizes it. Control tokens inside a message are
    /// treated as plain text.
    ///
    /// The text matches what `transformers` renders. A [`Request`](crate::Request)'s prompt may differ,
    /// because it adapts tools, tool calls and roles that the template would garble or ignore.
    ///
    /// # Errors
    ///
    /// If there is no template, or it rejects the chat.
    pub fn encode_chat(&self, chat: &Chat) -> Result<EncodedChat> {
        self.0.encode_chat(chat).map_err(Error::text)
    }

    /// The text of these tokens, control tokens included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.0.decode(tokens)
    }

    /// Whether a token is markup, such as the end of a turn, and not text.
    pub fn is_control(&self, token: u32) -> bool {
        self.0.is_control(token)
    }

    /// The bytes that a token stands for, which need not be whole characters. A control token is
    /// spelt out, and an id outside the vocabulary has none.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.append_token_bytes(token, &mut bytes);
        bytes
    }

    /// Whether the model has a chat template.
    pub fn has_template(&self) -> bool {
        self.0.has_template()
    }

    /// The default sampling settings of a request: the model's own, where its files give them.
    pub fn sampling(&self) -> Sampling {
        self.0.sampling()
    }

    /// One more than the highest token id.
    pub fn vocab_len(&self) -> usize {
        self.0.vocab_len()
    }
}
