//! Lowers objects and arrays.

use serde_json::{Map, Value, json};

use super::{
    conjunction::{counts, operands},
    document::{Node, index},
    lowering::{Halt, Lowered, Lowering, MEMBER_BYTES, any_of},
    probe::Verdict,
};
use crate::grammar::meter::repetition_symbols;

/// The symbols for an object or an array, and for each of its members.
const CONTAINER_SYMBOLS: usize = 10;
const MEMBER_SYMBOLS: usize = 7;
/// `llguidance` compares each pattern for names with each other.
const MAX_PATTERNS: usize = 16;
/// `llguidance` makes a rule for each optional property that could satisfy `minProperties`.
const MAX_COUNTED_PROPERTIES: usize = 16;

/// The nodes that apply to the properties which match each pattern.
type Patterns<'a> = Vec<(&'a str, Vec<usize>)>;

impl<'a> Lowering<'a> {
    pub fn array(&mut self, nodes: &[&'a Node]) -> Lowered {
        let (least, mut most) = counts(nodes, "Items");
        let prefixes = operands(nodes, "prefixItems").filter_map(Value::as_array);
        let listed = prefixes.map(Vec::len).max().unwrap_or(0);
        let mut items = Vec::new();
        // The one after those that are listed stands for all the rest.
        for place in (0..=listed).take_while(|&place| most.is_none_or(|it| (place as u64) < it)) {
            self.spend(nodes.len(), 3, MEMBER_BYTES)?;
            let item = |node: &&Node| {
                node.get("prefixItems")
                    .and_then(|it| it.get(place))
                    .or(node.get("items"))
                    .map(index)
            };
            items.push(self.member(nodes.iter().filter_map(item))?);
        }
        if let Some(place) = items.iter().position(|item| *item == false) {
            items.truncate(place);
            most = Some(place as u64);
        }
        if most.is_some_and(|most| least > most) {
            return Ok(false.into());
        }
        self.spend(1, CONTAINER_SYMBOLS + counting_symbols(least, most), 0)?;
        let rest = if items.len() > listed { items.pop() } else { None };
        let mut schema = json!({"type": "array", "items": rest.unwrap_or(false.into())});
        if !items.is_empty() {
            schema["prefixItems"] = items.into();
        }
        set_counts(&mut schema, "Items", least, most);
        Ok(schema)
    }

    pub fn object(&mut self, nodes: &[&'a Node]) -> Lowered {
        let size = |it: &Value| it.as_array().map_or(entries(it).count(), Vec::len);
        let named = ["required", "properties"].iter().flat_map(|it| operands(nodes, it)).map(size);
        self.afford(named.sum::<usize>() * 2 * MEMBER_BYTES)?;
        let required: Map<_, _> = (operands(nodes, "required").flat_map(strings))
            .map(|name| (name.to_owned(), Value::Null))
            .collect();
        let (listed_names, name_pattern) = self.property_names(nodes)?;
        self.afford(listed_names.as_ref().map_or(0, Vec::len) * 2 * MEMBER_BYTES)?;
        let declared = operands(nodes, "properties").flat_map(entries).map(|(name, _)| name);
        let names = declared.chain(required.keys().map(String::as_str));
        let mut properties = Map::new();
        for name in names.chain(listed_names.iter().flatten().copied()) {
            self.spend(1, 0, 0)?;
            properties.insert(name.to_owned(), true.into());
        }
        // For each property, `llguidance` hashes the list of those after it.
        let steps = properties.len().saturating_mul(nodes.len() + properties.len() / 8);
        self.spend(steps, 0, properties.len() * MEMBER_BYTES)?;

        let others: Vec<_> = operands(nodes, "additionalProperties").map(index).collect();
        let mut patterns = patterns(nodes);
        let is_by_name = patterns.is_empty() && name_pattern.is_some();
        patterns.extend(name_pattern.filter(|_| is_by_name).map(|it| (it, others.clone())));
        let patterned = operands(nodes, "patternProperties").count();
        let are_apart = patterned <= 1 && self.are_apart(&patterns, &properties)?;
        self.is_exact &= are_apart;

        for (name, schema) in &mut properties {
            let own = |node: &&Node| {
                let may_match = !are_apart && node.contains_key("patternProperties");
                let other = node.get("additionalProperties").filter(|_| !may_match);
                node.get("properties").and_then(|it| it.get(name)).or(other).map(index)
            };
            self.spend(1, MEMBER_SYMBOLS, 0)?;
            *schema = self.member(nodes.iter().filter_map(own))?;
            if *schema == false && required.contains_key(name) {
                return Ok(false.into());
            }
        }

        let mut by_pattern = Map::new();
        for (pattern, nodes) in patterns {
            self.spend(1, MEMBER_SYMBOLS, MEMBER_BYTES)?;
            by_pattern.insert(pattern.to_owned(), self.member(nodes)?);
        }
        let is_closed = listed_names.is_some() || is_by_name;
        let mut other = if is_closed { false.into() } else { self.member(others)? };
        if !are_apart {
            // Any name will do, for a value that one of the patterns would allow.
            let values = std::mem::take(&mut by_pattern).into_values().chain([other]);
            other = any_of(values.filter(|schema| *schema != false).collect());
        }

        let (least, most) = counts(nodes, "Properties");
        if most.is_some_and(|most| most < least.max(required.len() as u64)) {
            return Ok(false.into());
        }
        let present = properties.values().filter(|schema| **schema != false).count();
        let is_open = other != false || by_pattern.values().any(|schema| *schema != false);
        if !is_open && (present as u64) < least {
            return Ok(false.into());
        }
        let mut schema = json!({"type": "object", "additionalProperties": other});
        if least > required.len() as u64 || most.is_some_and(|it| is_open || it < present as u64) {
            // Even where the grammar counts the properties, it cannot see that a name is repeated.
            self.is_exact = false;
            let beyond = |count: u64| count.saturating_sub(required.len() as u64);
            let is_one = beyond(least) <= 1 && most.is_none_or(|most| beyond(most) == 1);
            let is_one = is_one && !is_open && by_pattern.is_empty();
            if present == required.len() || is_one && present <= MAX_COUNTED_PROPERTIES {
                let variants = (present - required.len()) * present * MEMBER_SYMBOLS;
                self.spend(1, variants + counting_symbols(least, most), 0)?;
                set_counts(&mut schema, "Properties", least, most);
            }
        }
        self.spend(1, CONTAINER_SYMBOLS, 0)?;
        schema["properties"] = properties.into();
        schema["required"] = required.into_iter().map(|(name, _)| name).collect();
        if !by_pattern.is_empty() {
            schema["patternProperties"] = by_pattern.into();
        }
        Ok(schema)
    }

    /// The `enum` and the `pattern` that `propertyNames` has, as a map with keys of a type does.
    fn property_names(
        &mut self,
        nodes: &[&'a Node],
    ) -> Result<(Option<Vec<&'a str>>, Option<&'a str>), Halt> {
        let Some(names) = operands(nodes, "propertyNames").next() else { return Ok((None, None)) };
        let nodes = self.applied(index(names))?;
        let listed = operands(&nodes, "enum").next().map(|names| strings(names).collect());
        Ok((listed, operands(&nodes, "pattern").find_map(Value::as_str)))
    }

    /// Whether the grammar can follow `patterns`, and no name that is in `properties` or matches
    /// one of them can match another. Otherwise `llguidance` would intersect their schemas.
    fn are_apart(
        &mut self,
        patterns: &Patterns,
        properties: &Map<String, Value>,
    ) -> Result<bool, Halt> {
        if patterns.is_empty() || patterns.len() > MAX_PATTERNS {
            return Ok(patterns.is_empty());
        }
        let schema = json!({
            "type": "object",
            "required": Vec::from_iter(properties.keys()),
            "patternProperties": Value::from_iter(patterns.iter().map(|(it, _)| (*it, false))),
        });
        let symbols = properties.len() * MEMBER_SYMBOLS;
        let patterns: Vec<_> = patterns.iter().map(|(pattern, _)| *pattern).collect();
        Ok(self.probe(&schema, &patterns, symbols)? == Verdict::Enforced)
    }
}

fn patterns<'a>(nodes: &[&'a Node]) -> Patterns<'a> {
    let plain = nodes.iter().filter(|node| !node.contains_key("patternProperties"));
    // Too many patterns are left to the validator, and a list for each would grow as a product.
    let are_few =
        operands(nodes, "patternProperties").flat_map(entries).nth(MAX_PATTERNS).is_none();
    let others: Vec<_> = plain.filter_map(|it| it.get("additionalProperties")).map(index).collect();
    let others = if are_few { &others[..] } else { &[] };
    let patterns = operands(nodes, "patternProperties").flat_map(entries);
    patterns.map(|(pattern, node)| (pattern, [&[index(node)], others].concat())).collect()
}

fn entries(named: &Value) -> impl Iterator<Item = (&str, &Value)> {
    named.as_object().into_iter().flatten().map(|(name, node)| (name.as_str(), node))
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn counting_symbols(least: u64, most: Option<u64>) -> usize {
    repetition_symbols(least) + most.map_or(0, |most| repetition_symbols(most - least))
}

pub(super) fn set_counts(schema: &mut Value, of: &str, least: u64, most: Option<u64>) {
    for (end, count) in [("min", Some(least).filter(|&least| least > 0)), ("max", most)] {
        if let Some(count) = count {
            schema[format!("{end}{of}")] = count.into();
        }
    }
}
