//! What to continue, and how.

use ganglion_runtime::Generation;
use ganglion_text::{Chat, Message, Sampling, StreamDecoder};

use crate::{Error, ErrorKind, Result, Tokenizer};

/// A prompt, and the settings for its reply.
///
/// ```
/// # use bevy_ganglion::prelude::*;
/// let request = Request::user("Name a colour.")
///     .sampling(Sampling::default().with_seed(7))
///     .max_tokens(16)
///     .stop("\n");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    prompt: Prompt,
    pub(crate) generation: Generation,
}

#[derive(Clone, Debug)]
enum Prompt {
    Chat(Chat),
    Raw(String),
    Tokens(Vec<u32>),
}

impl Request {
    /// One user turn, in the model's chat template.
    pub fn user(text: impl Into<String>) -> Self {
        Self::chat(Chat::new([Message::user(text)]))
    }

    /// A conversation, in the model's chat template.
    pub fn chat(chat: Chat) -> Self {
        Self::new(Prompt::Chat(chat), StreamDecoder::new())
    }

    /// Text to continue as it stands, control tokens included.
    pub fn raw(text: impl Into<String>) -> Self {
        Self::new(Prompt::Raw(text.into()), StreamDecoder::continuing())
    }

    /// Token ids to continue.
    pub fn tokens(tokens: impl Into<Vec<u32>>) -> Self {
        Self::new(Prompt::Tokens(tokens.into()), StreamDecoder::continuing())
    }

    fn new(prompt: Prompt, decoder: StreamDecoder) -> Self {
        let mut generation = Generation::default();
        generation.decoder = decoder;
        Self { prompt, generation }
    }

    /// How tokens are chosen. The default has a fixed seed, so it repeats itself.
    pub fn sampling(mut self, sampling: Sampling) -> Self {
        self.generation.sampling = sampling;
        self
    }

    /// The most tokens to generate. The default is as many as the context has room for.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.generation.max_tokens = Some(tokens);
        self
    }

    /// Adds a string that ends the reply, and is left out of it.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.generation.stops.push(text.into());
        self
    }

    /// Whether to carry on past the model's end tokens.
    pub fn ignore_end(mut self, ignore: bool) -> Self {
        self.generation.ignore_end = ignore;
        self
    }

    /// The prompt's tokens, if the request can run in this context.
    pub(crate) fn encode(&self, tokenizer: &Tokenizer, context: usize) -> Result<Vec<u32>> {
        self.generation.sampling.validate().map_err(Error::sampling)?;
        let tokens = match &self.prompt {
            Prompt::Chat(chat) => tokenizer.encode_chat(chat)?.tokens,
            Prompt::Raw(text) => tokenizer.encode(text)?,
            Prompt::Tokens(tokens) => tokens.clone(),
        };
        check_length(tokens.len(), context)?;
        if tokens.len() == context {
            let message = format!(
                "the prompt has {context} tokens, which leave no room for a reply in a context of \
                 {context}: shorten the prompt, or allow a longer context or more memory"
            );
            return Err(Error::new(ErrorKind::PromptTooLong { tokens: context, context }, message));
        }
        Ok(tokens)
    }
}

pub(crate) fn check_length(tokens: usize, context: usize) -> Result<()> {
    if tokens == 0 {
        let message = format!(
            "the prompt is empty: it has 0 tokens, and a context of {context} needs at least 1"
        );
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    if tokens > context {
        return Err(Error::runtime(ganglion_runtime::Error::PromptTooLong { tokens, context }));
    }
    Ok(())
}
