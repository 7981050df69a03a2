//! The markup with which a reply sets its reasoning apart from its answer.
//!
//! Where that is made of control tokens, a reply still shows them, or the two would run together.
//! When the reply comes back as an earlier turn, the template is given it in the form it expects.

use serde_json::{Map, Value};

use crate::tokenizer::Vocabulary;

/// Templates look for these in an assistant's content.
pub(crate) const BRACKETS: [&str; 6] =
    ["<think>", "</think>", "<|channel>", "<channel|>", "[THINK]", "[/THINK]"];

/// In Harmony, which gpt-oss speaks, a reply is several messages. Each is on a channel.
const HARMONY: [&str; 5] = ["<|start|>", CHANNEL, "<|constrain|>", MESSAGE, MESSAGE_END];
const HARMONY_ENDS: [&str; 2] = ["<|return|>", "<|call|>"];
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const MESSAGE_END: &str = "<|end|>";

/// How one vocabulary marks reasoning.
#[derive(Debug)]
pub(crate) struct Reasoning {
    shown: Vec<u32>,
    /// Empty unless it speaks Harmony.
    harmony_ends: Vec<u32>,
}

impl Reasoning {
    pub(crate) fn of(vocabulary: &Vocabulary) -> Self {
        let id = |text| vocabulary.id(text);
        let ends: Option<Vec<_>> = HARMONY_ENDS.into_iter().map(id).collect();
        let harmony = HARMONY.into_iter().filter(|_| ends.is_some());
        let shown = BRACKETS.into_iter().chain(harmony).filter_map(id).collect();
        Self { shown, harmony_ends: ends.unwrap_or_default() }
    }

    /// Whether `token` divides a reply, and so is shown and does not end it.
    pub(crate) fn is_divider(&self, token: u32) -> bool {
        self.shown.contains(&token)
    }

    pub(crate) fn end_tokens(&self) -> &[u32] {
        &self.harmony_ends
    }

    /// Divides a reply in Harmony into the fields `thinking` and `content`.
    pub(crate) fn separate(&self, reply: &mut Map<String, Value>) {
        let content = reply.get("content").and_then(Value::as_str).unwrap_or_default();
        if self.harmony_ends.is_empty() || !content.starts_with(CHANNEL) {
            return;
        }
        let (mut thinking, mut answer) = (String::new(), String::new());
        for (header, text) in content.split(MESSAGE_END).filter_map(|it| it.split_once(MESSAGE)) {
            *if header.ends_with("analysis") { &mut thinking } else { &mut answer } += text;
        }
        reply.insert("content".into(), answer.into());
        if !thinking.is_empty() {
            reply.entry("thinking").or_insert(thinking.into());
        }
    }
}
