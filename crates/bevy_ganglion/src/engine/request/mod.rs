//! A request: a prompt, and the settings for its reply.

pub(super) mod prompt_bytes;
mod window;

use std::{borrow::Cow, sync::Arc};

use ganglion_runtime::{Client, Generation, Owner};
use ganglion_text::{Chat, GrammarError, Matcher, Message, Sampling, Steering, StreamDecoder};
use serde_json::Value;

use super::conversation::ReplySettings;
use crate::{Conversation, Error, ErrorKind, Grammar, Priority, Result, Tokenizer, ToolChoice};
use window::History;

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
    steering: Steering,
    generation: Generation,
    pub(crate) priority: Priority,
    pub(crate) client: Option<Client>,
    grammar: Option<ganglion_text::Grammar>,
}

#[derive(Clone, Debug)]
enum Prompt {
    Chat(Chat),
    Conversation(History),
    Raw(String),
    Tokens(Vec<u32>),
}

/// A [`Request`] in one model's terms.
pub(crate) struct Encoded {
    pub tokens: Vec<u32>,
    /// How many of a conversation's messages are not among them.
    pub left_out: usize,
    pub generation: Generation,
    /// The grammar of the whole reply, until it has been compiled.
    grammar: Option<ganglion_text::Grammar>,
}

impl Encoded {
    /// If there is a grammar, a function that compiles it in a given number of bytes.
    pub fn take_compiler(
        &mut self,
        tokenizer: &Tokenizer,
    ) -> Option<impl Fn(usize) -> Result<Matcher, GrammarError> + Send + use<>> {
        let grammar = self.grammar.take()?;
        let (parser, text) = (self.generation.parser.clone(), Arc::clone(&tokenizer.0));
        Some(move |bytes| Matcher::for_reply(&grammar, &parser, &text, bytes))
    }
}

impl Request {
    /// The maximum number of candidates for [`best_of`](Self::best_of).
    pub const MAX_BEST_OF: usize = Generation::MAX_BEST_OF;

    /// One user turn, in the model's chat template.
    pub fn user(text: impl Into<String>) -> Self {
        Self::chat(Chat::new([Message::user(text)]))
    }

    /// Messages in the model's chat template, all of which must fit the context.
    pub fn chat(chat: Chat) -> Self {
        Self::new(Prompt::Chat(chat), StreamDecoder::new())
    }

    /// A conversation as it is now, with its settings. Its oldest turns are left out if need be.
    pub fn conversation(conversation: &Conversation) -> Self {
        Self::conversation_with(conversation, Arc::new(conversation.settings()))
    }

    /// A conversation's history, to be answered with `settings` and not with its own.
    pub(crate) fn conversation_with(from: &Conversation, settings: Arc<ReplySettings>) -> Self {
        let (messages, owner) = (Arc::clone(&from.messages), from.owner.clone());
        let history = History { messages, owner, settings: Arc::clone(&settings) };
        let mut this = Self::new(Prompt::Conversation(history), StreamDecoder::new());
        this.generation.max_tokens = settings.max_tokens;
        this.generation.stops.clone_from(&settings.stops);
        this.steering.thinking = settings.thinking;
        this.steering.tool_choice.clone_from(&settings.tool_choice);
        this.grammar.clone_from(&settings.grammar);
        this.sampling(settings.sampling).ignore_end(settings.ignore_end).priority(settings.priority)
    }

