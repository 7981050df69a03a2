//! The markers that separate a reply's reasoning from its answer.
//!
//! If the markers are control tokens, decoding keeps them, because otherwise the reasoning and the
//! answer would run together. When such text is sent back as an earlier turn, it is converted to
//! the form that the template expects.

use serde_json::{Map, Value};

use crate::tokenizer::Vocabulary;

/// Templates look for these in an assistant's content.
pub(crate) const BRACKETS: [&str; 6] =
    ["<think>", "</think>", "<|channel>", "<channel|>", "[THINK]", "[/THINK]"];

/// In Harmony, gpt-oss's chat format, a reply is several messages, each on a named channel.
const HARMONY: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, MESSAGE_END];
const HARMONY_ENDS: [&str; 2] = ["<|return|>", "<|call|>"];
pub(crate) const START: &str = "<|start|>";
pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const CONSTRAIN: &str = "<|constrain|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const MESSAGE_END: &str = "<|end|>";

/// The markers that a model writes around its reasoning.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ReasoningMarkers {
    pub(crate) open: &'static str,
    /// A word that follows the opening.
    pub(crate) label: &'static str,
    pub(crate) close: &'static str,
    /// What it writes before and after the answer that follows, if anything.
    pub(crate) wrapper: &'static [&'static str],
}

impl ReasoningMarkers {
    /// Those that a template mentions, or else that its vocabulary has a token for.
    pub(crate) fn of(mentions: impl Fn(&str) -> bool, vocabulary: &Vocabulary) -> Option<Self> {
        let pair = |open, close| Self { open, label: "", close, wrapper: &[] };
        // The wrapper is Granite 3.3's, and the sentences are Granite 3.2's.
        let is_wrapped = mentions("<response></response>");
        let wrapper: &[_] = if is_wrapped { &["<response>", "</response>"] } else { &[] };
        let all = [
            Self { label: "thought", ..pair("<|channel>", "<channel|>") },
            Self { wrapper, ..pair("<think>", "</think>") },
            pair("[THINK]", "[/THINK]"),
            pair("Here is my thought process:", "Here is my response:"),
        ];
        let has_token = |it: &Self| vocabulary.id(it.close).is_some();
        all.into_iter().find(|it| mentions(it.close)).or_else(|| all.into_iter().find(has_token))
    }
}

/// How one vocabulary marks reasoning.
#[derive(Debug)]
pub(crate) struct Reasoning {
    shown: Vec<u32>,
    /// Empty unless the model uses Harmony.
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

    /// Whether `token` is a reasoning marker, which is kept in decoded text and does not end the
    /// reply.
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
