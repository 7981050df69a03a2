//! Tokens that are found in the text as they are written, before any merging: control tokens, and
//! others that were added to the vocabulary after its training.

use std::ops::Range;

use serde::Deserialize;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct AddedToken {
    pub(crate) id: u32,
    pub(crate) content: String,
    #[serde(rename = "special")]
    pub(crate) control: bool,
    /// It is looked for in the normalized text.
    pub(crate) normalized: bool,
    /// It does not match next to a letter or digit.
    pub(crate) single_word: bool,
    /// It swallows the white space before it.
    pub(crate) lstrip: bool,
    /// It swallows the white space after it.
    pub(crate) rstrip: bool,
}

pub(super) enum Fragment {
    Token(u32),
    Text(Range<usize>),
}

/// Tokens that are looked for together: the leftmost wins, and of those the longest.
#[derive(Debug)]
pub(crate) struct AddedSet {
    /// Sorted by content.
    tokens: Vec<AddedToken>,
    first_bytes: [bool; 256],
}

impl AddedSet {
    pub(crate) fn new(tokens: impl IntoIterator<Item = AddedToken>) -> Self {
        let mut tokens: Vec<_> =
            tokens.into_iter().filter(|token| !token.content.is_empty()).collect();
        tokens.sort_by(|a, b| a.content.cmp(&b.content));
        tokens.shrink_to_fit();
        let mut first_bytes = [false; 256];
        for token in &tokens {
            first_bytes[usize::from(token.content.as_bytes()[0])] = true;
        }
        Self { tokens, first_bytes }
    }

    /// Divides `text[range]` into tokens and the text between them. A control token is not matched
    /// over any of the sorted `quoted` offsets.
    pub(super) fn split(
        &self,
        text: &str,
        range: Range<usize>,
        quoted: &[usize],
        fragments: &mut Vec<Fragment>,
    ) {
        let text = &text[..range.end];
        let (mut gap, mut at) = (range.start, range.start);
        while at < text.len() {
            let allowed = |token: &AddedToken| {
                let next_quote = quoted.get(quoted.partition_point(|&offset| offset < at));
                !token.control
                    || next_quote.is_none_or(|&offset| offset >= at + token.content.len())
            };
            let Some(token) = self.longest(&text.as_bytes()[at..], allowed) else {
                at += 1;
                continue;
            };
            let (before, after) = (&text[range.start..at], &text[at + token.content.len()..]);
            at += token.content.len();
            if token.single_word && (before.ends_with(is_in_word) || after.starts_with(is_in_word))
            {
                continue;
            }
            let before = &before[(gap - range.start).min(before.len())..];
            let kept = if token.lstrip { before.trim_end() } else { before };
            fragments.extend([Fragment::Text(gap..gap + kept.len()), Fragment::Token(token.id)]);
            gap = if token.rstrip { text.len() - after.trim_start().len() } else { at };
            at = gap;
        }
        fragments.push(Fragment::Text(gap..text.len()));
    }

    pub(super) fn heap_bytes(&self) -> usize {
        // An allocator rounds each small string up, and puts a header before it.
        let size = |token: &AddedToken| size_of::<AddedToken>() + token.content.len() + 32;
        size_of::<Self>() + self.tokens.iter().map(size).sum::<usize>()
    }

    /// The longest allowed token that `text` starts with.
    pub(super) fn longest(
        &self,
        text: &[u8],
        allowed: impl Fn(&AddedToken) -> bool,
    ) -> Option<&AddedToken> {
        if !self.first_bytes[usize::from(*text.first()?)] {
            return None;
        }
        let (mut tokens, mut longest) = (&self.tokens[..], None);
        for (depth, byte) in text.iter().enumerate() {
            let order = |token: &AddedToken| token.content.as_bytes().get(depth).cmp(&Some(byte));
            tokens = &tokens[tokens.partition_point(|token| order(token).is_lt())..];
            tokens = &tokens[..tokens.partition_point(|token| order(token).is_eq())];
            let Some(shortest) = tokens.first() else { break };
            if shortest.content.len() == depth + 1 && allowed(shortest) {
                longest = Some(shortest);
            }
        }
        longest
    }

    /// Whether some token starts with `text`.
    pub(super) fn has_prefix(&self, text: &str) -> bool {
        let index = self.tokens.partition_point(|token| token.content.as_str() < text);
        self.tokens.get(index).is_some_and(|token| token.content.starts_with(text))
    }
}

fn is_in_word(character: char) -> bool {
    regex_syntax::is_word_character(character)
}
