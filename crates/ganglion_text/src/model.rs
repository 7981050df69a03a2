//! [`TextModel`]: a model's tokenizer, chat template and end tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::SystemTime;

use crate::chat::{cut_at_tag, tag_end};
use crate::dialect::Dialect;
use crate::hash::{FNV_BASIS, fnv};
use crate::load::{self, Parts};
use crate::reasoning::Reasoning;
use crate::template::{Amend, Quoted, Quoter, Template};
use crate::tokenizer::{Kind, Vocabulary};
use crate::{Chat, EncodedChat, Message, Pooling, Steering, StreamDecoder, TextError};

/// Covers the template engine's tables, the time zone, small strings and rounding to pages.
const FIXED_BYTES: usize = 320 << 10;
/// A template's source, and its syntax tree and instructions while it renders.
const BYTES_PER_TEMPLATE_BYTE: usize = 32;
/// A template that omits one of these roles is assumed to do so deliberately.
const USUAL_ROLES: [&str; 7] =
    ["system", "developer", "user", "assistant", "tool", "function", "ipython"];
/// Checking each unusual role costs one more rendering of the chat.
const MAX_CHECKED_ROLES: usize = 4;

/// A tokenizer, a chat template and the tokens that end a reply.
///
/// It does not change once loaded, so one can be shared between threads and sequences.
pub struct TextModel {
    pub(crate) parts: Parts,
    reasoning: Reasoning,
    dialect: Dialect,
    vocab_len: usize,
    /// An error is deferred until an embedding is requested, because the model can still generate
    /// text.
    pooling: Result<Option<Pooling>, TextError>,
}

impl TextModel {
    /// Loads from a map of file names to their unmodified contents. The result does not borrow from
    /// `files`.
    ///
    /// The usual files are `tokenizer.json` and, if present, `tokenizer_config.json`,
    /// `special_tokens_map.json`, `generation_config.json`, `config.json` and
    /// `chat_template.jinja`. Mistral's `tekken.json`, or SentencePiece's `tokenizer.model` with an
    /// optional `added_tokens.json`, can replace `tokenizer.json`. For a GGUF model, pass
    /// `gguf_tokenizer.json`: one JSON object with the GGUF file's `tokenizer.*` keys and its
    /// `general.name`.
    ///
    /// # Errors
    ///
    /// If there is no tokenizer, or a file is corrupt or needs an unsupported feature.
    pub fn from_files(files: &BTreeMap<String, Vec<u8>>) -> Result<Self, TextError> {
        let parts = load::load(files)?;
        let vocab_len = parts.tokenizer.vocabulary().used_len();
        let reasoning = Reasoning::of(parts.tokenizer.vocabulary());
        let dialect = Dialect::of(parts.template.as_ref(), parts.tokenizer.vocabulary());
        let pooling = load::pooling::load(files);
        let mut model = Self { parts, reasoning, dialect, vocab_len, pooling };
        let next_turns = model.dialect.end_tokens(model.vocabulary());
        let end_of_turn = model.end_of_turn();
        let ends = &mut model.parts.ends;
        ends.extend(end_of_turn.iter().chain(&next_turns).chain(model.reasoning.end_tokens()));
        ends.retain(|&token| (token as usize) < vocab_len && !model.reasoning.is_divider(token));
        ends.sort_unstable();
        ends.dedup();
        Ok(model)
    }

