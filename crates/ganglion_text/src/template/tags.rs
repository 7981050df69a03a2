//! Finds a template's tags as `minijinja`'s lexer does, without recursion.

use std::ops::Range;

/// A `{{ }}` or a `{% %}`.
#[derive(Default)]
pub(super) struct Tag {
    /// Where its code is, without the signs that control white space.
    pub code: Range<usize>,
    /// Whether it is a `{% %}`, and whole.
    pub is_statement: bool,
    /// At least the depth of its syntax tree.
    pub depth: usize,
    /// The most brackets that are open at once.
    pub brackets: usize,
    /// In bytes.
    pub longest_name: usize,
}

/// The tags of `source`, up to the first unclosed one, where the parser stops too.
pub(super) fn tags(source: &str) -> impl Iterator<Item = Tag> {
    let mut rest = source;
    std::iter::from_fn(move || {
        loop {
            rest = rest.split_once('{')?.1;
            let (code, end) = match rest.split_at_checked(1) {
                Some(("{", code)) => (unsigned(code), "}}"),
                Some(("%", code)) if let Some(raw) = after_bare(code, "raw") => {
                    let mut starts = raw.match_indices("{%");
                    rest = starts.find_map(|(at, _)| after_bare(&raw[at + 2..], "endraw"))?;
                    continue;
                }
                Some(("%", code)) => (unsigned(code), "%}"),
                Some(("#", comment)) => {
                    rest = comment.split_once("#}")?.1;
                    continue;
                }
                _ => continue,
            };
            let tag = scan(source, source.len() - code.len(), end);
            let after = unsigned(&source[tag.code.end..]).strip_prefix(end);
            rest = after.unwrap_or_default();
            return Some(Tag { is_statement: after.is_some() && end == "%}", ..tag });
        }
    })
}

/// Measures the code from `start` up to the sign `end`.
///
/// Each word or sign may add a level to the tree, as in `- - 1` or `a.b.c`. A comma starts again from
/// the level of its bracket, and what follows a bracket is counted on from the deepest item inside.
fn scan(source: &str, start: usize, end: &str) -> Tag {
    let (mut rest, mut depth, mut tag) = (&source[start..], 0, Tag::default());
    // For each open bracket: the depth at which its items start, and the most that one has reached.
    let mut brackets: Vec<(usize, usize)> = Vec::new();
    loop {
        rest = rest.trim_ascii_start();
        let is_end = brackets.is_empty() && unsigned(rest).starts_with(end);
        let Some(first) = rest.chars().next().filter(|_| !is_end) else { break };
        depth += 1;
        tag.depth = tag.depth.max(depth);
        match (first, brackets.last_mut()) {
            ('(' | '[' | '{', _) => brackets.push((depth, depth)),
            (',', Some((start, reached))) => (*reached, depth) = (depth.max(*reached), *start),
            (')' | ']' | '}', _) => match brackets.pop() {
                Some((_, reached)) => depth = depth.max(reached),
                None => break,
            },
            _ => {}
        }
        tag.brackets = tag.brackets.max(brackets.len());
        let token;
        (token, rest) = split_token(rest);
        tag.longest_name = tag.longest_name.max(if is_word(first) { token.len() } else { 0 });
    }
    Tag { code: start..source.len() - rest.len(), ..tag }
}

/// The string, number, word or sign that `text` starts with, and the rest.
pub(super) fn split_token(text: &str) -> (&str, &str) {
    let rest = match text.as_bytes() {
        [quote @ (b'\'' | b'"'), ..] => after_string(&text[1..], char::from(*quote)),
        [b'0'..=b'9', ..] => after_number(text),
        [b'=' | b'!' | b'<' | b'>', b'=', ..] | [b'*', b'*', ..] | [b'/', b'/', ..] => &text[2..],
        _ if text.starts_with(is_word) => text.trim_start_matches(is_word),
        _ => &text[text.ceil_char_boundary(1)..],
    };
    text.split_at(text.len() - rest.len())
}

pub(super) fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// A number ends where its digits do, even if a word follows at once, as in `1if a`.
fn after_number(text: &str) -> &str {
    let is_digit = |character: char| character.is_ascii_digit() || character == '_';
    match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => {
            return text[2..].trim_start_matches(|it: char| it.is_ascii_hexdigit() || it == '_');
        }
        [b'0', b'b' | b'B' | b'o' | b'O', ..] => return text[2..].trim_start_matches(is_digit),
        _ => {}
    }
    let mut rest = text.trim_start_matches(is_digit);
    if let Some(fraction) = rest.strip_prefix('.')
        && !fraction.starts_with(|first| is_word(first) && !first.is_ascii_digit())
    {
        rest = fraction.trim_start_matches(is_digit);
    }
    let power = rest.strip_prefix(['e', 'E']).map(unsigned);
    power.map_or(rest, |power| power.trim_start_matches(is_digit))
}

/// What follows the closing `quote`.
fn after_string(text: &str, quote: char) -> &str {
    let mut characters = text.chars();
    while let Some(character) = characters.next().filter(|&character| character != quote) {
        if character == '\\' {
            characters.next();
        }
    }
    characters.as_str()
}

/// What follows the statement that `code` starts with, if that is `name` alone.
fn after_bare<'a>(code: &'a str, name: &str) -> Option<&'a str> {
    let rest = unsigned(code).trim_ascii_start().strip_prefix(name)?;
    unsigned(rest.trim_ascii_start()).strip_prefix("%}")
}

fn unsigned(text: &str) -> &str {
    text.strip_prefix(['-', '+']).unwrap_or(text)
}
