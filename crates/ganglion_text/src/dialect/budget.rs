//! The memory limit for rendering and tokenizing a prompt, which scales with the context length.

use serde_json::{Map, Value};

use crate::template::Quoter;
use crate::{Message, TextError, TextModel};

const BASE_BYTES: usize = 2 << 20;
/// Rendering holds about a dozen copies of the text, and a token is about 4 bytes.
const BYTES_PER_TOKEN: usize = 256;
/// A chat is copied four times: out of its conversation, for adapting, for marking control tokens,
/// and for the template.
const CHAT_COPIES: usize = 4;
/// What a JSON value takes apart from its text.
const VALUE_BYTES: usize = 112;
/// What tokenizing can take for each byte of text: its normalized copies, and the growing list of ids.
const TOKENIZING_FACTOR: usize = 16;
/// A long text's tokens are counted in pieces of this size.
const PIECE_BYTES: usize = 16 << 10;

impl TextModel {
    /// The maximum memory, in bytes, for rendering and tokenizing a prompt when
    /// [`Steering::context`](crate::Steering::context) is `context` tokens. A prompt that needs
    /// more is rejected.
    pub fn prompt_memory(context: usize) -> usize {
        context.saturating_mul(BYTES_PER_TOKEN).saturating_add(BASE_BYTES)
    }

    /// Estimates the number of tokens in `text`, tokenizing it in 16 KiB pieces to bound memory.
    /// The count is exact if the text fits in one piece.
    ///
    /// # Errors
    ///
    /// As [`encode_raw`](Self::encode_raw).
    pub fn estimate_tokens(&self, mut text: &str) -> Result<usize, TextError> {
        let mut tokens = 0;
        loop {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            tokens += self.encode_raw(piece)?.len();
            if text.is_empty() {
                return Ok(tokens);
            }
        }
    }

    /// Rejects a text that is far too long for `context`, without tokenizing it all at once. A text
    /// that is small enough to tokenize within [`prompt_memory`](Self::prompt_memory) always
    /// passes.
    ///
    /// # Errors
    ///
    /// [`TextError::TooLong`], or as [`encode_raw`](Self::encode_raw).
    pub fn check_text_size(&self, text: &str, context: usize) -> Result<(), TextError> {
        if text.len() <= Self::prompt_memory(context) / TOKENIZING_FACTOR {
            return Ok(());
        }
        let tokens = self.estimate_tokens(text)?;
        // Each cut between two pieces may have added a few tokens.
        let margin = 16 * text.len().div_ceil(PIECE_BYTES);
        match tokens.saturating_sub(margin) > context {
            true => Err(TextError::TooLong { tokens, context }),
            false => Ok(()),
        }
    }

    /// Checks that the working copies of a chat fit in [`prompt_memory`](Self::prompt_memory), and
    /// returns how many bytes remain for rendering the template.
    ///
    /// # Errors
    ///
    /// If they do not fit: [`TextError::TooLong`] if the chat also has more tokens than `context`,
    /// and otherwise [`TextError::OutOfMemory`].
    pub fn check_chat_size<'a>(
        &self,
        messages: impl Iterator<Item = &'a Message> + Clone,
        tools: &[Value],
        variables: &Map<String, Value>,
        context: usize,
    ) -> Result<usize, TextError> {
        let (mut bytes, quoter) = (0, Quoter(&self.parts.tokenizer));
        visit_chat(messages.clone(), tools, variables, &mut |values, text| {
            bytes += values * VALUE_BYTES + quoter.marked_len(text);
        });
        match Self::prompt_memory(context) {
            // The template's memory meter counts the last copy.
            memory if bytes <= memory / CHAT_COPIES => Ok(memory - (CHAT_COPIES - 1) * bytes),
            _ => Err(self.explain_size(messages, tools, variables, context)),
        }
    }

    /// The error for a chat that has run out of memory. Most often it is simply too long.
    pub(super) fn explain_size<'a>(
        &self,
        messages: impl Iterator<Item = &'a Message>,
        tools: &[Value],
        variables: &Map<String, Value>,
        context: usize,
    ) -> TextError {
        let mut tokens = 0;
        visit_chat(messages, tools, variables, &mut |values, text| {
            tokens += values.max(self.estimate_tokens(text).unwrap_or(0));
        });
        match tokens > context {
            true => TextError::TooLong { tokens, context },
            false => TextError::OutOfMemory { bytes: Self::prompt_memory(context) },
        }
    }
}

/// Is called with each text of a chat, and with how many JSON values go with it.
type Visitor<'a> = &'a mut dyn FnMut(usize, &str);

fn visit_chat<'a>(
    messages: impl Iterator<Item = &'a Message>,
    tools: &[Value],
    variables: &Map<String, Value>,
    visitor: Visitor,
) {
    for message in messages {
        visitor(2, &message.role);
        message.content.iter().for_each(|content| visit(content, visitor));
        visit_fields(&message.fields, visitor);
    }
    tools.iter().for_each(|tool| visit(tool, visitor));
    visit_fields(variables, visitor);
}

fn visit(value: &Value, visitor: Visitor) {
    visitor(1, value.as_str().unwrap_or_default());
    match value {
        Value::Array(items) => items.iter().for_each(|item| visit(item, visitor)),
        Value::Object(fields) => visit_fields(fields, visitor),
        _ => {}
    }
}

fn visit_fields(fields: &Map<String, Value>, visitor: Visitor) {
    for (key, value) in fields {
        visitor(0, key);
        match value.as_str().filter(|_| key == "arguments") {
            // These arguments will be parsed as JSON, in which each value follows one of these
            // characters.
            Some(json) => visitor(1 + json.matches([',', '[', '{', '(']).count(), json),
            None => visit(value, visitor),
        }
    }
}
