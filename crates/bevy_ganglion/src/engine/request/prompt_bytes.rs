//! Keeps rendering and tokenizing inside the budget. A prompt that is too large is rejected by its size
//! alone, before anything copies, renders or tokenizes it.

use ganglion_text::TextError;
use serde_json::{Map, Value};

use crate::{Error, ErrorKind, Message, Request, Result, Tokenizer};

/// No text averages this many bytes to a token.
pub(crate) const MAX_BYTES_PER_TOKEN: usize = 64;
/// Prompts up to this size pass this check at any context length, so that an error can give their token count.
const ALWAYS_COUNTED_BYTES: usize = 1 << 20;

impl Request {
    /// The size in bytes above which a prompt is rejected without being tokenized, for a context of
    /// this many tokens. A program that reads prompts can stop reading at this size.
    pub fn max_prompt_bytes(context: usize) -> usize {
        context.saturating_mul(MAX_BYTES_PER_TOKEN).max(ALWAYS_COUNTED_BYTES)
    }
}

pub(crate) fn check(bytes: usize, context: usize) -> Result<()> {
    let limit = Request::max_prompt_bytes(context);
    if bytes > limit {
        let message = format!(
            "the prompt has {bytes} bytes, and the limit for a context of {context} tokens is \
             {limit}: shorten the prompt, or allow a longer context or more memory"
        );
        let tokens = bytes.div_ceil(MAX_BYTES_PER_TOKEN);
        return Err(Error::new(ErrorKind::PromptTooLong { tokens, context }, message));
    }
    Ok(())
}

/// The tokens of a raw prompt, unless it is far too long for `context`.
pub(crate) fn encode_text(tokenizer: &Tokenizer, text: &str, context: usize) -> Result<Vec<u32>> {
    check_text(tokenizer, text, context).and_then(|()| tokenizer.encode(text))
}

/// Rejects a text that is far too long for `context`.
pub(crate) fn check_text(tokenizer: &Tokenizer, text: &str, context: usize) -> Result<()> {
    check(text.len(), context)?;
    tokenizer.0.check_text_size(text, context).map_err(|error| refusal(error, context))
}

/// Converts a rendering error. Running out of memory is reported as `PromptTooLong`, since the remedies
/// are the same.
pub(crate) fn refusal(error: TextError, context: usize) -> Error {
    let tokens = match error {
        TextError::TooLong { tokens, .. } => tokens,
        TextError::OutOfMemory { .. } => context,
        other => return Error::text(other),
    };
    Error::new(ErrorKind::PromptTooLong { tokens, context }, error)
}

/// The size of all that a template is given. A message is at least a token, even if it is empty.
pub(crate) fn of_chat<'a>(
    messages: impl IntoIterator<Item = &'a Message>,
    tools: &[Value],
    variables: &Map<String, Value>,
) -> usize {
    let messages = messages.into_iter().map(|message| {
        let content = message.content.as_ref().map_or(0, of_value);
        MAX_BYTES_PER_TOKEN.max(message.role.len() + content + of_fields(&message.fields))
    });
    messages.chain(tools.iter().map(of_value)).sum::<usize>() + of_fields(variables)
}

fn of_value(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(of_value).sum(),
        Value::Object(fields) => of_fields(fields),
        _ => 0,
    }
}

fn of_fields(fields: &Map<String, Value>) -> usize {
    fields.iter().map(|(key, value)| key.len() + of_value(value)).sum()
}
