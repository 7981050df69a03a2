//! Rewrites of the text before it is split into words.

use std::borrow::Cow;

use unicode_normalization::{UnicodeNormalization, is_nfc};

#[derive(Debug)]
pub(crate) enum Rewrite {
    Nfc,
    Prepend(String),
    Replace { from: String, to: String },
}

#[derive(Debug, Default)]
pub(crate) struct Normalizer(pub(crate) Vec<Rewrite>);

impl Normalizer {
    pub(crate) fn apply<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.apply_to_part(text, true)
    }

    /// Normalizes `text`, and moves the sorted `offsets` along with the characters they point at.
    pub(super) fn apply_tracking<'a>(&self, text: &'a str, offsets: &mut [usize]) -> Cow<'a, str> {
        let Some(&first) = offsets.first() else {
            return self.apply(text);
        };
        let mut normalized = self.apply(&text[..first]).into_owned();
        for index in 0..offsets.len() {
            let start = std::mem::replace(&mut offsets[index], normalized.len());
            let end = offsets.get(index + 1).copied().unwrap_or(text.len());
            normalized += &self.apply_to_part(&text[start..end], start == 0);
        }
        normalized.into()
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let owned = |rewrite: &Rewrite| match rewrite {
            Rewrite::Nfc => 0,
            Rewrite::Prepend(prefix) => prefix.capacity(),
            Rewrite::Replace { from, to } => from.capacity() + to.capacity(),
        };
        self.0.iter().map(|rewrite| size_of::<Rewrite>() + owned(rewrite)).sum()
    }

    fn apply_to_part<'a>(&self, part: &'a str, first: bool) -> Cow<'a, str> {
        self.0.iter().fold(part.into(), |text, rewrite| match rewrite {
            Rewrite::Nfc if !is_nfc(&text) => text.nfc().collect(),
            Rewrite::Prepend(prefix) if first && !text.is_empty() => {
                format!("{prefix}{text}").into()
            }
            Rewrite::Replace { from, to } => text.replace(from, to).into(),
            _ => text,
        })
    }
}
