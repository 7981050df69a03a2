//! DeepSeek's and Kimi's tool calls. An outer pair of markers encloses all the calls of a turn (the
//! section), and an inner pair encloses each call. In a call, a separator precedes the JSON
//! arguments.

use super::format::Call;
use super::{Cursor, Fault, Reading};

/// One family's markers.
#[derive(Debug)]
pub(crate) struct Section {
    /// Of the section, and of a call.
    pub(crate) openers: [&'static str; 2],
    /// Of the section, and of a call.
    pub(crate) closers: [&'static str; 2],
    pub(crate) separator: &'static str,
}

pub(crate) static DEEPSEEK: Section = Section {
    openers: ["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"],
    closers: ["<｜tool▁calls▁end｜>", "<｜tool▁call▁end｜>"],
    separator: "<｜tool▁sep｜>",
};

pub(crate) static KIMI: Section = Section {
    openers: ["<|tool_calls_section_begin|>", "<|tool_call_begin|>"],
    closers: ["<|tool_calls_section_end|>", "<|tool_call_end|>"],
    separator: "<|tool_call_argument_begin|>",
};

/// Kimi names a call's tool only in its id, which is this, the name, a colon and a number.
pub(crate) const KIMI_ID_PREFIX: &str = "functions.";

impl Section {
    /// Takes a call as far as its separator, and returns the word before that.
    fn head<'a>(&self, cursor: &mut Cursor<'a>) -> Reading<&'a str> {
        cursor.eat(self.openers[1])?;
        let (head, rest) = cursor.0.split_at(cursor.0.find('<').ok_or(Fault::Short)?);
        cursor.0 = rest;
        cursor.expect(self.separator)?;
        Some(head.trim()).filter(|head| !head.is_empty()).ok_or(Fault::Wrong)
    }
}

/// Reads V3.1's form, or that of V3 and R1, where the name follows the separator and the arguments
/// are in a code block. `is_last` says that the reply ends where the cursor's text does.
pub(super) fn read_deepseek(cursor: &mut Cursor, is_last: bool) -> Reading<Call> {
    let head = DEEPSEEK.head(cursor)?;
    if cursor.sees(&["{"])? {
        return Ok((head.into(), cursor.object()?));
    }
    let name = cursor.word()?;
    cursor.eat_any(&["```json", "```"])?;
    let arguments = cursor.object()?;
    if !(is_last && cursor.0.trim().is_empty()) {
        cursor.eat("```")?;
    }
    Ok((name.into(), arguments))
}

pub(super) fn read_kimi(cursor: &mut Cursor) -> Reading<Call> {
    let id = KIMI.head(cursor)?;
    let id = id.strip_prefix(KIMI_ID_PREFIX).unwrap_or(id);
    let numbered = id.rsplit_once(':').filter(|(_, number)| number.parse::<u64>().is_ok());
    Ok((numbered.map_or(id, |(name, _)| name).into(), cursor.object()?))
}
