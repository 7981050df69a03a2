//! A schema of any draft, as a flat list of subschemas in the keywords of draft 2020-12.
//!
//! References are resolved and annotations are gone. The grammar and the validator are both made
//! from this, so they agree on what the schema means, and neither can be led to fetch anything.

use serde_json::{Map, Value, json};

/// A subschema's keywords, with the index of a node wherever the schema had a subschema.
///
/// A `$ref` is one more entry of `allOf`, `type` is a list, and `enum` has only scalars.
pub(super) type Node = Map<String, Value>;

/// The nodes for the schemas `true` and `false`.
pub(super) const ANY: usize = 0;
pub(super) const NEVER: usize = 1;

/// The keywords whose subschemas apply to the same value as they do.
const IN_PLACE: [&str; 8] =
    ["allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"];

pub(super) struct Document {
    pub nodes: Vec<Node>,
    pub root: usize,
    /// The nodes that a `$ref` leads to.
    pub targets: Vec<usize>,
    /// The bytes that were charged to the meter for this document.
    pub bytes: usize,
}

pub(super) fn index(value: &Value) -> usize {
    value.as_u64().map_or(ANY, |index| index as usize)
}

impl Document {
    /// A document that allows any value.
    pub fn new() -> Self {
        let never = Node::from_iter([("enum".into(), json!([]))]);
        Self { nodes: vec![Node::new(), never], root: ANY, targets: Vec::new(), bytes: 0 }
    }

    /// Replaces each `oneOf` with `anyOf`.
    pub fn coerce_one_of(&mut self) {
        for index in 0..self.nodes.len() {
            if let Some(branches) = self.nodes[index].shift_remove("oneOf") {
                self.conjoin(index, "anyOf", branches);
            }
        }
    }

    /// The length of the longest chain of subschemas that apply to one value, or `None` if it
    /// exceeds `most` or the references form a cycle.
    pub fn longest_chain(&self, most: usize) -> Option<usize> {
        let mut lengths = vec![0; self.nodes.len()];
        (0..self.nodes.len())
            .try_fold(0, |longest, node| Some(self.chain(node, most, &mut lengths)?.max(longest)))
    }

    fn chain(&self, node: usize, left: usize, lengths: &mut [usize]) -> Option<usize> {
        if lengths[node] == 0 {
            let (left, mut longest) = (left.checked_sub(1)?, 0);
            for operand in IN_PLACE.iter().filter_map(|&name| self.nodes[node].get(name)) {
                let named = operand.as_object().into_iter().flat_map(Map::values);
                let all = named.chain(operand.as_array().into_iter().flatten()).chain([operand]);
                for next in all.filter(|it| it.is_number()) {
                    longest = longest.max(self.chain(index(next), left, lengths)?);
                }
            }
            lengths[node] = 1 + longest;
        }
        Some(lengths[node]).filter(|&length| length <= left)
    }

    pub fn add(&mut self, keywords: Value) -> usize {
        self.nodes.push(if let Value::Object(node) = keywords { node } else { Node::new() });
        self.nodes.len() - 1
    }

    /// Gives a node a keyword, beside any of that name which it has.
    pub fn conjoin(&mut self, index: usize, name: &str, operand: Value) {
        match (self.nodes[index].get_mut(name), operand) {
            (None, operand) => _ = self.nodes[index].insert(name.into(), operand),
            (Some(Value::Array(all)), Value::Array(more)) if name == "allOf" => all.extend(more),
            (Some(_), operand) => {
                let other = self.add(json!({name: operand}));
                self.conjoin(index, "allOf", json!([other]));
            }
        }
    }
}
