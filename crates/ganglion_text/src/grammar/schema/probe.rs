//! Asks `llguidance` whether it can enforce one string, number or set of patterns.
//!
//! Only compiling reveals whether `llguidance` supports a pattern and can prove it satisfiable
//! within its fuel. Each is compiled alone, so that an unsupported one is left to the validator
//! without affecting the others.

use std::collections::HashMap;

use llguidance::api::GrammarWithLexer;
use serde_json::Value;

use super::{
    IntegerLexemes,
    lowering::{Halt, Lowering},
};
use crate::grammar::{
    GrammarError,
    build::{FIXED_BYTES, build},
    meter::{BYTES_PER_FUEL, BYTES_PER_SYMBOL, regex_bytes, value_bytes},
};

/// The lexer's fuel for one probe, and for all of a grammar's. The whole grammar needs it again.
const FUEL: u64 = 40_000;
const TOTAL_FUEL: u64 = 300_000;
/// What a probe that fails is taken to have used.
const FAILURE_FUEL: u64 = 2000;
/// A pattern that takes more to parse is not tried.
const MAX_PATTERN_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Enforced,
    Unsatisfiable,
    Unsupported,
}

#[derive(Default)]
pub(super) struct Probes {
    verdicts: HashMap<String, Verdict>,
    fuel: u64,
}

impl Lowering<'_> {
    /// `schema` has these `patterns`, and about this many `symbols`.
    pub fn probe(
        &mut self,
        schema: &Value,
        patterns: &[&str],
        symbols: usize,
    ) -> Result<Verdict, Halt> {
        self.afford(value_bytes(schema))?;
        let key = schema.to_string();
        self.spend(key.len() / 16, 0, 0)?;
        if let Some(&verdict) = self.shared.probes.verdicts.get(&key) {
            return Ok(verdict);
        }
        let parsing: usize = patterns.iter().map(|pattern| regex_bytes(pattern)).sum();
        if parsing > MAX_PATTERN_BYTES || self.shared.probes.fuel > TOTAL_FUEL {
            return Ok(Verdict::Unsupported);
        }
        self.meter.hold(128 + 2 * key.len())?;
        self.meter.keep_scratch(parsing)?;
        let rules = FIXED_BYTES + 3 * value_bytes(schema) + symbols * BYTES_PER_SYMBOL;
        self.afford(parsing + rules + FUEL as usize * BYTES_PER_FUEL)?;

        let grammars = vec![GrammarWithLexer::from_json_schema(schema.clone())];
        let (verdict, fuel) = match build(grammars, &IntegerLexemes::default(), 1, FUEL) {
            Ok(built) => (Verdict::Enforced, built.fuel),
            Err(GrammarError::Invalid(cause)) if cause.contains("Unsatisfiable schema") => {
                (Verdict::Unsatisfiable, FAILURE_FUEL)
            }
            Err(_) => (Verdict::Unsupported, FAILURE_FUEL),
        };
        self.shared.probes.fuel += fuel;
        self.shared.probes.verdicts.insert(key, verdict);
        Ok(verdict)
    }
}
