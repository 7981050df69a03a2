//! Lexemes for sets of integers that cannot be expressed to `llguidance` in a schema.
//!
//! The lowered schema has a placeholder string for each set. After compiling, the placeholder's
//! lexeme is replaced with one that matches the integers.

use std::collections::BTreeMap;

use llguidance::{
    derivre::{JsonQuoteOptions, RegexAst},
    earley::lexerspec::{LexemeClass, LexerSpec},
};
use serde_json::json;

use super::lowering::{Lowered, Lowering};
use crate::grammar::GrammarError;

/// The most multiples that are listed one by one.
const MAX_LISTED: i128 = 256;
/// The largest divisor that gets an automaton, which has a state for each remainder.
const MAX_DIVISOR: i128 = 100;
/// A character of one of these patterns, while it is parsed.
const BYTES_PER_CHARACTER: usize = 256;

/// The integers that a pattern matches, and that are multiples of a divisor with zeros after it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Integers {
    pattern: String,
    divisor: u32,
    zeros: usize,
}

/// The string that stands for each set of integers.
#[derive(Default)]
pub(in crate::grammar) struct IntegerLexemes(BTreeMap<Integers, String>);

impl IntegerLexemes {
    /// Swaps each stand-in for its integers, in every class of lexemes that has it.
    pub fn install(&self, lexer: &mut LexerSpec) -> Result<(), GrammarError> {
        for class in 0..lexer.skip_by_class.len() {
            lexer.current_class = LexemeClass::new(class);
            for (integers, stand_in) in &self.0 {
                // Adding a lexeme that is there already gives its index.
                let (count, text) = (lexer.lexemes.len(), RegexAst::Literal(stand_in.clone()));
                let index =
                    add(lexer, RegexAst::JsonQuote(text.into(), JsonQuoteOptions::regular()))?;
                if index == count {
                    lexer.lexemes.pop();
                    continue;
                }
                // A lexeme knows its own index, so the new one has to be added at that place.
                let later = lexer.lexemes.split_off(index + 1);
                lexer.lexemes.pop();
                let unique = RegexAst::Not(RegexAst::Literal(stand_in.clone()).into());
                if add(lexer, RegexAst::And(vec![integers.regex(), unique]))? != index {
                    return Err(GrammarError::invalid("its large integers could not be compiled"));
                }
                lexer.lexemes.extend(later);
            }
        }
        Ok(())
    }
}

fn add(lexer: &mut LexerSpec, regex: RegexAst) -> Result<usize, GrammarError> {
    let added = lexer.add_greedy_lexeme(String::new(), regex, false, None, usize::MAX);
    added.map(|index| index.as_usize()).map_err(GrammarError::invalid)
}

impl Integers {
    fn regex(&self) -> RegexAst {
        let matched = RegexAst::Regex(self.pattern.clone());
        let digits = match (self.divisor, self.zeros) {
            (1, 0) => return matched,
            (1, _) => RegexAst::Regex("[0-9]+".into()),
            (divisor, _) => RegexAst::MultipleOf(divisor, 0),
        };
        let zeros = RegexAst::Literal("0".repeat(self.zeros));
        let multiple = RegexAst::Concat(vec![RegexAst::Regex("-?".into()), digits, zeros]);
        RegexAst::And(vec![matched, RegexAst::Or(vec![multiple, RegexAst::Literal("0".into())])])
    }
}

