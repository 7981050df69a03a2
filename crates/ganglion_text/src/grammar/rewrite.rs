//! What a user wrote, as `llguidance` is to read it: JSON with its whitespace bounded, tokens by id
//! instead of by name, and `@answer` pointing at the grammar inside.

use std::fmt::Write;

use serde_json::{Deserializer, Value, json};

use super::GrammarError;
use crate::TextModel;

/// Between two of JSON's lexemes: nothing, a space, or one line break and its indentation. That is
/// room for the layouts that models write, and none to ramble in.
const WHITESPACE: &str = r"\x20|\x0A[\x20\x09]{0,32}";

/// Bounds the whitespace of `schema`, unless its `x-guidance` says something of that.
pub(super) fn schema(schema: Value) -> Result<Value, GrammarError> {
    let mut fields = match schema {
        Value::Object(fields) => fields,
        Value::Bool(true) => Default::default(),
        Value::Bool(false) => {
            return Err(GrammarError::invalid("no value fits the schema `false`"));
        }
        _ => return Err(GrammarError::invalid("a schema is an object, as {\"type\": \"string\"}")),
    };
    if let Value::Object(options) = fields.entry("x-guidance").or_insert_with(|| json!({}))
        && !options.contains_key("whitespace_flexible")
    {
        options.entry("whitespace_pattern").or_insert_with(|| WHITESPACE.into());
    }
    Ok(fields.into())
}

/// Rewrites Lark `source`, line for line. `answer` names the grammar that it is around, if any.
/// Without a `text`, every name is taken for a token.
pub(super) fn lark(
    source: &str,
    answer: Option<&str>,
    text: Option<&TextModel>,
) -> Result<String, GrammarError> {
    let (mut rest, mut written) = (source, String::with_capacity(source.len()));
    while !rest.is_empty() {
        let at_line = |cause: String| {
            let line = 1 + source[..source.len() - rest.len()].matches('\n').count();
            GrammarError::invalid(format_args!("line {line}: {cause}"))
        };
        let (lexeme, mut after) = rest.split_at(lexeme_length(rest));
        if lexeme == "%json" {
            let mut values = Deserializer::from_str(after).into_iter::<Value>();
            let value = (values.next().unwrap_or(Ok(Value::Null)))
                .map_err(|cause| at_line(format!("what follows %json is not JSON: {cause}")))?;
            let (json, tail) = after.split_at(values.byte_offset());
            let breaks = "\n".repeat(json.matches('\n').count());
            _ = write!(written, "%json {breaks}{}", schema(value)?);
            after = tail;
        } else if lexeme.starts_with('@') {
            let name = answer.filter(|_| lexeme == "@answer");
            let name = name.ok_or_else(|| at_line(format!("{lexeme} stands for no grammar")))?;
            _ = write!(written, "@{name}");
        } else if lexeme.starts_with('<') && lexeme.len() > 1 && !lexeme.starts_with("<[") {
            let id =
                text.map_or(Some(0), |text| text.vocabulary().id(lexeme)).ok_or_else(|| {
                    at_line(format!(
                        "the model has no token {lexeme}; for text, write \"{lexeme}\""
                    ))
                })?;
            _ = write!(written, "<[{id}]>");
        } else {
            written.push_str(lexeme);
        }
        rest = after;
    }
    Ok(written)
}

/// The length of the comment, literal, token or marked word that `text` starts with, or else of its
/// first character.
fn lexeme_length(text: &str) -> usize {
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
