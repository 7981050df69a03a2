//! Rewrites a user's Lark grammar for `llguidance`: token names become ids, and `@answer` and each
//! `%json` become references to separate grammars.

use std::fmt::Write;

use serde::de::IgnoredAny;
use serde_json::Deserializer;

use super::GrammarError;
use crate::TextModel;

/// Rewrites Lark `source`, preserving line numbers. `answer` names the embedded grammar, if any.
/// Without a model in `text`, every token name is assumed to exist. `add_schema` takes the text of
/// a schema and returns the name of its grammar.
pub(super) fn lark(
    source: &str,
    answer: Option<&str>,
    text: Option<&TextModel>,
    mut add_schema: impl FnMut(&str) -> Result<String, GrammarError>,
) -> Result<String, GrammarError> {
    let (mut rest, mut written) = (source, String::with_capacity(source.len()));
    let mut breaks = 0;
    while !rest.is_empty() {
        let at_line = |cause: String| {
            let line = 1 + source[..source.len() - rest.len()].matches('\n').count();
            GrammarError::invalid(format_args!("line {line}: {cause}"))
        };
        let (lexeme, mut after) = rest.split_at(lexeme_length(rest));
        if lexeme == "%json" {
            let mut values = Deserializer::from_str(after).into_iter::<IgnoredAny>();
            (values.next().transpose())
                .map_err(|cause| at_line(format!("what follows %json is not JSON: {cause}")))?;
            let (json, tail) = after.split_at(values.byte_offset());
            breaks += json.matches('\n').count();
            _ = write!(written, "@{} ", add_schema(json)?);
            after = tail;
        } else if lexeme.starts_with('@') {
            let name = answer.filter(|_| lexeme == "@answer");
            let name = name.ok_or_else(|| at_line(format!("{lexeme} is not a known grammar")))?;
            _ = write!(written, "@{name}");
        } else if lexeme.starts_with('<') && lexeme.len() > 1 && !lexeme.starts_with("<[") {
            let id =
                text.map_or(Some(0), |text| text.vocabulary().id(lexeme)).ok_or_else(|| {
                    at_line(format!(
                        "the model has no token {lexeme}; for text, write \"{lexeme}\""
                    ))
                })?;
            _ = write!(written, "<[{id}]>");
        } else if lexeme == "\n" {
            // A schema's own line breaks come here, where they cannot end a rule early.
            written.push_str(&"\n".repeat(1 + std::mem::take(&mut breaks)));
        } else {
            written.push_str(lexeme);
        }
        rest = after;
    }
    Ok(written)
}

/// The length of the comment, literal, token or marked word that `text` starts with, or else of its
/// first character.
pub(super) fn lexeme_length(text: &str) -> usize {
    let mut characters = text.chars();
    let (first, rest) = (characters.next().unwrap_or_default(), characters.as_str());
    let until = |ends: fn(char) -> bool| 1 + rest.find(ends).unwrap_or(rest.len());
    match first {
        _ if first == '#' || text.starts_with("//") => until(|c| c == '\n'),
        '"' | '/' => {
            let mut is_escaped = false;
            let closes = |c| {
                let closes = c == first && !is_escaped;
                is_escaped = c == '\\' && !is_escaped;
                closes
            };
            rest.find(closes).map_or(text.len(), |end| end + 2)
        }
        '%' | '@' => until(|c| !c.is_ascii_alphanumeric() && c != '_' && c != '-'),
        '<' => {
            let end = until(|c| c == '<' || c == '>' || c.is_whitespace());
            if text[end..].starts_with('>') { end + 1 } else { 1 }
        }
        _ => first.len_utf8(),
    }
}
