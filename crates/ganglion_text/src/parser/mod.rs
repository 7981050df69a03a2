//! A streaming parser that splits a reply into reasoning, tool calls and the answer.
//!
//! Text that might be markup is buffered until that is known. If it is not markup, or is a
//! malformed call, it becomes part of the answer. The result does not depend on how the text is
//! divided into chunks.

mod thinking;

use std::mem;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::calls::{self, CallFormat, Cursor, Fault, Reading, Tool};
use crate::reasoning::{CHANNEL, MESSAGE, MESSAGE_END, ReasoningMarkers, START};
use crate::{StreamDecoder, ToolCall};

/// Buffered text up to this length is parsed again after every token.
const SHORT_HOLD: usize = 1024;

/// The reasoning and tool calls from a reply, or from one chunk of it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ThinkingAndCalls {
    /// The reasoning text, without its markers or surrounding whitespace.
    pub thinking: String,
    /// The number of reasoning tokens, including those that open and close a reasoning block.
    pub thinking_tokens: usize,
    /// The tool calls that are complete.
    pub tool_calls: Vec<ToolCall>,
}

impl ThinkingAndCalls {
    /// Appends the reasoning and calls from a later part of the same reply.
    pub fn append(&mut self, next: &Self) {
        self.thinking += &next.thinking;
        self.thinking_tokens += next.thinking_tokens;
        self.tool_calls.extend_from_slice(&next.tool_calls);
    }
}

/// The output of a [`ReplyParser`] for one chunk.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parsed<'a> {
    /// New answer text, which may be empty.
    pub text: &'a str,
    /// New reasoning and tool calls.
    pub extras: ThinkingAndCalls,
    /// Whether the reply is over because it was limited to one tool call and has made it.
    pub stopped: bool,
}

/// A streaming parser that splits one reply into reasoning, tool calls and the answer.
///
/// Create one with [`TextModel::reply_parser`](crate::TextModel::reply_parser). The default parser
/// treats all text as the answer.
#[derive(Debug, Clone, Default)]
pub struct ReplyParser {
    pub(crate) syntax: Arc<Syntax>,
    pub(crate) state: State,
    /// Whether a grammar guarantees that each call starts with its opening marker.
    pub(crate) needs_opener: bool,
    held: String,
    /// The length of `held` when it was last parsed.
    read_len: usize,
    text: String,
    extras: ThinkingAndCalls,
    calls: u64,
    has_markup: bool,
    has_thought: bool,
    has_text: bool,
    /// Whether the reply follows words that are in its prompt.
    is_resumed: bool,
}

/// The markup that may appear in a reply.
#[derive(Debug, Default)]
pub(crate) struct Syntax {
    pub(crate) brackets: Option<ReasoningMarkers>,
    pub(crate) is_harmony: bool,
    /// False if the prompt ends with a closed reasoning block.
    pub(crate) may_think: bool,
    /// Whether the model starts its turn with a line break, which is markup.
    pub(crate) opens_with_line_break: bool,
    /// `None` if there are no tools.
    pub(crate) format: Option<CallFormat>,
    pub(crate) tools: Vec<Tool>,
    pub(crate) stops_at_call: bool,
    /// The markers that end a run of answer text.
    pub(crate) answer_ends: Vec<&'static str>,
    /// The markup's control tokens.
    pub(crate) tokens: Vec<u32>,
    /// Makes this reply's call ids differ from those of other replies.
    pub(crate) salt: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum State {
    /// At the start, or after markup. Reasoning and unmarked calls can begin only here.
    Boundary,
    /// Inside reasoning, until this closing marker.
    Thinking(&'static str),
    #[default]
    Answer,
    /// At an opener.
    Call(CallFormat),
    Stopped,
}

impl ReplyParser {
    pub(crate) fn new(syntax: Syntax, state: State) -> Self {
        let has_markup = syntax.opens_with_line_break || matches!(state, State::Thinking(_));
        Self { syntax: Arc::new(syntax), state, has_markup, ..Self::default() }
    }

    /// Starts in the middle of a turn. If that `has_words`, the white space that comes next is real.
    pub(crate) fn resume(&mut self, state: State, has_words: bool) {
        let is_thinking = matches!(state, State::Thinking(_));
        (self.state, self.has_markup, self.is_resumed) = (state, is_thinking, has_words);
        (self.has_thought, self.has_text) = (has_words && is_thinking, has_words && !is_thinking);
    }

    /// Creates the decoder to use with this parser. It keeps the control tokens that the parser
    /// needs to see.
    pub fn decoder(&self) -> StreamDecoder {
        let decoder = StreamDecoder::showing(self.syntax.tokens.clone());
        if self.is_resumed { decoder.with_leading_space() } else { decoder }
    }

    /// Parses the text of the next token.
    pub fn push(&mut self, chunk: &str) -> Parsed<'_> {
        let is_thinking = |state| matches!(state, State::Thinking(_));
        let was_thinking = is_thinking(self.state);
        self.read(chunk, false);
        self.extras.thinking_tokens = usize::from(was_thinking || is_thinking(self.state));
        self.release()
    }

    /// Parses the final `chunk`, and returns everything that was still buffered.
    pub fn finish(&mut self, chunk: &str) -> Parsed<'_> {
        self.read(chunk, true);
        self.release()
    }