    /// Text to continue without a chat template. Control tokens in it are parsed as such.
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
        let (steering, priority) = (Steering::default(), Priority::Normal);
        Self { prompt, steering, generation, priority, client: None, grammar: None }
    }

    /// Sets the sampling settings. Any that `sampling` leaves unset come from the model's files. The
    /// default seed is fixed, so the same request gets the same reply.
    pub fn sampling(mut self, sampling: Sampling) -> Self {
        self.generation.sampling = sampling;
        self
    }

    /// Sets the maximum number of tokens to generate. By default only the context limits it.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.generation.max_tokens = Some(tokens);
        self
    }

    /// Adds a stop string, which ends the reply and is not included in its text. Only the answer is
    /// searched for it, not the reasoning.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.generation.stops.push(text.into());
        self
    }

    /// Whether to carry on past the model's end tokens.
    pub fn ignore_end(mut self, ignore: bool) -> Self {
        self.generation.ignore_end = ignore;
        self
    }

    /// Sets whether a reasoning model reasons before it answers. The default is the chat template's. A
    /// chat's own template variables, such as `enable_thinking`, override this.
    pub fn thinking(mut self, thinks: bool) -> Self {
        self.steering.thinking = Some(thinks);
        self
    }

    /// Sets how much the model reasons: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`.
    ///
    /// The chat template gets the nearest level that it supports. If it only has an on/off switch,
    /// every level but `none` turns reasoning on.
    ///
    /// The engine rejects a request with any other value.
    pub fn reasoning_effort(mut self, effort: &str) -> Self {
        self.steering.effort = Some(effort.to_owned());
        self
    }

    /// Sets whether the reply may, must or must not call the chat's tools. Forcing a call requires the
    /// cargo feature `grammar`.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.steering.tool_choice = choice;
        self
    }

    /// Sets whether the reply may make several tool calls, which is the default. If not, it ends after the first.
    pub fn parallel_tool_calls(mut self, parallel: bool) -> Self {
        self.steering.one_call = !parallel;
        self
    }

    /// Samples this many [`Candidate`](crate::Candidate)s in one batch, and replies with the one that
    /// has the highest mean log-probability per token. A tie goes to the first.
    ///
    /// Candidate 0 uses the request's seed, and the others use seeds derived from it. With greedy
    /// sampling they would all be the same, so only one is computed. With several candidates nothing
    /// streams: the reply is a single piece, which arrives when the last candidate has ended.
    ///
    /// The engine rejects 0, and more than [`MAX_BEST_OF`](Self::MAX_BEST_OF).
    pub fn best_of(mut self, candidates: usize) -> Self {
        self.generation.best_of = Some(candidates);
        self
    }

    /// Constrains the answer to `grammar`, and ends the reply when the grammar is complete.
    ///
    /// Only a length limit, a stop string or cancellation can leave it incomplete. In a chat the model
    /// can still reason first, and can call its tools instead of answering.
    pub fn grammar(self, grammar: Grammar) -> Self {
        Self { grammar: Some(grammar.0), ..self }
    }

    /// Adds `bias` to the logit of `token` at every position. Biases for one token add up.
    ///
    /// `bias` must be from -100 to 100, or negative infinity, which bans the token.
    pub fn logit_bias(mut self, token: u32, bias: f32) -> Self {
        self.generation.bias.push((token, bias));
        self
    }

    /// Attaches [`logprobs`](crate::Piece::logprobs) to each token's piece, including the `top` most likely
    /// alternatives. The single piece of a [`best_of`](Self::best_of) reply with several candidates has none.
    ///
    /// The engine rejects more than [`Logprobs::MAX_TOP`](crate::Logprobs::MAX_TOP).
    pub fn logprobs(mut self, top: usize) -> Self {
        self.generation.logprobs = Some(top);
        self
    }

    /// Sets the request's scheduling priority relative to other requests.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Marks this request as coming from a `client` of your server. `choice` is its index, from 0,
    /// among the replies that the client asked for at once.
    ///
    /// Its KV cache is then shared only with requests from the same client, and only in whole messages or blocks of
    /// 128 tokens, so that nobody can infer another's prompt from cache hits. Queueing is fair between clients: the
    /// more replies a client has queued, the more later requests may overtake this one.
    pub fn for_client(self, client: impl Into<Arc<str>>, choice: usize) -> Self {
        Self { client: Some(Client { id: client.into(), choice }), ..self }
    }

    /// Asks for the JSON of a `T`, which no stop string may cut.
    #[cfg(feature = "typed")]
    pub(crate) fn expecting<T: schemars::JsonSchema>(mut self) -> Result<Self> {
        self.generation.stops.clear();
        Grammar::of::<T>().map(|grammar| self.grammar(grammar))
    }

    /// Switches thinking off, whatever the chat's own variables say.
    pub(crate) fn never_thinking(mut self) -> Self {
        self.steering.never_thinks = true;
        self
    }

    pub(crate) fn owner(&self) -> Option<Owner> {
        match &self.prompt {
            Prompt::Conversation(history) => Some(history.owner.clone()),
            _ => None,
        }
    }

    /// Its messages. A raw prompt counts as a user's, and tokens as none.
    pub(crate) fn messages(&self) -> Cow<'_, [Message]> {
        match &self.prompt {
            Prompt::Chat(chat) => Cow::Borrowed(&chat.messages),
            Prompt::Conversation(history) => Cow::Borrowed(&history.messages),
            Prompt::Raw(text) => Cow::Owned(vec![Message::user(text)]),
            Prompt::Tokens(_) => Cow::Borrowed(&[]),
        }
    }

    /// Validates and tokenizes the request for a context of this length.
    pub(crate) fn encode(&self, tokenizer: &Tokenizer, context: usize) -> Result<Encoded> {
        self.generation.validate().map_err(Error::runtime)?;
        let sampling = self.generation.sampling.or(tokenizer.sampling());
        sampling.validate().map_err(|cause| {
            let message = format!(
                "in the model's own sampling settings, {cause}: override it in the request"
            );
            Error::invalid(message)
        })?;
        let vocab = tokenizer.vocab_len();
        if let Some((token, _)) = self.generation.bias.iter().find(|it| it.0 as usize >= vocab) {
            let message =
                format!("logit_bias has token {token}, but the model has only {vocab} tokens");
            return Err(Error::invalid(message));
        }
        let mut steering = self.steering.clone();
        steering.context = Some(context);
        let (tokens, left_out) = match &self.prompt {
            Prompt::Chat(chat) => {
                let tools = chat.tools.as_deref().unwrap_or_default();
                let bytes = prompt_bytes::of_chat(&chat.messages, tools, &chat.variables);
                prompt_bytes::check(bytes, context)?;
                let encoded = tokenizer.0.encode_request(chat, &steering);
                (encoded.map_err(|error| prompt_bytes::refusal(error, context))?.tokens, 0)
            }
            Prompt::Conversation(history) => {
                history.prompt(tokenizer, &steering, context, self.generation.max_tokens)?
            }
            Prompt::Raw(text) => (prompt_bytes::encode_text(tokenizer, text, context)?, 0),
            Prompt::Tokens(tokens) => {
                check_length(tokens.len(), context).map(|()| (tokens.clone(), 0))?
            }
        };
        check_length(tokens.len(), context)?;
        if tokens.len() == context {
            let message = format!(
                "the prompt has {context} tokens, which leave no room for a reply in a context of \
                 {context}: shorten the prompt, or allow a longer context or more memory"
            );
            return Err(Error::new(ErrorKind::PromptTooLong { tokens: context, context }, message));
        }
        let (text, choice) = (&tokenizer.0, &self.steering.tool_choice);
        let mut generation = self.generation.clone();
        generation.sampling = sampling;
        let mut grammar = self.grammar.clone();
        if let Some(tools) = self.tools(tokenizer) {
            // With turns left out, one conversation can come to the same prompt twice.
            let salt = generation.sampling.seed ^ (left_out as u64).reverse_bits();
            let mut parser = text.reply_parser(&tokens, tools, &self.steering, salt);
            if let Prompt::Chat(chat) = &self.prompt {
                text.resume_reply(&mut parser, chat, &tokens);
            }
            grammar = text
                .reply_grammar(&mut parser, choice, grammar.as_ref())
                .map_err(Error::grammar)?;
            (generation.decoder, generation.parser) = (parser.decoder(), parser);
        } else if choice.is_forced() {
            let message = "a tool call can be forced only in a chat that uses the model's template";
            return Err(Error::invalid(message));
        }
        Ok(Encoded { tokens, left_out, generation, grammar })
    }

    /// The tools of a prompt that goes through the chat template. `None` for other prompts, whose
    /// replies are not parsed.
    pub(super) fn tools(&self, tokenizer: &Tokenizer) -> Option<&[Value]> {
        match &self.prompt {
            Prompt::Chat(chat) => Some(chat.tools.as_deref().unwrap_or_default()),
            Prompt::Conversation(it) if tokenizer.has_template() => Some(&it.settings.tools),
            _ => None,
        }
    }
}

/// As [`Request::user`].
impl From<&str> for Request {
    fn from(text: &str) -> Self {
        Self::user(text)
    }
}

/// As [`Request::user`].
impl From<String> for Request {
    fn from(text: String) -> Self {
        Self::user(text)
    }
}

/// As [`Request::conversation`].
impl From<&Conversation> for Request {
    fn from(conversation: &Conversation) -> Self {
        Self::conversation(conversation)
    }
}

pub(crate) fn check_length(tokens: usize, context: usize) -> Result<()> {
    if tokens == 0 {
        let message = format!(
            "the prompt is empty: it has 0 tokens, and a context of {context} needs at least 1"
        );
        return Err(Error::invalid(message));
    }
    if tokens > context {
        return Err(Error::runtime(ganglion_runtime::Error::PromptTooLong { tokens, context }));
    }
    Ok(())
}
