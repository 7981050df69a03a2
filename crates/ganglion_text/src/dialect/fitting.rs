//! Finds the smallest change to a chat that makes its template render all of it.
//!
//! A template may reject a history, or silently drop part of it. To detect dropped parts, the
//! template also renders an outline of the chat, in which each text and each call's name is
//! replaced by a numbered label.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use serde_json::{Map, Value, json};

use super::repairs::{self, ATTEMPTS, Repair};
use super::spelling::{self, Place};
use super::{call_ids, descriptions, history};
use crate::calls::{CallFormat, Tool};
use crate::template::Quoted;
use crate::{Chat, Message, TextError, TextModel, chat};

/// Comes before each number in an outline. No template escapes digits or changes their case.
const LABEL: &str = "80417263";

pub(super) struct HistoryAdapter<'a> {
    pub(super) model: &'a TextModel,
    pub(super) original: &'a Chat,
    /// The tools and variables for the template. Each rendering puts its own messages in.
    pub(super) chat: Chat,
    /// What each rendering may take, in bytes.
    pub(super) memory: usize,
}

impl HistoryAdapter<'_> {
    /// Renders the chat with the first set of repairs that loses nothing, or else with the set that
    /// loses least.
    pub(super) fn render(mut self) -> Result<Quoted, TextError> {
        let (outline, labels) = outline(history::adapt(self.original, self.model.dialect())?);
        let is_lone_question = matches!(&outline[..], [only] if only.role == "user");
        let (mut tried, mut best) = (BTreeSet::new(), None::<(usize, &[Repair])>);
        let mut failure = TextError::NoTemplate;
        for repairs in ATTEMPTS {
            let messages = self.repaired(repairs)?;
            if !tried.insert(BuildHasherDefault::<DefaultHasher>::new().hash_one(&messages)) {
                continue;
            }
            let mut rendered = self.prompt(messages);
            if repairs.is_empty() && rendered.is_err() && self.simplify_tools() {
                rendered = self.prompt(self.repaired(repairs)?);
            }
            match rendered {
                Ok(prompt) => {
                    let outline = self.repair(outline.clone(), repairs);
                    let lost = if is_lone_question { 0 } else { self.count_lost(outline, labels) };
                    if lost == 0 {
                        return Ok(prompt);
                    }
                    best = best.filter(|&(least, _)| least <= lost).or(Some((lost, repairs)));
                }
                Err(error @ TextError::OutOfMemory { .. }) => return Err(error),
                Err(error) => failure = error,
            }
        }
        self.prompt(self.repaired(best.ok_or(failure)?.1)?)
    }

    /// The chat's messages after `repairs`. They are made anew each time, so that only one copy is held.
    fn repaired(&self, repairs: &[Repair]) -> Result<Vec<Message>, TextError> {
        Ok(self.repair(history::adapt(self.original, self.model.dialect())?, repairs))
    }

    fn repair(&self, messages: Vec<Message>, repairs: &[Repair]) -> Vec<Message> {
        let mut messages = repairs::apply(repairs, messages, self.original.continue_final_message);
        match self.model.dialect().format {
            CallFormat::Harmony => history::place_text_for_harmony(messages),
            CallFormat::Kimi => {
                call_ids::number_for_kimi(&mut messages);
                messages
            }
            _ => messages,
        }
    }

    fn prompt(&mut self, messages: Vec<Message>) -> Result<Quoted, TextError> {
        let prompt = self.render_messages(messages)?;
        if self.original.continue_final_message { chat::cut_at_tag(prompt) } else { Ok(prompt) }
    }

    /// How many of an outline's `labels` the template omits. Returns `labels + 1` if it omits the
    /// tools or fails.
    fn count_lost(&mut self, outline: Vec<Message>, labels: usize) -> usize {
        let Ok(Quoted { text, .. }) = self.render_messages(outline) else { return labels + 1 };
        let numbers =
            text.split(LABEL).skip(1).filter_map(|rest| rest.split_once('.')?.0.parse().ok());
        labels - numbers.filter(|&number: &usize| number < labels).collect::<BTreeSet<_>>().len()
    }

    /// Simplifies the tools if the template fails on them. Returns whether that fixed the failure.
    fn simplify_tools(&mut self) -> bool {
        let question = || vec![Message::user("Hello")];
        if self.chat.tools.is_none() || self.render_messages(question()).is_ok() {
            return false;
        }
        let mut tools = self.chat.tools.take().unwrap_or_default();
        let has_helped = descriptions::simplify(&mut tools, |tool| {
            self.chat.tools = Some(vec![tool.clone()]);
            self.render_messages(question()).is_ok()
        });
        self.chat.tools = Some(tools);
        has_helped
    }

    /// Renders `messages` so that the tools are in the prompt.
    fn render_messages(&mut self, messages: Vec<Message>) -> Result<Quoted, TextError> {
        self.chat.messages = messages;
        let (chat, dialect) = (&self.chat, self.model.dialect());
        let tools = chat.tools.iter().flatten().filter_map(Tool::of);
        // Other characters may be escaped in JSON, so such names cannot be searched for.
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "_-.".contains(it);
        let name = tools.map(|tool| tool.name).find(|name| name.chars().all(is_plain));
        let render = |place| {
            let amend = |context: &mut Map<_, _>| spelling::amend(context, dialect, place);
            let quoted = self.model.render_checked(chat, &amend, self.memory)?;
            if name.as_ref().is_some_and(|name| !quoted.text.contains(name)) {
                let reason = "it leaves the tools out of the prompt; remove the tools".into();
                return Err(TextError::ChatRejected { reason });
            }
            Ok(quoted)
        };
        let rendered = match render(Place::System) {
            // Some templates reject a system message, and some ignore it.
            Err(_) if !dialect.writes_tools && chat.tools.is_some() => render(Place::User),
            rendered => rendered,
        };
        self.chat.messages = Vec::new();
        rendered
    }
}

/// The outline of `messages`, and how many labels it has.
fn outline(mut messages: Vec<Message>) -> (Vec<Message>, usize) {
    let mut count = 0;
    let mut label = || {
        count += 1;
        Value::from(format!("{LABEL}{}.", count - 1))
    };
    for message in &mut messages {
        message.content = Some(if message.is_blank() { "".into() } else { label() });
        let calls = message.fields.get_mut("tool_calls").and_then(Value::as_array_mut);
        for call in calls.into_iter().flatten() {
            call["function"] = json!({"name": label(), "arguments": {}});
        }
        // A tool's name must appear in the prompt only if its definition was rendered.
        message.fields.get_mut("name").into_iter().for_each(|name| *name = "_".into());
        // Templates drop earlier reasoning on purpose.
        message.fields.retain(|name, _| !chat::THOUGHT_FIELDS.contains(&name.as_str()));
    }
    (messages, count)
}