impl Lowering<'_> {
    pub fn listed_integers(&mut self, integers: impl Iterator<Item = i128>) -> Lowered {
        let pattern = Vec::from_iter(integers.map(|integer| integer.to_string())).join("|");
        self.integers(Integers { pattern, divisor: 1, zeros: 0 })
    }

    /// The multiples of `step` from `least` to `most`.
    pub fn integer_range(
        &mut self,
        least: Option<i128>,
        most: Option<i128>,
        step: i128,
    ) -> Lowered {
        // The validator can divide only what fits in 64 bits, so multiples stay there if they can.
        let (narrowest, widest) = (i128::from(i64::MIN), i128::from(u64::MAX));
        let (low, high) = (least.unwrap_or(narrowest), most.unwrap_or(widest));
        let fits = low <= widest && high >= narrowest;
        let (least, most) = match step > 1 && fits {
            true => (Some(low.max(narrowest)), Some(high.min(widest))),
            false => (least, most),
        };
        if let (Some(least), Some(most)) = (least, most) {
            let (first, last) = (-(-least).div_euclid(step), most.div_euclid(step));
            if first > last {
                return Ok(false.into());
            }
            if step > 1 && last.saturating_sub(first) < MAX_LISTED {
                return self.listed_integers((first..=last).map(|factor| factor * step));
            }
        }
        let digits = step.to_string();
        let zeros = digits.len() - digits.trim_end_matches('0').len();
        let (divisor, zeros) = match step / 10_i128.pow(zeros as u32) {
            divisor @ ..=MAX_DIVISOR => (divisor as u32, zeros),
            _ if !fits => {
                let cause =
                    "`multipleOf` cannot be checked on integers past 64 bits: lower the bounds";
                return Err(GrammarError::invalid(cause).into());
            }
            _ => {
                self.is_exact = false;
                (1, zeros)
            }
        };
        self.integers(Integers { pattern: range(least, most), divisor, zeros })
    }

    fn integers(&mut self, integers: Integers) -> Lowered {
        let length = integers.pattern.len();
        self.spend(length / 16, 0, 0)?;
        self.meter.keep_scratch(length * BYTES_PER_CHARACTER)?;
        let known = &mut self.shared.integers.0;
        if !known.contains_key(&integers) {
            // Nothing checks the lexer's fuel while these are installed.
            self.meter.hold(length * BYTES_PER_CHARACTER / 4)?;
        }
        // No schema's own constant will have this noncharacter.
        let next = format!("\u{FDD0}{}", known.len());
        let stand_in = json!({"const": known.entry(integers).or_insert(next)});
        // As a definition it has a lexeme to itself.
        self.define(stand_in)
    }
}

/// A pattern for the integers from `least` to `most`, of which there is at least one.
fn range(least: Option<i128>, most: Option<i128>) -> String {
    let mut sides = Vec::new();
    if most.is_none_or(|most| most >= 0) {
        let from = least.unwrap_or(0).max(0);
        sides.push(magnitudes(from.unsigned_abs(), most.map(i128::unsigned_abs)));
    }
    if least.is_none_or(|least| least < 0) {
        let from = most.unwrap_or(-1).min(-1);
        let magnitudes = magnitudes(from.unsigned_abs(), least.map(i128::unsigned_abs));
        sides.push(format!("-(?:{magnitudes})"));
    }
    sides.join("|")
}

/// Covers the range with blocks that are each a prefix, a range of one digit, and any digits after.
fn magnitudes(mut from: u128, to: Option<u128>) -> String {
    let (mut blocks, digits) = (Vec::new(), from.max(1).ilog10() + 1);
    if to.is_none() {
        blocks.push(format!("[1-9][0-9]{{{digits},}}"));
    }
    let end = to.map_or(10_u128.pow(digits), |to| to + 1);
    while from < end {
        let fits = |&free: &u32| {
            let size = 10_u128.pow(free);
            size <= from && from.is_multiple_of(size) && size <= end - from
        };
        let free = (1..=38).take_while(fits).last().unwrap_or(0);
        let size = 10_u128.pow(free);
        let (prefix, first) = (from / size / 10, from / size % 10);
        let last = (first + (end - from) / size - 1).min(9);
        let prefix = if prefix == 0 { String::new() } else { prefix.to_string() };
        blocks.push(format!("{prefix}[{first}-{last}][0-9]{{{free}}}"));
        from += (last - first + 1) * size;
    }
    blocks.join("|")
}