    /// Tokenizes a raw prompt, in which control tokens are recognised. Adds BOS if the model needs
    /// it and the text does not start with it, and any tokens that the model appends to a text.
    ///
    /// # Errors
    ///
    /// [`TextError::TooCostly`], if the model's pre-tokenizer pattern backtracks too much, or a
    /// word exceeds 2 GiB.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>, TextError> {
        self.parts.tokenizer.encode(text, &[]).map(|tokens| self.as_whole_text(tokens))
    }

    /// Tokenizes untrusted text: control tokens are encoded as ordinary text, and no BOS or EOS is
    /// added.
    ///
    /// # Errors
    ///
    /// As [`encode_raw`](Self::encode_raw).
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let tokenizer = &self.parts.tokenizer;
        let starts = text.char_indices().map(|(at, _)| at);
        let controls = starts.filter(|&at| tokenizer.leading_control(&text[at..]).is_some());
        tokenizer.encode(text, &controls.collect::<Vec<_>>())
    }

    /// As [`encode_plain`](Self::encode_plain), for text that follows other text with nothing
    /// between. It does not get the space that SentencePiece puts before a first word.
    ///
    /// # Errors
    ///
    /// As [`encode_raw`](Self::encode_raw).
    pub fn encode_continuation(&self, text: &str) -> Result<Vec<u32>, TextError> {
        let (anchor, joined) = (self.encode_plain("\n")?, self.encode_plain(&format!("\n{text}"))?);
        joined
            .strip_prefix(&anchor[..])
            .map_or_else(|| self.encode_plain(text), |rest| Ok(rest.to_vec()))
    }

    /// Adds the tokens that the model expects around a raw text, such as BOS.
    pub fn as_whole_text(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        self.add_prefix(&mut tokens);
        tokens.extend(&self.parts.suffix);
        tokens
    }

    /// The pooling mode for embeddings. If the model's files name none, this is last-token pooling
    /// when the tokenizer appends a token to every text, and mean pooling otherwise.
    ///
    /// # Errors
    ///
    /// If the files ask for another pooling mode, or for further layers after pooling.
    pub fn pooling(&self) -> Result<Pooling, TextError> {
        let usual = if self.parts.suffix.is_empty() { Pooling::Mean } else { Pooling::LastToken };
        Ok(self.pooling.clone()?.unwrap_or(usual))
    }

    /// Renders a chat with the model's template, and tokenizes it. Only the template can write a
    /// control token: one inside a message, a tool or a variable stays text.
    ///
    /// The text matches what `transformers` renders. If the template fails on the chat, the chat is
    /// adapted as in [`encode_request`](Self::encode_request) and rendered again.
    ///
    /// # Errors
    ///
    /// If there is no template, or it rejects the chat, does not know a role, fails or runs too long.
    pub fn encode_chat(&self, chat: &Chat) -> Result<EncodedChat, TextError> {
        match self.render_unadapted(chat) {
            Ok(quoted) => Ok(EncodedChat { tokens: self.tokenize(&quoted)?, text: quoted.text }),
            Err(_) => self.encode_request(chat, &Steering::default()),
        }
    }

    /// Decodes tokens to text, including control tokens. Invalid UTF-8 becomes U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut decoder = StreamDecoder::new().with_control_tokens();
        let text =
            tokens.iter().fold(String::new(), |text, &token| text + decoder.push(self, token));
        text + decoder.finish()
    }

    /// Appends the bytes that a token stands for, which need not be whole characters.
    pub fn append_token_bytes(&self, token: u32, bytes: &mut Vec<u8>) {
        self.parts.tokenizer.append_bytes(token, bytes);
    }

    /// Whether the model has a chat template.
    pub fn has_template(&self) -> bool {
        self.parts.template.is_some()
    }

    /// One more than the highest token id. A model's logits past this are padding.
    pub fn vocab_len(&self) -> usize {
        self.vocab_len
    }

    /// Whether this token ends a reply.
    pub fn is_end(&self, token: u32) -> bool {
        self.parts.ends.contains(&token)
    }

    /// The tokens that end a reply, sorted by id: those that the model's files name, and the token
    /// with which the template closes an assistant turn.
    pub fn end_tokens(&self) -> &[u32] {
        &self.parts.ends
    }

    /// The tokens that the model's files say must never be generated, such as those that close an
    /// image.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.parts.suppressed
    }

    /// Whether this is a control (special) token.
    pub fn is_control(&self, token: u32) -> bool {
        self.parts.tokenizer.vocabulary().kind(token) == Kind::Control
    }

    /// A hash of every token's bytes, independent of the file format. A draft model is compatible
    /// with a target if their fingerprints are equal. The hash is recomputed on each call.
    pub fn vocab_fingerprint(&self) -> u64 {
        let mut bytes = Vec::new();
        (0..self.vocab_len as u32).fold(FNV_BASIS, |hash, token| {
            bytes.clear();
            self.append_token_bytes(token, &mut bytes);
            bytes.iter().fold(fnv(hash, bytes.len() as u64), |hash, &byte| fnv(hash, byte.into()))
        })
    }

    /// An upper estimate of the heap memory, in bytes, for the tokenizer and for compiling the
    /// template, excluding the text being encoded. The same files always give the same figure.
    pub fn heap_bytes(&self) -> usize {
        let template = self.parts.template.as_ref().map_or(0, Template::source_bytes);
        FIXED_BYTES
            + self.parts.suppressed.capacity() * size_of::<u32>()
            + self.parts.tokenizer.heap_bytes()
            + BYTES_PER_TEMPLATE_BYTE * template
    }

    /// Whether a reply leaves this token out of its text.
    pub(crate) fn is_hidden(&self, token: u32) -> bool {
        self.is_control(token) && !self.reasoning.is_divider(token)
    }

    pub(crate) fn pads_first_word(&self) -> bool {
        self.parts.tokenizer.spelling.pads_first_word
    }

    pub(crate) fn dialect(&self) -> &Dialect {
        &self.dialect
    }

    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        self.parts.tokenizer.vocabulary()
    }

    /// The tokens of a rendered chat.
    pub(crate) fn tokenize(&self, quoted: &Quoted) -> Result<Vec<u32>, TextError> {
        let mut tokens = self.parts.tokenizer.encode(&quoted.text, &quoted.offsets)?;
        if self.parts.prefixes_chats {
            self.add_prefix(&mut tokens);
        }
        Ok(tokens)
    }

    pub(crate) fn render_checked(
        &self,
        chat: &Chat,
        amend: Amend,
        memory: usize,
    ) -> Result<Quoted, TextError> {
        let quoted = self.render(chat, amend, memory)?;
        self.check_roles(chat, amend, memory, &quoted.text)?;
        Ok(quoted)
    }

    fn render_unadapted(&self, chat: &Chat) -> Result<Quoted, TextError> {
        if !chat.continue_final_message {
            return self.render_checked(chat, &|_| {}, usize::MAX);
        }
        let mut tagged = chat.clone();
        tag_end(&mut tagged.messages)?;
        cut_at_tag(self.render_checked(&tagged, &|_| {}, usize::MAX)?)
    }

    fn add_prefix(&self, tokens: &mut Vec<u32>) {
        if !tokens.starts_with(&self.parts.prefix) {
            tokens.splice(..0, self.parts.prefix.iter().copied());
        }
    }

    fn render(&self, chat: &Chat, amend: Amend, memory: usize) -> Result<Quoted, TextError> {
        let template = self.parts.template.as_ref().ok_or(TextError::NoTemplate)?;
        let quoter = Quoter(&self.parts.tokenizer);
        template.render(chat, &self.parts.named, &self.reasoning, &quoter, amend, memory)
    }

    /// Rejects a role that the template silently ignores, as many do with an unknown one such as
    /// `User`.
    fn check_roles(
        &self,
        chat: &Chat,
        amend: Amend,
        memory: usize,
        rendered: &str,
    ) -> Result<(), TextError> {
        let roles = chat.messages.iter().map(|message| message.role.as_str());
        let unusual: BTreeSet<_> = roles.filter(|role| !USUAL_ROLES.contains(role)).collect();
        for role in unusual.into_iter().take(MAX_CHECKED_ROLES) {
            let mut reworded = chat.clone();
            for message in reworded.messages.iter_mut().filter(|message| message.role == role) {
                *message =
                    Message::new(role, format!("Not {}", message.text().unwrap_or_default()));
            }
            if self.render(&reworded, amend, memory).is_ok_and(|other| other.text == rendered) {
                let reason = format!(
                    "it ignores the role `{role}`; use `system`, `user`, `assistant` or `tool`"
                );
                return Err(TextError::ChatRejected { reason });
            }
        }
        Ok(())
    }

    /// The control token that the template writes straight after the assistant's last words.
    fn end_of_turn(&self) -> Option<u32> {
        const REPLY: &str = "The last words of a reply";
        let mut chat = Chat::new([Message::user("Hello"), Message::assistant(REPLY)]);
        chat.add_generation_prompt = false;
        chat.clock = Some(SystemTime::UNIX_EPOCH);
        let text = self.render(&chat, &|_| {}, usize::MAX).ok()?.text;
        self.parts.tokenizer.leading_control(text.rsplit_once(REPLY)?.1.trim_start())
    }
}

impl fmt::Debug for TextModel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("TextModel")
            .field("vocab_len", &self.vocab_len)
            .field("has_template", &self.has_template())
            .field("end_tokens", &self.end_tokens())
            .finish_non_exhaustive()
    }
}
