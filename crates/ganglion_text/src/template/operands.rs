//! Instruments a template's expressions so that their operands are charged for.
//!
//! A list costs little to make, however much it stands for: `[0] * 99999999` is a view, and `[a, a]`
//! shares its halves. `minijinja` then prints, compares or hashes all of it for one step, or for none
//! if it is a constant. So an expression is rewritten with a filter after each operand, which
//! [measures](super::measuring::measured) it before an operator, a filter or a call can have it:
//!
//! ```text
//! a ~ [b] * 2    becomes    a|measured ~ ([b|measured]|measured * 2)|measured
//! ```
//!
//! The operands of a sum or a product also pass through filters of the
//! [memory meter](super::memory), so that it knows the size of the result before the result is
//! allocated.

use super::measuring::MEASURED;
use super::memory::{COMPUTED, OPERAND};
use super::tags::{is_word, split_token};

/// The filters and tests that do not look inside a value, or that pay as they go.
const HARMLESS: [&str; 12] = [
    "count",
    "default",
    "defined",
    "iterable",
    "length",
    "mapping",
    "none",
    "sequence",
    "string",
    "tojson",
    "trim",
    "undefined",
];
/// A string that is written in this many bytes costs little more than a step, whatever is done with it.
const SHORT_STRING_BYTES: usize = 256;
/// Tokens that only test the truthiness of the adjacent value, or pass it on.
const NO_OPERATORS: [&str; 9] = ["", ",", "=", "and", "else", "if", "not", "or", "recursive"];

/// The code of a `{{ }}`, or a value that is assigned. Its brackets must be few enough to recurse through.
pub(super) fn meter_expression(code: &str) -> String {
    let mut meter = Meter { rest: code, metered: String::new() };
    meter.list(Within::Tag);
    meter.metered + meter.rest
}

/// The same for the code of a `{% %}`.
pub(super) fn meter_statement(code: &str) -> String {
    let mut meter = Meter { rest: code, metered: String::new() };
    let parameters = match meter.copy() {
        "for" => {
            while !["in", ""].contains(&meter.copy()) {}
            false
        }
        "macro" => !meter.copy_word().is_empty(),
        name => name == "call",
    };
    if parameters && meter.peek() == "(" {
        meter.brackets(Within::Parameters);
    }
    meter.list(Within::Tag);
    meter.metered + meter.rest
}

#[derive(Clone, Copy, PartialEq)]
enum Within {
    Tag,
    /// A call's, a subscript's or a literal's, all of whose items are operands.
    ReasoningMarkers,
    /// Those of a macro's definition, where each item begins with a name.
    Parameters,
}

/// Follows the grammar just far enough to see where an operand ends. What it cannot follow is copied,
/// for the parser to refuse.
struct Meter<'a> {
    rest: &'a str,
    metered: String,
}

