//! Asking a model for a reply in its own dialect.
//!
//! Callers write chats as OpenAI's clients do, and templates differ in what they make of that. What
//! a template needs is told from its source, by what it mentions.

mod arguments;
mod frame;
mod history;
mod lark;
mod spelling;
mod steering;

use serde_json::{Map, Value};
use spelling::Place;
pub use steering::Steering;

use crate::calls::{CallFormat, Tool};
use crate::hash::hash;
use crate::parser::{State, Syntax};
use crate::reasoning::{Brackets, MESSAGE_END};
use crate::template::{Quoted, Template};
use crate::tokenizer::Vocabulary;
use crate::{Chat, EncodedChat, Message, ReplyParser, TextError, TextModel, ToolChoice};

/// Ends a prompt in Harmony that the model is to answer without thinking.
const EMPTY_ANALYSIS: &str = "<|channel|>analysis<|message|><|end|><|start|>assistant";

/// What is particular to one model's chats.
#[derive(Debug)]
pub(crate) struct Dialect {
    format: CallFormat,
    brackets: Option<Brackets>,
    /// Whether the template tells the model of its tools.
    writes_tools: bool,
    /// Whether it writes a message's `tool_calls`.
    writes_calls: bool,
    /// Whether it wants results in the message that made the calls, as Gemma 4's first did.
    nests_results: bool,
    knows_developer: bool,
    /// The variable that switches thinking.
    switch: &'static str,
    /// The values of `reasoning_effort` that it names.
    efforts: Vec<&'static str>,
}

impl Dialect {
    pub(crate) fn of(template: Option<&Template>, vocabulary: &Vocabulary) -> Self {
        let mentions = |text: &str| template.is_some_and(|template| template.mentions(text));
        let quotes =
            |word: &str| mentions(&format!("'{word}'")) || mentions(&format!("\"{word}\""));
        let format = CallFormat::of(mentions);
        let writes_tools = format != CallFormat::Hermes || mentions("tools");
        Self {
            format,
            brackets: Brackets::of(mentions, vocabulary),
            writes_tools,
            writes_calls: writes_tools && mentions("tool_calls"),
            nests_results: mentions("tool_responses") && !mentions("tool_call_id"),
            knows_developer: quotes("developer"),
            switch: if mentions("enable_thinking") { "enable_thinking" } else { "thinking" },
            efforts: steering::EFFORTS.into_iter().filter(|effort| quotes(effort)).collect(),
        }
    }

    /// Gemma ends a turn of calls with the token that opens their results.
    pub(crate) fn end_token(&self, vocabulary: &Vocabulary) -> Option<u32> {
        vocabulary.id("<|tool_response>").filter(|_| self.format == CallFormat::Gemma)
    }
}

impl TextModel {
    /// The prompt that asks for a reply to `chat`, which may be in the shape of OpenAI's API.
    ///
    /// Unlike [`encode_chat`](Self::encode_chat), it adapts the chat to the template, and itself
    /// writes the tools and calls that the template would pass over.
    ///
    /// # Errors
    ///
    /// As `encode_chat`. Also if `steering` names an unknown effort or tool, a call in the history
    /// cannot be read, or the tools would not reach the model.
    pub fn encode_request(
        &self,
        chat: &Chat,
        steering: &Steering,
    ) -> Result<EncodedChat, TextError> {
        let dialect = self.dialect();
        let mut chat = history::adapt(chat, dialect)?;
        let thinks = steering.apply(&mut chat, dialect)?;
        let mut quoted = self.render_with_instructions(&mut chat)?;
        if thinks == Some(false) && chat.add_generation_prompt {
            let tokens = self.tokenize(&quoted)?;
            if dialect.format == CallFormat::Harmony {
                quoted.text += EMPTY_ANALYSIS;
            } else if let Some(brackets) = self.open_thought(&tokens) {
                quoted.text += &format!("\n{}\n\n", brackets.close);
            } else {
                return Ok(EncodedChat { text: quoted.text, tokens });
            }
        }
        Ok(EncodedChat { tokens: self.tokenize(&quoted)?, text: quoted.text })
    }

    /// A parser for the reply to a `prompt` from [`encode_request`](Self::encode_request). The ids
    /// of its calls follow from the prompt and `salt`.
    pub fn reply_parser(
        &self,
        prompt: &[u32],
        tools: &[Value],
        steering: &Steering,
        salt: u64,
    ) -> ReplyParser {
        let Dialect { format, brackets, .. } = *self.dialect();
        let is_harmony = format == CallFormat::Harmony;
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

    /// Renders `chat` so that all of its system messages are in the prompt.
    fn render_with_instructions(&self, chat: &mut Chat) -> Result<Quoted, TextError> {
        let rendered = self.render_with_tools(chat);
        // A template that takes one after the first takes them all, so only the last is looked for.
        let last = chat.messages.iter().skip(1).rfind(|message| history::instructs(message));
        let is_lost = |text: &str| !rendered.as_ref().is_ok_and(|it| it.text.contains(text.trim()));
        if !last.and_then(Message::text).is_some_and(is_lost) {
            return rendered;
        }
        drop(rendered);
        chat.messages = history::fold_instructions(std::mem::take(&mut chat.messages));
        self.render_with_tools(chat)
    }

    /// Renders `chat` so that its tools are in the prompt.
    fn render_with_tools(&self, chat: &Chat) -> Result<Quoted, TextError> {
        let dialect = self.dialect();
        let tools = chat.tools.iter().flatten().filter_map(Tool::of);
        // JSON may spell any other name in its own way.
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "_-.".contains(it);
        let name = tools.map(|tool| tool.name).find(|name| name.chars().all(is_plain));
        let render = |place| {
            let amend = |context: &mut Map<_, _>| spelling::amend(context, dialect, place);
            let quoted = self.render_checked(chat, &amend)?;
            if name.as_ref().is_some_and(|name| !quoted.text.contains(name)) {
                let reason = "it leaves the tools out of the prompt; send none".into();
                return Err(TextError::ChatRejected { reason });
            }
            Ok(quoted)
        };
        match render(Place::System) {
            // Some templates refuse a system message, and some pass over it.
            Err(_) if !dialect.writes_tools && chat.tools.is_some() => render(Place::User),
            rendered => rendered,
        }
    }

    /// The brackets of a thought that `prompt` leaves open.
    fn open_thought(&self, prompt: &[u32]) -> Option<Brackets> {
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
