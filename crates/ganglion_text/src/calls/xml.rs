//! Qwen's calls in XML: `<function=f><parameter=x>1</parameter></function>`.
//!
//! Nothing in a value is escaped, and models sometimes leave out a closing tag. So a tag ends a value
//! only if what follows it is the rest of a call.

use serde_json::{Map, Value};

use super::format::Call;
use super::{Cursor, Fault, Reading, Tool};

const CALL: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";

/// `is_last` says that the reply ends where the cursor's text does.
pub(super) fn read(cursor: &mut Cursor, tools: &[Tool], is_last: bool) -> Reading<Call> {
    cursor.eat(FUNCTION)?;
    let name = cursor.word()?;
    cursor.expect(">")?;
    let tool = tools.iter().find(|tool| tool.name == name);
    let mut call = Function { tool, arguments: Map::new(), is_last };
    while !cursor.eat(FUNCTION_END)? && !cursor.sees(&[CALL_END])? {
        cursor.expect(PARAMETER)?;
        let key = cursor.until(">")?;
        let text = call.value(cursor, key)?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        call.arguments.insert(key.into(), Tool::typed(tool, key, text));
    }
    Ok((name.into(), call.arguments))
}

/// A call that is being read.
struct Function<'a> {
    tool: Option<&'a Tool>,
    arguments: Map<String, Value>,
    is_last: bool,
}

impl Function<'_> {
    /// Takes the value of the parameter `key`, and its closing tag if it has one.
    fn value<'a>(&self, cursor: &mut Cursor<'a>, key: &str) -> Reading<&'a str> {
        for (at, _) in cursor.0.match_indices('<') {
            let (value, rest) = cursor.0.split_at(at);
            let mut ahead = Cursor(rest);
            if ahead.eat(PARAMETER_END)? {
                if ahead.sees(&[PARAMETER, FUNCTION_END, CALL_END])? {
                    *cursor = ahead;
                    return Ok(value);
                }
            } else if self.ends_unclosed(value, key, ahead)? {
                *cursor = ahead;
                return Ok(value);
            }
        }
        Err(Fault::Short)
    }

    /// Whether the tag that is `ahead` ends a `value` that lacks its closing tag.
    fn ends_unclosed(&self, value: &str, key: &str, mut ahead: Cursor) -> Reading<bool> {
        // A grammar has closed every parameter of a strict tool.
        if self.tool.is_some_and(|tool| tool.is_strict) {
            return Ok(false);
        }
        if ahead.eat(PARAMETER)? {
            let next = ahead.until(">")?;
            let is_new = next != key && !self.arguments.contains_key(next);
            let declares = |tool: &Tool| tool.parameters["properties"].get(next).is_some();
            return Ok(is_new && (value.ends_with('\n') || self.tool.is_some_and(declares)));
        }
        let followers: &[_] = match ahead.eat(FUNCTION_END)? {
            true => &[CALL_END, CALL, FUNCTION],
            false if ahead.eat(CALL_END)? => &[CALL],
            false => return Ok(false),
        };
        if self.is_last && ahead.0.trim().is_empty() { Ok(true) } else { ahead.sees(followers) }
    }
}
