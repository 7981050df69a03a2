//! Lowers numbers.
//!
//! `llguidance` reads each number of a schema as an `f64`, which changes integers past 2^53. So it
//! is given only small ones, and the others get [lexemes of their own](super::integers).
//! `serde_json` in turn keeps 64 bits: a longer integer has been rounded before it arrives.

use std::cmp::Ordering;

use serde_json::{Number, Value, json};

use super::{
    conjunction::{allows, operands},
    document::Node,
    lowering::{Lowered, Lowering, any_of},
    probe::Verdict,
};
use crate::grammar::GrammarError;

/// The largest magnitude that `llguidance` is given.
const SMALL: f64 = 1e15;
/// Its automaton for `multipleOf` does its arithmetic in 32 bits.
const MAX_DIVISOR_DIGITS: usize = 7;

/// The number as an integer, if it is one and fits.
pub(super) fn whole(number: &Number) -> Option<i128> {
    let float = || number.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 1e38);
    number.as_i128().or_else(|| float().map(|it| it as i128))
}

pub(super) fn is_large(value: &Value) -> bool {
    value.as_f64().is_some_and(|it| it.abs() > SMALL && it.fract() == 0.0)
}

/// The float that a number is, if it is one which an integer may have been rounded to.
fn rounded_to(number: &Number) -> Option<f64> {
    let is_long = |&float: &f64| float <= i64::MIN as f64 || float >= u64::MAX as f64;
    number.as_f64().filter(|_| number.is_f64()).filter(is_long)
}

/// `value`, with a whole number as an integer, unless it may have been rounded.
pub(super) fn exact(value: &Value) -> Option<Value> {
    match value {
        Value::Number(number) if rounded_to(number).is_some() => None,
        Value::Number(number) => {
            Some(whole(number).and_then(Number::from_i128).unwrap_or(number.clone()).into())
        }
        _ => Some(value.clone()),
    }
}

pub(super) fn rounded(keyword: &str) -> GrammarError {
    GrammarError::invalid(format_args!(
        "`{keyword}` has a number that does not fit in 64 bits, and whose last digits may have \
         been lost: write it as a string"
    ))
}

/// The operand for a bound of this name. One that may have been rounded moves inward by a step of
/// `f64`, and is then within whatever was written.
pub(super) fn bound(name: &str, number: &Number) -> Value {
    match rounded_to(number) {
        Some(float) if name.ends_with("inimum") => float.next_up().min(f64::MAX).into(),
        Some(float) => float.next_down().max(f64::MIN).into(),
        None => number.clone().into(),
    }
}

/// Compares by mathematical value.
fn compare(a: &Number, b: &Number) -> Ordering {
    match (whole(a), whole(b)) {
        (Some(a), Some(b)) => a.cmp(&b),
        _ => float(a).total_cmp(&float(b)),
    }
}

fn float(number: &Number) -> f64 {
    number.as_f64().unwrap_or_default()
}

