//! Resource limits for chat templates. A template comes with a downloaded model, so it is
//! untrusted.
//!
//! `minijinja`'s fuel limits instructions and bytes, but not stack depth. It recurses through a
//! chain of operators when compiling, and through a nested value when printing, comparing or
//! dropping it. The source is therefore checked first, and each value that is assigned or
//! [used as an operand](super::operands) passes through a filter that [measures](super::measuring)
//! it.

use super::captures::Blocks;
use super::measuring::{MEASURED, STORED};
use super::operands::{meter_expression, meter_statement};
use super::tags::{Tag, split_token, tags};

pub(super) const MAX_SOURCE_BYTES: usize = 256 << 10;
/// In lexical tokens, as counted by [`Tag::depth`].
const MAX_EXPRESSION_DEPTH: usize = 512;
/// Each is a level of the syntax tree.
const MAX_ELIFS: usize = 128;
/// Of blocks and brackets together. The parser takes far more stack for one than for an operator.
const MAX_NESTING: usize = 32;
/// The statements that always have a body.
const BLOCKS: [&str; 7] = ["autoescape", "call", "filter", "for", "if", "macro", "with"];
/// A name is hashed or compared at each use, for one step.
const MAX_NAME_BYTES: usize = 256;

/// A unit of fuel is an instruction, or 64 bytes made or scanned.
const BASE_FUEL: u64 = 200_000;
/// Templates traverse tools, calls and variables value by value.
const FUEL_PER_BYTE: u64 = 64;
/// A message's text is only copied, by some templates once more for each later message.
const MIN_FUEL_PER_TEXT_BYTE: u64 = 4;
/// Some templates scan all the messages once per message.
const FUEL_PER_MESSAGE_PAIR: u64 = 32;

const BASE_OUTPUT_BYTES: usize = 2 * MAX_SOURCE_BYTES;
const OUTPUT_PER_BYTE: usize = 32;

/// The size of a chat, which a template's limits grow with.
#[derive(Default)]
pub(super) struct ChatSize {
    pub messages: usize,
    /// Roughly its length as JSON.
    pub bytes: usize,
    /// How many of those are the messages' plain text.
    pub text_bytes: usize,
}

impl ChatSize {
    pub fn fuel(&self) -> u64 {
        let [messages, bytes, text] =
            [self.messages, self.bytes, self.text_bytes].map(|it| it as u64);
        let per_text_byte = FUEL_PER_BYTE.min(MIN_FUEL_PER_TEXT_BYTE + messages / 2);
        (BASE_FUEL + FUEL_PER_BYTE * bytes.saturating_sub(text) + per_text_byte * text)
            .saturating_add(FUEL_PER_MESSAGE_PAIR.saturating_mul(messages.saturating_pow(2)))
    }

    pub fn output_bytes(&self) -> usize {
        self.bytes.saturating_mul(OUTPUT_PER_BYTE).saturating_add(BASE_OUTPUT_BYTES)
    }
}

/// Instruments the source with [`MEASURED`], or returns the limit that it exceeds.
pub(super) fn guard(source: &str) -> Result<Box<str>, String> {
    let (mut guarded, mut copied, mut elifs, mut blocks) = (String::new(), 0, 0, Blocks::default());
    for Tag { code, is_statement, depth, brackets, longest_name } in tags(source) {
        let text = &source[copied..code.start];
        guarded.extend([text, &blocks.count_text(text, is_statement)]);
        copied = code.end;
        let code = &source[code];
        let (name, rest) = split_token(if is_statement { code.trim_ascii_start() } else { "" });
        // Otherwise it is set from a block, which may have filters.
        let assignment = rest.split_once('=').filter(|it| name == "set" && !it.0.contains('|'));
        let opens_block = BLOCKS.contains(&name) || name == "set" && assignment.is_none();
        elifs += usize::from(name == "elif");
        for (found, limit, what) in [
            (depth, MAX_EXPRESSION_DEPTH, "words and signs chained in an expression"),
            (
                blocks.depth() + usize::from(opens_block) + brackets,
                MAX_NESTING,
                "blocks and brackets open at once",
            ),
            (elifs, MAX_ELIFS, "`elif` branches"),
            (longest_name, MAX_NAME_BYTES, "bytes in a name"),
        ] {
            if found > limit {
                return Err(format!("it has more than {limit} {what}"));
            }
        }
        let is_stored = name == "set" && rest.split(['=', '|']).take(1).any(|it| it.contains('.'));
        let filter = if is_stored { STORED } else { MEASURED };
        let metered = match assignment {
            Some((_, value)) => {
                let head = &code[..code.len() - value.len()];
                format!("{head}({})|{filter} ", meter_expression(value))
            }
            None if name == "set" => format!("{}|{filter} ", meter_statement(code)),
            None if is_statement => meter_statement(code),
            None => meter_expression(code),
        };
        guarded += &match name {
            _ if opens_block => blocks.open(name, metered),
            _ if name.starts_with("end") => blocks.close(metered),
            _ => metered,
        };
    }
    Ok((guarded + &source[copied..]).into())
}
