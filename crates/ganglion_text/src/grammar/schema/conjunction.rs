//! The subschemas that apply to one value, and their combined constraints.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    document::{ANY, Node, index},
    lowering::{Halt, Lowering},
};

/// The limit on the number of combinations of `anyOf` and `oneOf` branches, times the properties of
/// each. The parser tracks all combinations at once.
const MAX_PRODUCT: usize = 512;

/// One term of a conjunction.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Term {
    /// A node's own keywords.
    Keywords(usize),
    /// A node's `anyOf` or `oneOf`.
    Choice(usize, &'static str),
    /// A node that has yet to be taken apart into the other two.
    Whole(usize),
}

impl<'a> Lowering<'a> {
    /// The nodes whose own keywords apply wherever `node` does.
    pub fn applied(&mut self, node: usize) -> Result<Vec<&'a Node>, Halt> {
        let terms = self.take_apart(vec![Term::Whole(node)])?;
        Ok(self.keywords(&terms))
    }

    pub fn branches(&self, term: Term) -> &'a [Value] {
        let Term::Choice(node, keyword) = term else { return &[] };
        self.document.nodes[node][keyword].as_array().map_or(&[], Vec::as_slice)
    }

    pub fn keywords(&self, terms: &[Term]) -> Vec<&'a Node> {
        let own = |term: &Term| match term {
            Term::Keywords(node) => Some(&self.document.nodes[*node]),
            _ => None,
        };
        terms.iter().filter_map(own).collect()
    }

    /// Replaces each whole node by its terms, in the order in which the schema has its properties.
    pub fn take_apart(&mut self, mut pending: Vec<Term>) -> Result<Vec<Term>, Halt> {
        let (mut terms, mut seen) = (Vec::new(), HashSet::from([Term::Whole(ANY)]));
        pending.reverse();
        while let Some(term) = pending.pop() {
            self.spend(1, 0, 0)?;
            match term {
                _ if !seen.insert(term) => {}
                Term::Whole(node) => {
                    let keywords = &self.document.nodes[node];
                    for (name, operand) in keywords.iter().rev() {
                        match name.as_str() {
                            "allOf" => pending.extend(
                                (operand.as_array().into_iter().flatten().rev())
                                    .map(|it| Term::Whole(index(it))),
                            ),
                            "anyOf" => pending.push(Term::Choice(node, "anyOf")),
                            "oneOf" => pending.push(Term::Choice(node, "oneOf")),
                            _ if name != "properties" && keywords.contains_key("properties") => {}
                            _ => pending.push(Term::Keywords(node)),
                        }
                    }
                }
                _ => terms.push(term),
            }
        }
        Ok(terms)
    }

    /// Drops the `anyOf` and `oneOf` terms that would make too many combinations, and all after the
    /// first `most`. The validator checks them instead.
    pub fn drop_choices(&mut self, terms: &mut Vec<Term>, most: usize) {
        let properties = |node: &&Node| Some(node.get("properties")?.as_object()?.len());
        let mut product = 1 + self.keywords(terms).iter().filter_map(properties).sum::<usize>();
        let (before, mut kept) = (terms.len(), 0);
        terms.retain(|&term| {
            if let Term::Keywords(_) = term {
                return true;
            }
            let grown = product.saturating_mul(self.branches(term).len());
            let is_kept = kept < most && (kept == 0 || grown <= MAX_PRODUCT);
            if is_kept {
                (product, kept) = (grown, kept + 1);
            }
            is_kept
        });
        self.is_exact &= terms.len() == before;
    }
}

/// The operands that `nodes` have for a keyword.
pub(super) fn operands<'a>(nodes: &[&'a Node], name: &str) -> impl Iterator<Item = &'a Value> {
    nodes.iter().filter_map(move |node| node.get(name))
}

/// Whether the `type` of each of `nodes` allows the type of this name.
pub(super) fn allows(nodes: &[&Node], name: &str) -> bool {
    let covers = |own: &Value| own == name || name == "integer" && own == "number";
    operands(nodes, "type").all(|types| types.as_array().is_some_and(|it| it.iter().any(covers)))
}

/// The tightest `min` and `max` keywords of `nodes` with the suffix `of`, such as `Items`.
pub(super) fn counts(nodes: &[&Node], of: &str) -> (u64, Option<u64>) {
    let (least, most) = (format!("min{of}"), format!("max{of}"));
    let least = operands(nodes, &least).filter_map(Value::as_u64).max().unwrap_or(0);
    // No reply is as long as the largest count that the compiler takes.
    let most = operands(nodes, &most).filter_map(Value::as_u64).min();
    (least, most.filter(|&most| most < i32::MAX as u64))
}
