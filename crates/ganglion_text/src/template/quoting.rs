//! Prevents control tokens in user-supplied text from being encoded as real control tokens.
//!
//! A template can move its input anywhere, so the input itself is labelled: a mark is inserted
//! after the first character of each control token. After rendering, the marks are removed and
//! their offsets recorded. The tokenizer then sees the same text as `transformers` would, but does
//! not match a control token at those offsets.

use serde_json::Value;

use crate::reasoning::BRACKETS;
use crate::tokenizer::Tokenizer;

/// A noncharacter, which Unicode sets aside for a program's own use.
pub(super) const MARK: char = '\u{FDD0}';
/// Follows a [`MARK`] that was in the input already.
pub(super) const ESCAPE: char = '\u{FDD1}';

pub(crate) struct Quoter<'a>(pub(crate) &'a Tokenizer);

/// Rendered text, with the offsets at which a control token is only being quoted.
pub(crate) struct Quoted {
    pub(crate) text: String,
    pub(crate) offsets: Vec<usize>,
}

impl Quoter<'_> {
    /// Marks every string in `value`, and returns roughly its size as JSON.
    pub(super) fn mark(&self, value: &mut Value) -> usize {
        self.mark_value(value, false)
    }

    /// How many bytes `text` takes once its control tokens are marked.
    pub(crate) fn marked_len(&self, text: &str) -> usize {
        let controls =
            text.char_indices().filter_map(|(at, _)| self.0.leading_control(&text[at..]));
        text.len() + 2 * MARK.len_utf8() * controls.count()
    }

    /// The brackets around a reply's reasoning are the model's own, and its template looks for them.
    pub(super) fn unmark_brackets(&self, reply: &mut String) {
        for bracket in BRACKETS {
            *reply = reply.replace(&self.mark_text(bracket, false), bracket);
        }
    }

    fn mark_value(&self, value: &mut Value, is_part: bool) -> usize {
        let punctuation = 4;
        punctuation
            + match value {
                Value::String(text) => {
                    *text = self.mark_text(text, is_part);
                    text.len()
                }
                Value::Array(items) => {
                    items.iter_mut().map(|item| self.mark_value(item, false)).sum()
                }
                Value::Object(fields) => {
                    let mut size = 0;
                    for (key, mut field) in std::mem::take(fields) {
                        size += key.len() + self.mark_value(&mut field, key == "text");
                        fields.insert(self.mark_text(&key, false), field);
                    }
                    size
                }
                _ => 0,
            }
    }

    /// Templates join a message's parts, so in a part even the beginning of a token is marked.
    fn mark_text(&self, text: &str, is_part: bool) -> String {
        let trimmed = text.trim_end();
        let mut marked = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            marked.push(character);
            let unfinished = || at < trimmed.len() && self.0.begins_control(&trimmed[at..]);
            if character == MARK {
                marked.push(ESCAPE);
            } else if self.0.leading_control(&text[at..]).is_some() || is_part && unfinished() {
                // Doubled, so that it cannot be taken for an escaped mark whatever follows.
                marked.extend([MARK, MARK]);
            }
        }
        marked
    }
}

impl Quoted {
    pub(super) fn unmark(marked: &str) -> Self {
        let mut quoted = Self { text: String::with_capacity(marked.len()), offsets: Vec::new() };
        let mut characters = marked.chars().peekable();
        while let Some(character) = characters.next() {
            if character != MARK || characters.next_if_eq(&ESCAPE).is_some() {
                quoted.text.push(character);
            } else {
                characters.next_if_eq(&MARK);
                quoted.offsets.extend(quoted.text.char_indices().next_back().map(|(at, _)| at));
            }
        }
        quoted.offsets.dedup();
        quoted
    }
}
