//! Lowers strings and enumerations.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{
    conjunction::{allows, counts, operands},
    containers::set_counts,
    document::Node,
    lowering::{Lowered, Lowering, any_of},
    numbers::{Limits, is_large, whole},
    patterns::without_look_around,
    probe::Verdict,
};
use crate::grammar::meter::value_bytes;

/// The most patterns and formats that the grammar holds one string to.
const MAX_PATTERNS: usize = 4;

impl Lowering<'_> {
    pub fn string(&mut self, nodes: &[&Node]) -> Lowered {
        let (least, most) = counts(nodes, "Length");
        if least > most.unwrap_or(i32::MAX as u64) {
            return Ok(false.into());
        }
        let mut plain = json!({"type": "string"});
        set_counts(&mut plain, "Length", least, most);
        let (patterns, formats) = (self.texts(nodes, "pattern"), self.texts(nodes, "format"));
        if patterns.is_empty() && formats.is_empty() {
            return Ok(plain);
        }
        self.spend(patterns.iter().map(|pattern| pattern.len() / 16).sum(), 0, 0)?;
        let loose: Vec<_> = patterns.iter().map(|it| without_look_around(it)).collect();
        let loose: Vec<_> = loose.iter().map(String::as_str).collect();
        let unbounded = json!({"type": "string"});
        // From all that the schema asks for, down to the least that is still of use.
        let attempts: [(&Value, &[&str], &[&str]); 6] = [
            (&plain, &patterns, &formats),
            (&plain, &loose, &formats),
            (&plain, &loose, &[]),
            (&plain, &[], &formats),
            (&unbounded, &loose, &[]),
            (&unbounded, &[], &formats),
        ];
        for (base, patterns, formats) in attempts {
            if !patterns.is_empty() || !formats.is_empty() {
                let schema = matching(base.clone(), patterns, formats);
                match self.probe(&schema, patterns, 0)? {
                    Verdict::Enforced => return self.define(schema),
                    Verdict::Unsatisfiable => return Ok(false.into()),
                    Verdict::Unsupported => self.is_exact = false,
                }
            }
        }
        Ok(plain)
    }

    /// The schema for the values that are in every `enum` of `nodes`, and fit their other keywords.
    pub fn enumeration(&mut self, nodes: &[&Node]) -> Lowered {
        let mut lists = operands(nodes, "enum").filter_map(Value::as_array);
        self.afford(operands(nodes, "enum").map(|list| 2 * value_bytes(list)).max().unwrap_or(0))?;
        let mut values: Vec<_> = lists.next().into_iter().flatten().collect();
        self.spend(values.len(), 0, 0)?;
        for list in lists {
            self.spend(list.len(), 0, 0)?;
            let list: HashSet<_> = list.iter().collect();
            values.retain(|value| list.contains(value));
        }
        let (limits, (least, most)) = (Limits::of(nodes), counts(nodes, "Length"));
        let [null, boolean, integer, number, string] =
            ["null", "boolean", "integer", "number", "string"].map(|name| allows(nodes, name));
        values.retain(|value| match value {
            Value::Bool(_) => boolean,
            Value::Number(it) => (number || integer && whole(it).is_some()) && limits.allows(it),
            Value::String(it) => {
                string && (least..=most.unwrap_or(u64::MAX)).contains(&(it.chars().count() as u64))
            }
            _ => null,
        });
        self.is_exact &= limits.are_whole() || !values.iter().any(|value| value.is_number());

        let (large, values): (Vec<_>, Vec<_>) = values.into_iter().partition(|it| is_large(it));
        let (patterns, formats) = (self.texts(nodes, "pattern"), self.texts(nodes, "format"));
        let is_matched = |it: &&Value| it.is_string() && patterns.len() + formats.len() > 0;
        let (texts, others): (Vec<_>, Vec<_>) = values.into_iter().partition(is_matched);
        let mut branches = Vec::new();
        if !others.is_empty() {
            branches.push(json!({"enum": others}));
        }
        if !texts.is_empty() {
            let matched = matching(json!({"type": "string"}), &patterns, &formats);
            // `llguidance` gives each value a copy of the patterns.
            let copies = texts.len() * value_bytes(&matched);
            let schema = json!({"allOf": [{"enum": texts}, matched]});
            self.spend(1, 0, copies)?;
            match self.probe(&schema, &patterns, 0)? {
                Verdict::Enforced => branches.push(self.define(schema)?),
                Verdict::Unsatisfiable => {}
                Verdict::Unsupported => {
                    self.is_exact = false;
                    branches.push(json!({"enum": texts}));
                }
            }
        }
        if !large.is_empty() {
            let integers = large.iter().filter_map(|value| whole(value.as_number()?));
            branches.push(self.listed_integers(integers)?);
        }
        Ok(any_of(branches))
    }

    /// The first few distinct strings that `nodes` have for a keyword.
    fn texts<'n>(&mut self, nodes: &[&'n Node], name: &str) -> Vec<&'n str> {
        let mut seen = HashSet::new();
        let texts = operands(nodes, name).filter_map(Value::as_str);
        let mut texts: Vec<_> = texts.filter(|&text| seen.insert(text)).collect();
        self.is_exact &= texts.len() <= MAX_PATTERNS;
        texts.truncate(MAX_PATTERNS);
        texts
    }
}

/// `schema`, for the strings that match all of `patterns` and `formats`.
fn matching(mut schema: Value, patterns: &[&str], formats: &[&str]) -> Value {
    let patterns = patterns.iter().map(|pattern| json!({"type": "string", "pattern": pattern}));
    let formats = formats.iter().map(|format| json!({"type": "string", "format": format}));
    schema["allOf"] = patterns.chain(formats).collect();
    schema
}
