//! GLM's calls: `f<arg_key>x</arg_key><arg_value>1</arg_value>`, up to `</tool_call>`.

use serde_json::Map;

use super::format::Call;
use super::{Cursor, Fault, Reading, Tool};

pub(crate) const KEY: &str = "<arg_key>";
pub(crate) const KEY_END: &str = "</arg_key>";
pub(crate) const VALUE: &str = "<arg_value>";
pub(crate) const VALUE_END: &str = "</arg_value>";
const CALL_END: &str = "</tool_call>";

pub(super) fn read(cursor: &mut Cursor, tools: &[Tool]) -> Reading<Call> {
    let follows_space = cursor.0.starts_with(char::is_whitespace);
    let name = cursor.word()?;
    let tool = tools.iter().find(|tool| tool.name == name);
    // Otherwise any word between the two tags in a sentence would be a call.
    if follows_space && tool.is_none() {
        return Err(Fault::Wrong);
    }
    let mut arguments = Map::new();
    while !cursor.sees(&[CALL_END])? {
        cursor.expect(KEY)?;
        let key = cursor.until(KEY_END)?;
        cursor.expect(VALUE)?;
        arguments.insert(key.into(), Tool::typed(tool, key, value(cursor)?));
    }
    Ok((name.into(), arguments))
}

/// Nothing in a value is escaped, so its closing tag counts only if the rest of a call follows.
fn value<'a>(cursor: &mut Cursor<'a>) -> Reading<&'a str> {
    let start = cursor.0;
    loop {
        cursor.until(VALUE_END)?;
        if cursor.sees(&[KEY, CALL_END])? {
            return Ok(&start[..start.len() - cursor.0.len() - VALUE_END.len()]);
        }
    }
}
