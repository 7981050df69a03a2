//! Writes a [`Document`] out as a schema for the validator, in a form that bounds its work.
//!
//! Each node is written once. Only references can make a check long or deep, so each definition is
//! entered through a keyword that counts steps and stack.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::{
    document::{Document, NEVER, Node, index},
    keywords::{Keyword, Operand},
};

/// The keyword that fails once a check has done too much.
pub(super) const GUARD: &str = "x-guard";
/// The validator keeps each keyword's path, so a node with a longer one becomes a definition.
const MAX_PATH: usize = 128;

pub(super) fn render(document: &Document) -> Value {
    // The validator keeps a copy of what is under `not`, which as a reference is small.
    let negated = document.nodes.iter().filter_map(|node| node.get("not")).map(index);
    let shared = document.targets.iter().copied().chain(negated).collect();
    let mut rendering = Rendering { nodes: &document.nodes, shared, referred: Vec::new() };
    let root = Value::from(vec![rendering.subschema(document.root, 0)]);
    let mut definitions = Map::new();
    while let Some(node) = rendering.referred.pop() {
        definitions.entry(node.to_string()).or_insert_with(|| {
            conditional(json!({GUARD: true}), rendering.keywords(node, 0), false.into())
        });
    }
    Value::from_iter([("allOf", root), ("$defs", definitions.into())])
}

struct Rendering<'a> {
    nodes: &'a [Node],
    /// The nodes that are definitions wherever they are used.
    shared: HashSet<usize>,
    /// Those that have been referred to, and may not have been written yet.
    referred: Vec<usize>,
}

impl Rendering<'_> {
    /// `path` is the length of its path.
    fn subschema(&mut self, node: usize, path: usize) -> Value {
        if node > NEVER && (path > MAX_PATH || self.shared.contains(&node)) {
            self.referred.push(node);
            return json!({"$ref": format!("#/$defs/{node}")});
        }
        self.keywords(node, path)
    }

    fn keywords(&mut self, node: usize, path: usize) -> Value {
        if node == NEVER {
            return false.into();
        }
        let (keywords, mut schema) = (&self.nodes[node], Map::new());
        for (name, operand) in keywords {
            let list = operand.as_array().into_iter().flatten().map(index);
            let named = operand.as_object().into_iter().flatten();
            let path = path + name.len() + "/0/if".len();
            let operand = match Keyword::named(name).map(|keyword| keyword.operand) {
                _ if name == "anyOf"
                    && let Some(node) = self.nullable(keywords) =>
                {
                    // With no choice left, an error is the subschema's own, and says more.
                    let (is_null, other) = (json!({"type": "null"}), self.subschema(node, path));
                    schema.insert(
                        "allOf".into(),
                        vec![conditional(is_null, true.into(), other)].into(),
                    );
                    continue;
                }
                // The validator collects every error of every branch of a choice that fails. As
                // the condition of an `if`, a branch has just one.
                _ if name == "anyOf" || name == "oneOf" => list
                    .map(|node| conditional(self.subschema(node, path), true.into(), false.into()))
                    .collect(),
                Some(Operand::Schema) => self.subschema(index(operand), path),
                Some(Operand::Schemas) => list.map(|node| self.subschema(node, path)).collect(),
                Some(Operand::NamedSchemas) => named
                    .map(|(name, node)| (name, self.subschema(index(node), path + name.len())))
                    .collect(),
                _ => operand.clone(),
            };
            schema.insert(name.clone(), operand);
        }
        schema.into()
    }

    /// The other branch of an `anyOf` with `null`, which is how an optional field is written.
    fn nullable(&self, keywords: &Node) -> Option<usize> {
        let [other, null] = &keywords["anyOf"].as_array()?[..] else { return None };
        let null = &self.nodes[index(null)];
        let is_null = null.len() == 1 && null.get("type") == Some(&json!(["null"]));
        (is_null && !keywords.contains_key("allOf")).then(|| index(other))
    }
}

fn conditional(condition: Value, then: Value, otherwise: Value) -> Value {
    Value::from_iter([("if", condition), ("then", then), ("else", otherwise)])
}