/// What some nodes together ask of a number.
pub(super) struct Limits<'a> {
    /// The tightest bound on each side, and whether it is exclusive.
    lower: Option<(&'a Number, bool)>,
    upper: Option<(&'a Number, bool)>,
    /// The least common multiple of the whole `multipleOf`s, which stops at the largest `i128`.
    step: Option<i128>,
    fractions: Vec<&'a Number>,
}

impl<'a> Limits<'a> {
    pub fn of(nodes: &[&'a Node]) -> Self {
        let numbers = |name| operands(nodes, name).filter_map(Value::as_number);
        let side = |inclusive, exclusive| {
            numbers(inclusive).map(|it| (it, false)).chain(numbers(exclusive).map(|it| (it, true)))
        };
        let lower = side("minimum", "exclusiveMinimum");
        let upper = side("maximum", "exclusiveMaximum");
        Self {
            lower: lower.max_by(|a, b| compare(a.0, b.0).then(a.1.cmp(&b.1))),
            upper: upper.min_by(|a, b| compare(a.0, b.0).then(b.1.cmp(&a.1))),
            step: numbers("multipleOf").filter_map(whole).reduce(least_common_multiple),
            fractions: numbers("multipleOf").filter(|it| whole(it).is_none()).collect(),
        }
    }

    /// Whether no `multipleOf` is a fraction. Those are not looked at by [`allows`](Self::allows).
    pub fn are_whole(&self) -> bool {
        self.fractions.is_empty()
    }

    pub fn allows(&self, number: &Number) -> bool {
        let is_within = |bound: Option<(&Number, bool)>, side| {
            bound.is_none_or(|(bound, is_exclusive)| match compare(number, bound) {
                Ordering::Equal => !is_exclusive,
                ordering => ordering == side,
            })
        };
        is_within(self.lower, Ordering::Greater)
            && is_within(self.upper, Ordering::Less)
            && self.step.is_none_or(|step| whole(number).is_some_and(|whole| whole % step == 0))
    }

    /// The least and the greatest integer within the bounds. One too far out to count is absent.
    fn integers(&self) -> (Option<i128>, Option<i128>) {
        let nearest = |bound: Option<(&Number, bool)>, inward: i128, round: fn(f64) -> f64| {
            let (bound, is_exclusive) = bound.filter(|it| float(it.0).abs() < 1e38)?;
            let stepped = whole(bound).map(|it| it + inward * i128::from(is_exclusive));
            Some(stepped.unwrap_or(round(float(bound)) as i128))
        };
        (nearest(self.lower, 1, f64::ceil), nearest(self.upper, -1, f64::floor))
    }
}

impl Lowering<'_> {
    pub fn number(&mut self, nodes: &[&Node]) -> Lowered {
        let limits = Limits::of(nodes);
        let is_integer = !allows(nodes, "number");
        let (least, most) = limits.integers();
        let is_small = [least, most].iter().flatten().all(|&it| (it as f64).abs() <= SMALL);
        let is_bounded = limits.lower.is_some() || limits.upper.is_some();
        // `llguidance` lets a few numbers through at the ends of a range of fractions.
        self.is_exact &= limits.are_whole() && (is_integer || !is_bounded);
        self.is_exact &= least.is_some() == limits.lower.is_some();
        self.is_exact &= most.is_some() == limits.upper.is_some();

        let mut schema = json!({"type": if is_integer { "integer" } else { "number" }});
        for (bound, integer, names) in [
            (limits.lower, least, ["minimum", "exclusiveMinimum"]),
            (limits.upper, most, ["maximum", "exclusiveMaximum"]),
        ] {
            let (Some((bound, is_exclusive)), Some(integer)) = (bound, integer) else { continue };
            let name = names[usize::from(is_exclusive && !is_integer)];
            let bound = if is_integer { integer as f64 } else { float(bound) };
            schema[name] = bound.clamp(-SMALL, SMALL).into();
        }
        let fraction = limits.fractions.first().map(|fraction| float(fraction));
        let divisor = limits.step.map(|step| step as f64).or(fraction);
        let has_few_digits = |it: &f64| it.to_string().replace('.', "").len() <= MAX_DIVISOR_DIGITS;
        let mut stepped = schema.clone();
        if let Some(divisor) = divisor.filter(has_few_digits).filter(|_| is_small) {
            stepped["multipleOf"] = divisor.into();
            match self.probe(&stepped, &[], 0)? {
                Verdict::Enforced => return self.define(stepped),
                // It finds a range's multiples in floating point, and may miss the only one.
                Verdict::Unsatisfiable | Verdict::Unsupported => {}
            }
        }

        if limits.step.is_some() || is_integer && !is_small {
            return self.integer_range(least, most, limits.step.unwrap_or(1));
        }
        if is_integer || least.is_none() && most.is_none() {
            let is_empty = least.zip(most).is_some_and(|(least, most)| least > most);
            return Ok(if is_empty { false.into() } else { schema });
        }
        let mut branches = Vec::new();
        if !is_small {
            branches.push(self.integer_range(least, most, 1)?);
        }
        if least.is_none_or(|it| it as f64 <= SMALL) && most.is_none_or(|it| it as f64 >= -SMALL) {
            branches.push(match self.probe(&schema, &[], 0)? {
                Verdict::Enforced => self.define(schema)?,
                Verdict::Unsatisfiable => false.into(),
                Verdict::Unsupported => json!({"type": "number"}),
            });
        }
        branches.retain(|schema| *schema != false);
        Ok(any_of(branches))
    }
}

fn least_common_multiple(a: i128, b: i128) -> i128 {
    let (mut divisor, mut rest) = (a, b);
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}