    fn release(&mut self) -> Parsed<'_> {
        let stopped = self.state == State::Stopped;
        Parsed { text: &self.text, extras: mem::take(&mut self.extras), stopped }
    }

    fn read(&mut self, chunk: &str, is_last: bool) {
        self.text.clear();
        self.held += chunk;
        if !is_last && !self.is_worth_reading(chunk.len()) {
            return;
        }
        let mut held = mem::take(&mut self.held);
        let mut rest = held.as_str();
        while !rest.is_empty() {
            let before = (self.state, rest.len());
            rest = match self.state {
                State::Boundary => self.boundary(rest, is_last),
                State::Thinking(closer) => self.thinking(rest, closer, is_last),
                State::Answer => self.answer(rest, is_last),
                State::Call(format) => self.call(rest, format, is_last),
                State::Stopped => "",
            };
            if before == (self.state, rest.len()) {
                break;
            }
        }
        let done = held.len() - rest.len();
        held.drain(..done);
        (self.read_len, self.held) = (held.len(), held);
    }

    /// An unfinished call is parsed again from its start. To keep the total time linear, a long one
    /// is parsed only when it has grown by an eighth, or when its `new` bytes complete a marker
    /// that could follow it.
    fn is_worth_reading(&self, new: usize) -> bool {
        let (held, syntax) = (self.held.as_bytes(), &self.syntax);
        if self.read_len <= SHORT_HOLD || held.len() > self.read_len + self.read_len / 8 {
            return true;
        }
        let has_ended = |marker: &str| {
            let tail = &held[held.len().saturating_sub(new + marker.len() - 1)..];
            tail.windows(marker.len()).any(|window| window == marker.as_bytes())
        };
        let of_calls =
            syntax.format.into_iter().flat_map(|it| it.openers().iter().chain(it.closers()));
        let others = syntax.brackets.map(|it| it.close).into_iter().chain([START, MESSAGE_END]);
        // A lone bracket is too common in arguments.
        of_calls.copied().chain(others).filter(|marker| marker.len() > 1).any(has_ended)
    }

    // Each state takes what it can of `text`, and returns the rest.

    fn boundary<'a>(&mut self, text: &'a str, is_last: bool) -> &'a str {
        let mut cursor = Cursor(text);
        match self.markup(&mut cursor, is_last) {
            Ok(()) => {
                self.has_markup = true;
                cursor.0
            }
            Err(Fault::Short) if !is_last => text,
            // A truncated header that names no tool is dropped.
            Err(Fault::Short) if self.is_at_header(text) == Ok(true) && !text.contains("to=") => "",
            Err(_) => {
                self.state = State::Answer;
                let joins_words = self.has_text && !text.trim_start().is_empty();
                if self.has_markup && !joins_words { text.trim_start() } else { text }
            }
        }
    }

    fn markup(&mut self, cursor: &mut Cursor, is_last: bool) -> Reading<()> {
        let syntax = Arc::clone(&self.syntax);
        if syntax.is_harmony {
            return self.header(cursor);
        }
        if let Some(ReasoningMarkers { open, label, close, wrapper }) = syntax.brackets {
            if cursor.eat(open)? {
                cursor.eat(label)?;
                self.state = State::Thinking(close);
                return Ok(());
            }
            if cursor.eat(close)? || cursor.eat_any(wrapper)? {
                return Ok(());
            }
        }
        let format = syntax.format.ok_or(Fault::Wrong)?;
        let call = match self.calls {
            0 if self.needs_opener => return Err(Fault::Wrong),
            0 => CallFormat::read_bare(cursor, &syntax.tools)?,
            _ if cursor.eat_any(format.closers())? => return Ok(()),
            _ => format.read_next(cursor, &syntax.tools, is_last)?,
        };
        self.add_call(call);
        Ok(())
    }

    fn is_at_header(&self, text: &str) -> Reading<bool> {
        Ok(self.syntax.is_harmony && Cursor(text).sees(&[START, CHANNEL, "to="])?)
    }

    /// In Harmony a message's header has its channel and, before or after that, any recipient.
    fn header(&mut self, cursor: &mut Cursor) -> Reading<()> {
        if cursor.eat(MESSAGE_END)? {
            return Ok(());
        }
        if !self.is_at_header(cursor.0)? {
            return Err(Fault::Wrong);
        }
        let header = cursor.until(MESSAGE)?;
        let word_after = |sign| header.split_once(sign)?.1.split([' ', '<']).next();
        match (word_after("to="), word_after(CHANNEL)) {
            (Some(_), _) if self.syntax.format.is_none() => return Err(Fault::Wrong),
            (Some(recipient), _) => {
                let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
                self.add_call((name.into(), cursor.object()?));
            }
            (None, Some("analysis")) => self.state = State::Thinking(MESSAGE_END),
            (None, _) => self.state = State::Answer,
        }
        Ok(())
    }

    fn answer<'a>(&mut self, text: &'a str, is_last: bool) -> &'a str {
        let (before, found) = before_marker(text, &self.syntax.answer_ends, is_last);
        // The white space before a call belongs to it.
        let said = match (self.syntax.format, found) {
            (Some(format), Some(marker)) if format.openers().contains(&marker) => {
                self.state = State::Call(format);
                before.trim_end()
            }
            (_, Some(marker)) => {
                self.say(before);
                self.state = State::Boundary;
                return &text[before.len() + marker.len()..];
            }
            (Some(_), None) if !is_last => before.trim_end(),
            (_, None) => before,
        };
        self.say(said);
        &text[said.len()..]
    }

    fn call<'a>(&mut self, text: &'a str, format: CallFormat, is_last: bool) -> &'a str {
        let mut cursor = Cursor(text);
        _ = cursor.eat_any(format.openers());
        let after_opener = cursor.0;
        let rest = match format.read(&mut cursor, &self.syntax.tools, is_last) {
            Ok(call) => {
                self.add_call(call);
                return cursor.0;
            }
            Err(Fault::Short) if !is_last => return text,
            Err(Fault::Short) => "",
            Err(Fault::Wrong) => after_opener,
        };
        self.say(&text[..text.len() - rest.len()]);
        self.state = State::Answer;
        rest
    }

    fn say(&mut self, text: &str) {
        self.text += text;
        self.has_text |= !text.is_empty();
    }

    fn add_call(&mut self, (name, arguments): (String, Map<String, Value>)) {
        let id = calls::id_from([self.calls, self.syntax.salt]);
        self.extras.tool_calls.push(ToolCall::new(id, name, arguments.into()));
        (self.calls, self.has_markup) = (self.calls + 1, true);
        self.state = if self.syntax.stops_at_call { State::Stopped } else { State::Boundary };
    }
}

/// The text before the first of `markers`, and that marker. If none is found, the text excludes any
/// tail that could be the start of one.
fn before_marker<'a, 'm>(
    text: &'a str,
    markers: &[&'m str],
    is_last: bool,
) -> (&'a str, Option<&'m str>) {
    for (at, _) in text.char_indices() {
        let (before, rest) = text.split_at(at);
        if let Some(marker) = markers.iter().find(|&marker| rest.starts_with(marker)) {
            return (before, Some(marker));
        }
        if !is_last && markers.iter().any(|marker| marker.starts_with(rest)) {
            return (before, None);
        }
    }
    (text, None)
}
