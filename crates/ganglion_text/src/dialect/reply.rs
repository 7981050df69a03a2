//! Sets up a reply's parser according to how its prompt ends.

use serde_json::Value;

use super::{Dialect, EMPTY_ANALYSIS};
use crate::calls::{CallFormat, Tool};
use crate::hash::hash;
use crate::parser::{State, Syntax};
use crate::reasoning::{CHANNEL, MESSAGE, MESSAGE_END, ReasoningMarkers};
use crate::{Chat, ReplyParser, Steering, TextModel, ToolChoice};

impl TextModel {
    /// Creates a parser for the reply to a `prompt` from [`encode_request`](Self::encode_request).
    /// Tool call ids are derived from the prompt and `salt`.
    pub fn reply_parser(
        &self,
        prompt: &[u32],
        tools: &[Value],
        steering: &Steering,
        salt: u64,
    ) -> ReplyParser {
        let Dialect { format, brackets, .. } = *self.dialect();
        let is_harmony = format == CallFormat::Harmony;
        let opens_with_line_break = format == CallFormat::Glm;
        let tools = if steering.tool_choice == ToolChoice::None { &[] } else { tools };
        let format = Some(format).filter(|_| !tools.is_empty());

        let mut answer_ends = format.map_or(&[][..], CallFormat::openers).to_vec();
        answer_ends.extend(brackets.and_then(|brackets| brackets.wrapper.last()));
        answer_ends.extend(is_harmony.then_some(MESSAGE_END));
        let markers = format.into_iter().flat_map(CallFormat::markers);
        let tail = self.last_turn(prompt);
        let mut thought_ends = brackets.iter().map(|it| it.close).chain([EMPTY_ANALYSIS]);
        let syntax = Syntax {
            brackets,
            is_harmony,
            may_think: !thought_ends.any(|end| tail.trim_end().ends_with(end)),
            opens_with_line_break,
            format,
            tools: tools.iter().filter_map(Tool::of).collect(),
            stops_at_call: steering.one_call,
            answer_ends,
            tokens: markers.filter_map(|marker| self.vocabulary().id(marker)).collect(),
            salt: hash(prompt.iter().map(|&token| token.into()).chain([salt])),
        };
        let state = match self.open_thought(prompt) {
            Some(brackets) => State::Thinking(brackets.close),
            None if is_harmony || brackets.is_some() || format.is_some() => State::Boundary,
            None => State::Answer,
        };
        ReplyParser::new(syntax, state)
    }

    /// The markup tokens between a prompt with reasoning turned off and the first word of the
    /// answer. Empty except for gpt-oss's Harmony format.
    pub fn answer_opening(&self) -> Vec<u32> {
        let is_harmony = self.dialect().format == CallFormat::Harmony;
        let markup = if is_harmony { format!("{CHANNEL}final{MESSAGE}") } else { String::new() };
        self.parts.tokenizer.encode(&markup, &[]).unwrap_or_default()
    }

    /// Sets `parser` to continue from the last message of `chat`, which was encoded as `prompt`.
    /// Does nothing unless [`Chat::continue_final_message`] is set.
    pub fn resume_reply(&self, parser: &mut ReplyParser, chat: &Chat, prompt: &[u32]) {
        let Some(last) = chat.messages.last().filter(|_| chat.continue_final_message) else {
            return;
        };
        let (text, tail) = (last.plain_text(), self.last_turn(prompt));
        let text = text.trim_start();
        // An answer that merely mentions the opening marker is not reasoning.
        let thought =
            self.open_thought(prompt).filter(|it| text.is_empty() || text.starts_with(it.open));
        let (state, so_far) = match (tail.rsplit_once(MESSAGE), thought) {
            (Some((header, body)), _) if parser.syntax.is_harmony => {
                let is_analysis = header.ends_with("analysis");
                (if is_analysis { State::Thinking(MESSAGE_END) } else { State::Answer }, body)
            }
            (_, Some(ReasoningMarkers { open, label, close, .. })) => {
                let thought = tail.rsplit(open).next().unwrap_or_default();
                (State::Thinking(close), thought.strip_prefix(label).unwrap_or(thought))
            }
            _ => {
                let close = parser.syntax.brackets.map(|it| it.close);
                let answer = close.and_then(|close| text.rsplit(close).next()).unwrap_or(text);
                (if answer.trim().is_empty() { State::Boundary } else { State::Answer }, answer)
            }
        };
        parser.resume(state, !so_far.trim().is_empty());
    }

    /// The reasoning markers, if `prompt` ends inside a reasoning block.
    pub(super) fn open_thought(&self, prompt: &[u32]) -> Option<ReasoningMarkers> {
        let brackets = self.dialect().brackets?;
        let tail = self.last_turn(prompt);
        let (_, thought) = tail.rsplit_once(brackets.open)?;
        (!thought.contains(brackets.close)).then_some(brackets)
    }

    /// What follows the last control token, which no message's text can be part of.
    fn last_turn(&self, prompt: &[u32]) -> String {
        self.decode(prompt.rsplit(|&token| self.is_hidden(token)).next().unwrap_or_default())
    }
}
