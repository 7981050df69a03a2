//! Checks a finished value against a [`Document`], with `jsonschema`.

use std::{cell::Cell, collections::BTreeSet, ptr};

use jsonschema::{Draft, PatternOptions, PatternSyntax, ValidationError};
use serde_json::{Map, Value, json};

use super::{
    document::{Document, Node},
    patterns::backtracking,
    rendering::{GUARD, render},
};
use crate::grammar::{
    GrammarError,
    meter::{Meter, regex_bytes, value_bytes},
};

/// The most definitions that one check may enter, and the stack that it may have on entering one.
const MAX_STEPS: u32 = 200_000;
const MAX_STACK_BYTES: usize = 256 << 10;
/// The longest allowed chain of subschemas for one value. `jsonschema` recurses through them.
const MAX_CHAIN: usize = 64;
const MAX_BACKTRACKING: usize = 100_000;
/// `fancy-regex` remembers at most this many places to go back to.
const MAX_BRANCHES: usize = 1_000_000;
const BYTES_PER_BRANCH: usize = 96;
/// A pattern is charged for the first of these that each of its automata fits in.
const AUTOMATON_BYTES: [usize; 6] = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 512 << 10, 1 << 20];
/// The states that a lazy automaton may keep.
const STATE_BYTES: usize = 8 << 10;
/// The crate's validator for schemas themselves, which it builds once, and its registry.
const BUILDING_BYTES: usize = 768 << 10;

thread_local! {
    /// The steps that the check on this thread has left, and where on the stack it began.
    static ALLOWANCE: Cell<(u32, usize)> = const { Cell::new((0, 0)) };
}

pub(in crate::grammar) struct Validator {
    compiled: jsonschema::Validator,
    /// An upper estimate of what it holds.
    pub bytes: usize,
}

impl Validator {
    pub(super) fn new(document: &Document, meter: &mut Meter) -> Result<Self, GrammarError> {
        let chain = document.longest_chain(MAX_CHAIN).ok_or_else(|| {
            GrammarError::invalid(format_args!(
                "a `$ref` leads in a circle, or through more than {MAX_CHAIN} subschemas, without \
                 reaching a property or an item"
            ))
        })?;
        meter.keep_stack(8 * chain)?;
        let node_bytes = |node: &Node| {
            let branches = ["anyOf", "oneOf"].iter().filter_map(|&it| node.get(it)?.as_array());
            let wrapped = branches.map(|branches| 1024 * branches.len());
            768 + node.values().map(|it| 256 + 2 * value_bytes(it)).chain(wrapped).sum::<usize>()
        };
        // A keyword such as `unevaluatedProperties` compiles its neighbours once more.
        let is_unevaluated = |node: &&Node| node.keys().any(|it| it.starts_with("unevaluated"));
        let copies = 1 + document.nodes.iter().filter(is_unevaluated).count().min(8);
        let mut bytes = copies * document.nodes.iter().map(node_bytes).sum::<usize>();
        meter.hold(bytes)?;
        meter.keep_scratch(BUILDING_BYTES + 2 * bytes)?;

        // JSON Schema has ECMAScript's patterns, but schemas from Python and Rust have their own.
        let patterns = patterns(document);
        let mut sizes = |syntax| -> Result<(_, Vec<_>), _> {
            let sizes = patterns.iter().map(|pattern| measure(pattern, syntax, meter));
            Ok((syntax, sizes.collect::<Result<_, GrammarError>>()?))
        };
        let (syntax, sizes) = match sizes(PatternSyntax::Ecma262) {
            Err(GrammarError::Invalid(_)) => sizes(PatternSyntax::Engine),
            measured => measured,
        }?;
        let mut most = AUTOMATON_BYTES[0];
        for (pattern, size) in patterns.into_iter().zip(sizes) {
            let (automata, branches) = backtracking(pattern);
            let taken =
                automata * (3 * size + STATE_BYTES) + branches.min(MAX_BRANCHES) * BYTES_PER_BRANCH;
            meter.hold(taken)?;
            (bytes, most) = (bytes + taken, most.max(size));
        }
        let compiled = build(&render(document), syntax, most);
        Ok(Self { compiled: compiled.map_err(GrammarError::invalid)?, bytes })
    }

    /// Validates `value`. The error gives the location and the violated keyword.
    pub fn check(&self, value: &Value) -> Result<(), String> {
        ALLOWANCE.set((MAX_STEPS, stack_position()));
        let outcome = self.compiled.validate(value);
        if ALLOWANCE.get().0 == 0 {
            return Err("checking it takes too many steps through `$ref`".into());
        }
        outcome.map_err(|error| {
            let (place, keyword) = (error.instance_path().as_str(), error.kind().keyword());
            let subject = if place.is_empty() { "the value" } else { place };
            let cause = match keyword {
                "not" => format!("{subject} is one that the schema rules out"),
                _ => error.masked_with(subject).to_string().chars().take(400).collect(),
            };
            let place =
                if cause.contains(subject) { String::new() } else { format!(" at {subject}") };
            format!("{cause} (`{keyword}`{place})")
        })
    }
}

fn build(
    schema: &Value,
    syntax: PatternSyntax,
    automaton_bytes: usize,
) -> Result<jsonschema::Validator, ValidationError<'static>> {
    let patterns = PatternOptions::fancy_regex().syntax(syntax).backtrack_limit(MAX_BACKTRACKING);
    jsonschema::options()
        .offline()
        .with_draft(Draft::Draft202012)
        .should_validate_formats(true)
        .with_pattern_options(patterns.size_limit(automaton_bytes).dfa_size_limit(STATE_BYTES))
        .with_keyword(GUARD, |_, _, _| Ok(Box::new(Guard)))
        .build(schema)
}

fn patterns(document: &Document) -> BTreeSet<&str> {
    let named = document.nodes.iter().filter_map(|it| it.get("patternProperties")?.as_object());
    let own = document.nodes.iter().filter_map(|node| node.get("pattern")?.as_str());
    own.chain(named.flat_map(Map::keys).map(String::as_str)).collect()
}

/// The size of automaton that `pattern` needs.
fn measure(pattern: &str, syntax: PatternSyntax, meter: &mut Meter) -> Result<usize, GrammarError> {
    let schema = json!({"pattern": pattern});
    meter.keep_scratch(BUILDING_BYTES + regex_bytes(pattern))?;
    for size in AUTOMATON_BYTES {
        let automata = backtracking(pattern).0 * (3 * size + STATE_BYTES);
        meter.afford(BUILDING_BYTES + regex_bytes(pattern) + automata)?;
        if build(&schema, syntax, size).is_ok() {
            return Ok(size);
        }
    }
    let start: String = pattern.chars().take(100).collect();
    Err(GrammarError::invalid(format_args!("the pattern {start} is malformed, or too large")))
}

struct Guard;

impl<'i> jsonschema::Keyword<'i> for Guard {
    fn validate(&self, value: &'i Value) -> Result<(), ValidationError<'i>> {
        if self.is_valid(value) { Ok(()) } else { Err(ValidationError::custom(GUARD)) }
    }

    fn is_valid(&self, _: &'i Value) -> bool {
        let (steps, start) = ALLOWANCE.get();
        let is_too_deep = start.abs_diff(stack_position()) > MAX_STACK_BYTES;
        let left = if is_too_deep { 0 } else { steps.saturating_sub(1) };
        ALLOWANCE.set((left, start));
        left > 0
    }
}

fn stack_position() -> usize {
    let local = 0_u8;
    ptr::from_ref(std::hint::black_box(&local)).addr()
}