impl<'a> Meter<'a> {
    /// The next token, which is empty at the end.
    fn peek(&self) -> &'a str {
        split_token(self.rest.trim_ascii_start()).0
    }

    fn copy(&mut self) -> &'a str {
        let (token, rest) = split_token(self.rest.trim_ascii_start());
        self.metered += &self.rest[..self.rest.len() - rest.len()];
        self.rest = rest;
        token
    }

    fn copy_if(&mut self, tokens: &[&str]) -> bool {
        tokens.contains(&self.peek()) && !self.copy().is_empty()
    }

    /// Anything else is left, since a closing bracket that was passed over would deepen the recursion.
    fn copy_word(&mut self) -> &'a str {
        if self.peek().starts_with(is_word) { self.copy() } else { "" }
    }

    fn measure(&mut self) {
        self.metered.extend(["|", MEASURED, " "]);
    }

    fn is_at_value(&self) -> bool {
        self.peek().starts_with(|first| is_word(first) || "-'\"([{".contains(first))
    }

    /// Operands and what stands between them, up to a closing bracket.
    fn list(&mut self, within: Within) {
        let mut before = "";
        loop {
            if within == Within::Parameters && ["", ","].contains(&before) && self.is_at_value() {
                self.copy();
            } else if self.is_at_value() && self.peek() != "not" {
                self.sum(within != Within::Tag || !NO_OPERATORS.contains(&before));
            }
            if ["", ")", "]", "}"].contains(&self.peek()) {
                return;
            }
            before = self.copy();
            if before == "not" && self.copy_if(&["in"]) {
                before = "in";
            }
        }
    }

    /// Products with `+`, `-` or `~` between them.
    fn sum(&mut self, is_used: bool) {
        self.product(is_used);
        self.chain(&["+", "-", "~"], |meter, _| {
            meter.product(true);
            "+"
        });
    }

    /// Takes any `operators` that follow an operand, and has the memory meter told of all their
    /// operands. `next` takes the one after an operator, and says what that counts as.
    fn chain(&mut self, operators: &[&str], mut next: impl FnMut(&mut Self, &str) -> &'static str) {
        if !operators.contains(&self.peek()) {
            return;
        }
        self.metered.extend(["|", OPERAND, "('')"]);
        while operators.contains(&self.peek()) {
            let operator = self.copy();
            let kind = next(self, operator);
            self.metered.extend(["|", OPERAND, "('", kind, "')"]);
        }
        self.metered.extend(["|", COMPUTED, " "]);
    }

    /// Only `*` makes more of its operands than their sum, so its result is measured too.
    fn product(&mut self, is_used: bool) {
        let (start, mut multiplies) = (self.metered.len(), false);
        self.operand(is_used);
        self.chain(&["*", "**", "/", "//", "%"], |meter, operator| {
            multiplies |= operator == "*";
            meter.operand(true);
            if operator == "**" { "**" } else { "*" }
        });
        if multiplies {
            self.metered.insert_str(start, " (");
            self.metered.push(')');
            self.measure();
        }
    }

    /// A value with its filters and tests.
    fn operand(&mut self, is_used: bool) {
        let (start, source) = (self.metered.len(), self.rest);
        let mut may_be_large = self.value();
        if self.peek() == "=" {
            // It names an argument, or what is assigned to.
            self.metered.replace_range(start.., &source[..source.len() - self.rest.len()]);
            return;
        }
        while let sign @ ("|" | "is") = self.peek() {
            let mut ahead = Meter { rest: self.rest, metered: String::new() };
            _ = (ahead.copy(), ahead.copy_if(&["not"]));
            if !HARMLESS.contains(&ahead.copy_word()) && may_be_large {
                self.measure();
            }
            self.metered += &ahead.metered;
            (self.rest, may_be_large) = (ahead.rest, sign == "|");
            if self.peek() == "(" {
                self.brackets(Within::ReasoningMarkers);
            } else if sign == "is" && !["and", "else", "is", "or"].contains(&self.peek()) {
                self.value();
            }
        }
        // After a value, `not` begins `not in`.
        if may_be_large && (is_used || self.peek() == "not" || !NO_OPERATORS.contains(&self.peek()))
        {
            self.measure();
        }
    }

    /// A value with its signs, attributes, subscripts and calls. Returns false for a short string or a
    /// number as it is written.
    fn value(&mut self) -> bool {
        while self.copy_if(&["-"]) {}
        let is_quote = |token: &str| token.starts_with(['\'', '"']);
        let mut may_be_large = false;
        if is_quote(self.peek()) {
            let start = self.metered.len();
            while is_quote(self.peek()) {
                self.copy();
            }
            may_be_large = self.metered.len() - start > SHORT_STRING_BYTES;
        } else if self.peek().starts_with(is_word) {
            may_be_large = !self.copy().starts_with(|first: char| first.is_ascii_digit());
        } else if self.peek() == "{" {
            self.brackets(Within::ReasoningMarkers);
            may_be_large = true;
        }
        loop {
            match self.peek() {
                "(" | "[" => self.brackets(Within::ReasoningMarkers),
                "." => _ = (self.copy(), self.copy_word()),
                _ => return may_be_large,
            }
            may_be_large = true;
        }
    }

    fn brackets(&mut self, within: Within) {
        self.copy();
        self.list(within);
        self.copy();
    }
}
