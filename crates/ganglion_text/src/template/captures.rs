//! Instruments a template to count the text that it captures in a value, as a macro or a `set`
//! block does.
//!
//! `minijinja` has no hook for captures, so extra tags are inserted that call the
//! [meter](super::memory). Each goes inside the delimiters of an existing tag, which preserves that
//! tag's whitespace control:
//!
//! ```text
//! {%- endmacro -%}    becomes    {%- if 0|captured %}{% endif %}{% endmacro -%}
//! ```

use super::memory::{CAPTURED, CAPTURING, WRITING};

/// The bytes of `%}` and `{%`.
const DELIMITER_BYTES: usize = 4;

/// What becomes of a block's output.
#[derive(Clone, Copy, PartialEq)]
enum Block {
    Written,
    Captured,
    /// A recursive loop, whose inner turns may be captured.
    Recursive,
}

/// The blocks that are open at some place in a template.
#[derive(Default)]
pub(super) struct Blocks(Vec<Block>);

impl Blocks {
    pub(super) fn depth(&self) -> usize {
        self.0.len()
    }

    /// What goes before a tag's code, to count the `text` between it and the code before.
    pub(super) fn count_text(&self, text: &str, is_statement: bool) -> String {
        let is_trimmed = (text.starts_with('-') || text.ends_with('-'))
            && text.split_whitespace().map(str::len).sum::<usize>() <= DELIMITER_BYTES + 2;
        let len = if is_trimmed { 0 } else { text.len().saturating_sub(DELIMITER_BYTES) };
        match is_statement {
            _ if len == 0 || self.0.iter().all(|&block| block == Block::Written) => String::new(),
            true => format!("{}%}}{{%", call(len, WRITING)),
            false => format!(" {len}|{WRITING} }}}}{{{{"),
        }
    }

    /// Takes the `code` of the statement `name`, which opens a block, and returns what replaces it.
    pub(super) fn open(&mut self, name: &str, code: String) -> String {
        let (block, code) = match name {
            "call" | "filter" | "macro" | "set" => (Block::Captured, after(&code, CAPTURING)),
            "for" if code.contains("recursive") => (Block::Recursive, before(&code, CAPTURING)),
            _ => (Block::Written, code),
        };
        self.0.push(block);
        code
    }

    /// The same for a statement that closes one.
    pub(super) fn close(&mut self, code: String) -> String {
        match self.0.pop() {
            Some(Block::Captured) => before(&code, CAPTURED),
            Some(Block::Recursive) => after(&code, CAPTURED),
            _ => code,
        }
    }
}

fn before(code: &str, filter: &str) -> String {
    format!("{}%}}{{%{code}", call(0, filter))
}

fn after(code: &str, filter: &str) -> String {
    format!("{code} %}}{{%{}", call(0, filter))
}

/// Statements that only call `filter`, without their outer delimiters.
fn call(value: usize, filter: &str) -> String {
    format!(" if {value}|{filter} %}}{{% endif ")
}
