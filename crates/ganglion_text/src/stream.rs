//! Incremental detokenization. If a token ends in the middle of a character, its last bytes are
//! buffered until the next token.

use crate::TextModel;

/// Decodes a reply one token at a time.
///
/// Concatenating the chunks and the result of [`finish`](Self::finish) gives the same text as
/// [`TextModel::decode`], except that control tokens other than reasoning markers are omitted. Only
/// bytes that can never form a character become U+FFFD.
#[derive(Debug, Clone, Default)]
pub struct StreamDecoder {
    pending: Vec<u8>,
    chunk: String,
    started: bool,
    shows_control: bool,
    /// Control tokens that are decoded even if `shows_control` is false.
    shown: Vec<u32>,
}

impl StreamDecoder {
    /// A decoder for standalone text, such as a chat reply. It drops the space that SentencePiece
    /// puts before the first word.
    pub fn new() -> Self {
        Self::default()
    }

    /// A decoder for text that continues a raw prompt. It keeps a leading space.
    pub fn continuing() -> Self {
        Self { started: true, ..Self::default() }
    }

    pub(crate) fn showing(shown: Vec<u32>) -> Self {
        Self { shown, ..Self::default() }
    }

    /// Keeps a leading space, as a [`continuing`](Self::continuing) decoder does.
    #[must_use]
    pub fn with_leading_space(self) -> Self {
        Self { started: true, ..self }
    }

    /// Includes control tokens in the text instead of omitting them.
    #[must_use]
    pub fn with_control_tokens(self) -> Self {
        Self { shows_control: true, ..self }
    }

    /// Takes a token, and returns the characters that it completes. An id outside the vocabulary
    /// has no text.
    pub fn push(&mut self, model: &TextModel, token: u32) -> &str {
        self.chunk.clear();
        if self.shows_control || !model.is_hidden(token) || self.shown.contains(&token) {
            model.append_token_bytes(token, &mut self.pending);
        }
        if !self.started && !self.pending.is_empty() {
            self.started = true;
            if model.pads_first_word() && self.pending[0] == b' ' {
                self.pending.remove(0);
            }
        }
        self.release_whole_characters();
        &self.chunk
    }

    /// Ends the reply. Returns U+FFFD if it broke off inside a character, and otherwise nothing.
    pub fn finish(&mut self) -> &str {
        let broken = !self.pending.is_empty();
        self.pending.clear();
        if broken { "\u{FFFD}" } else { "" }
    }

    fn release_whole_characters(&mut self) {
        let mut released = 0;
        for run in self.pending.utf8_chunks() {
            self.chunk.push_str(run.valid());
            released += run.valid().len();
            let rest = str::from_utf8(&self.pending[released..]);
            let unfinished =
                rest.is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none());
            if !run.invalid().is_empty() && !unfinished {
                self.chunk.push(char::REPLACEMENT_CHARACTER);
                released += run.invalid().len();
            }
        }
        self.pending.drain(..released);
    }
}
