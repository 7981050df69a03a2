//! Adapts a request to a model's chat format, called its dialect here.
//!
//! Callers write chats in the format of OpenAI's API, and templates differ in how much of it they
//! support. A template's needs are detected by searching its source for markers and variable names.

mod arguments;
mod budget;
mod call_ids;
mod descriptions;
mod fitting;
mod frame;
mod history;
mod lark;
mod repairs;
mod reply;
mod spelling;
mod steering;

use fitting::HistoryAdapter;
pub use steering::Steering;

use crate::calls::CallFormat;
use crate::reasoning::ReasoningMarkers;
use crate::template::Template;
use crate::tokenizer::Vocabulary;
use crate::{Chat, EncodedChat, TextError, TextModel};

/// Appended to a Harmony prompt to make the model answer without reasoning.
const EMPTY_ANALYSIS: &str = "<|channel|>analysis<|message|><|end|><|start|>assistant";

/// The conventions of one model's chat template.
#[derive(Debug)]
pub(crate) struct Dialect {
    format: CallFormat,
    brackets: Option<ReasoningMarkers>,
    /// Whether the template renders the tool definitions.
    writes_tools: bool,
    /// Whether it writes a message's `tool_calls`.
    writes_calls: bool,
    /// Whether it wants results in the message that made the calls, as Gemma 4's first did.
    nests_results: bool,
    /// Whether it joins a call's arguments to a string, as `DeepSeek`'s own do.
    wants_arguments_as_text: bool,
    /// Whether it treats any message with non-null content as a text turn, as DeepSeek's first
    /// templates do.
    wants_null_beside_calls: bool,
    /// Whether reasoning is turned off by `/no_think` in the system message.
    has_switch_in_text: bool,
    knows_developer: bool,
    /// Whether it writes a content part of the type `thinking`, as Ministral 3's does.
    reads_thought_parts: bool,
    /// The template variable that turns reasoning on or off.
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
        let writes_tools =
            !(format == CallFormat::Hermes || format.is_deepseek()) || mentions("tools");
        Self {
            format,
            brackets: ReasoningMarkers::of(mentions, vocabulary),
            writes_tools,
            writes_calls: (writes_tools || format.is_deepseek()) && mentions("tool_calls"),
            nests_results: mentions("tool_responses") && !mentions("tool_call_id"),
            wants_arguments_as_text: format.is_deepseek() && !mentions("tojson"),
            wants_null_beside_calls: format.is_deepseek() && mentions("['content'] is not none"),
            has_switch_in_text: format == CallFormat::Nemotron && mentions(spelling::NO_THINK),
            knows_developer: quotes("developer"),
            reads_thought_parts: mentions("[THINK]") && quotes("thinking"),
            switch: if mentions("enable_thinking") { "enable_thinking" } else { "thinking" },
            efforts: steering::EFFORTS.into_iter().filter(|effort| quotes(effort)).collect(),
        }
    }

    /// Tokens that end a reply because they open the next turn: a tool result or a user message.
    pub(crate) fn end_tokens(&self, vocabulary: &Vocabulary) -> Vec<u32> {
        let texts: &[_] = match self.format {
            CallFormat::Gemma => &["<|tool_response>"],
            CallFormat::Glm => &["<|observation|>", "<|user|>"],
            _ => &[],
        };
        texts.iter().filter_map(|text| vocabulary.id(text)).collect()
    }
}

impl TextModel {
    /// Renders and tokenizes the prompt for a reply to `chat`, which may be in the format of
    /// OpenAI's API.
    ///
    /// Unlike [`encode_chat`](Self::encode_chat), this always adapts the chat to the template, and
    /// writes out any tools and calls that the template would ignore.
    ///
    /// # Errors
    ///
    /// As `encode_chat`. Also if `steering` names an unknown reasoning effort or tool, the tools
    /// cannot be put in the prompt, or the chat is too large for [`Steering::context`].
    pub fn encode_request(
        &self,
        chat: &Chat,
        steering: &Steering,
    ) -> Result<EncodedChat, TextError> {
        let Some(context) = steering.context else {
            return self.encode_adapted(chat, steering, usize::MAX);
        };
        let (messages, tools) = (chat.messages.iter(), chat.tools.as_deref().unwrap_or_default());
        let memory = self.check_chat_size(messages.clone(), tools, &chat.variables, context)?;
        self.encode_adapted(chat, steering, memory).map_err(|error| match error {
            TextError::OutOfMemory { .. } => {
                self.explain_size(messages, tools, &chat.variables, context)
            }
            other => other,
        })
    }

    /// The template may take `memory` bytes.
    fn encode_adapted(
        &self,
        chat: &Chat,
        steering: &Steering,
        memory: usize,
    ) -> Result<EncodedChat, TextError> {
        let dialect = self.dialect();
        let (tools, variables) = (chat.tools.clone(), chat.variables.clone());
        let mut rest = Chat { messages: Vec::new(), tools, variables, ..*chat };
        rest.tools.iter_mut().flatten().for_each(|it| descriptions::complete(it, dialect.format));
        let thinks = steering.apply(&mut rest, dialect)?;
        let mut quoted =
            HistoryAdapter { model: self, original: chat, chat: rest, memory }.render()?;
        steering.context.map_or(Ok(()), |context| self.check_text_size(&quoted.text, context))?;
        if thinks == Some(false) && chat.opens_turn() {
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
}
