//! From a [`Document`] to a schema in which no two subschemas apply to one value.
//!
//! `llguidance` intersects subschemas by copying them, so `allOf` over `anyOf` takes exponential
//! memory that none of its limits counts. Here the subschemas that apply to a value are a
//! conjunction, and each distinct conjunction is lowered once, to a definition that all its uses
//! share. What would make too many of them is left to the validator.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{
    Schemas,
    conjunction::{Term, allows, operands},
    document::{Document, Node, index},
    keywords::Keyword,
};
use crate::grammar::{
    GrammarError,
    meter::{BYTES_PER_SYMBOL, Meter, value_bytes},
};

/// The most that a lowered schema may have of symbols, and of bytes as JSON values.
const MAX_SYMBOLS: usize = 45_000;
const MAX_BYTES: usize = 12 << 20;
/// The most subschemas that one attempt may look at.
const MAX_STEPS: usize = 1 << 20;
/// The most definitions that may be inside one another.
const MAX_LEVELS: usize = 96;
/// A definition takes as much of the compiler's stack as this many rules.
const STACK_LEVELS_EACH: usize = 8;
pub(in crate::grammar) const STACK_LEVELS: usize = STACK_LEVELS_EACH * MAX_LEVELS;
/// The rules for any JSON value, which each schema may need its own copy of.
const ANY_SYMBOLS: usize = 32;
/// A branch, an item or a property in the lowered schema, until that can be measured.
pub(super) const MEMBER_BYTES: usize = 256;
/// In the lexer: a value of an `enum`, and a character of a long name or constant.
const BYTES_PER_CONSTANT: usize = 1024;
const BYTES_PER_CHARACTER: usize = 24;

/// Levels of enforcement, tried in order until the grammar is small enough. The result depends only
/// on the schema, and not on the available memory.
const EFFORTS: [Effort; 7] = [
    Effort { choices: usize::MAX, nesting: usize::MAX },
    Effort { choices: 1, nesting: usize::MAX },
    Effort { choices: 1, nesting: 6 },
    Effort { choices: 1, nesting: 3 },
    Effort { choices: 0, nesting: 3 },
    Effort { choices: 0, nesting: 1 },
    Effort { choices: 0, nesting: 0 },
];

#[derive(Clone, Copy)]
struct Effort {
    /// How many `anyOf`s and `oneOf`s of one value are multiplied out.
    choices: usize,
    /// The nesting depth beyond which values are unconstrained.
    nesting: usize,
}

enum Progress {
    /// It was begun at this nesting, and has this definition.
    Begun {
        nesting: usize,
        definition: usize,
    },
    Done(Value),
}

pub(super) enum Halt {
    /// This effort makes too large a grammar.
    TooLarge,
    Failed(GrammarError),
}

impl From<GrammarError> for Halt {
    fn from(error: GrammarError) -> Self {
        Self::Failed(error)
    }
}

/// The schema `false` stands for a conjunction that no value fits.
pub(super) type Lowered = Result<Value, Halt>;

pub(super) struct Lowering<'a> {
    pub document: &'a Document,
    pub shared: &'a mut Schemas,
    pub meter: &'a mut Meter,
    /// Whether the grammar so far allows nothing that the document does not.
    pub is_exact: bool,
    /// Whether some value may be anything.
    has_any: bool,
    effort: Effort,
    progress: HashMap<Vec<Term>, Progress>,
    definitions: Vec<Value>,
    nesting: usize,
    levels: usize,
    steps: usize,
    symbols: usize,
    bytes: usize,
}

/// The lowered schema, and whether it is exact.
pub(super) fn lower(
    document: &Document,
    shared: &mut Schemas,
    meter: &mut Meter,
) -> Result<(Value, bool), GrammarError> {
    for effort in EFFORTS {
        let attempt = Lowering {
            document,
            shared,
            meter,
            is_exact: true,
            has_any: false,
            effort,
            progress: HashMap::new(),
            definitions: Vec::new(),
            nesting: 0,
            levels: 0,
            steps: 0,
            symbols: 1,
            bytes: 0,
        };
        match attempt.run() {
            Ok(lowered) => return Ok(lowered),
            Err(Halt::TooLarge) => {}
            Err(Halt::Failed(error)) => return Err(error),
        }
    }
    Err(GrammarError::invalid("it is too large"))
}

impl<'a> Lowering<'a> {
    fn run(mut self) -> Result<(Value, bool), Halt> {
        let root = self.conjunction(vec![Term::Whole(self.document.root)])?;
        if root == false {
            return Err(GrammarError::invalid("it is unsatisfiable: no value fits it").into());
        }
        let symbols = self.symbols + if self.has_any { ANY_SYMBOLS } else { 0 };
        // `llguidance` keeps the schema beside a tree of its own that is as large.
        let text = self.definitions.iter().map(literal_bytes).sum::<usize>();
        self.meter.hold(2 * self.bytes + symbols * BYTES_PER_SYMBOL + text)?;
        let mut schema = if root.is_object() { root } else { json!({}) };
        schema["$defs"] = self.definitions.into();
        Ok((schema, self.is_exact))
    }

    /// The schema for a property or an item to which all of `nodes` apply.
    pub fn member(&mut self, nodes: impl IntoIterator<Item = usize>) -> Lowered {
        self.nesting += 1;
        let lowered = self.conjunction(nodes.into_iter().map(Term::Whole).collect())?;
        self.nesting -= 1;
        Ok(lowered)
    }

    /// Counts work that is about to be done, and what it adds to the grammar.
    pub fn spend(&mut self, steps: usize, symbols: usize, bytes: usize) -> Result<(), Halt> {
        self.steps = self.steps.saturating_add(steps);
        self.symbols = self.symbols.saturating_add(symbols);
        self.bytes = self.bytes.saturating_add(bytes);
        if self.steps > MAX_STEPS || self.symbols > MAX_SYMBOLS || self.bytes > MAX_BYTES {
            return Err(Halt::TooLarge);
        }
        self.afford(0)
    }

    /// Checks that there is room for `bytes` for a moment, beside all that this attempt has.
    pub fn afford(&self, bytes: usize) -> Result<(), Halt> {
        Ok(self.meter.afford(self.bytes.saturating_add(bytes))?)
    }

    /// Adds a definition, and returns the schema that refers to it.
    pub fn define(&mut self, schema: Value) -> Lowered {
        self.spend(1, 2, value_bytes(&schema))?;
        self.definitions.push(schema);
        Ok(reference(self.definitions.len() - 1))
    }

    fn conjunction(&mut self, terms: Vec<Term>) -> Lowered {
        let mut terms = self.take_apart(terms)?;
        self.drop_choices(&mut terms, self.effort.choices);
        let known = match self.progress.get(&terms) {
            _ if terms.is_empty() => Some(true.into()),
            Some(Progress::Done(schema)) => Some(schema.clone()),
            // A choice that leads back to itself adds no value to those of its other branches.
            Some(Progress::Begun { nesting, .. }) if *nesting == self.nesting => Some(false.into()),
            Some(Progress::Begun { definition, .. }) => Some(reference(*definition)),
            None if self.nesting > self.effort.nesting || self.levels == MAX_LEVELS => {
                self.is_exact = false;
                Some(true.into())
            }
            None => None,
        };
        if let Some(schema) = known {
            self.has_any |= schema == true;
            return Ok(schema);
        }

        let (nesting, definition) = (self.nesting, self.definitions.len());
        self.definitions.push(Value::Null);
        self.progress.insert(terms.clone(), Progress::Begun { nesting, definition });
        self.levels += 1;
        self.meter.keep_stack(STACK_LEVELS_EACH * self.levels)?;
        self.spend(1, 0, 512 + size_of_val(&*terms))?;
        let schema = match terms.iter().position(|term| matches!(term, Term::Choice(..))) {
            Some(at) => self.choice(&terms, at)?,
            None => self.value(&self.keywords(&terms))?,
        };
        self.levels -= 1;

        let is_inline = is_inline(&schema);
        self.spend(1, if is_inline { 1 } else { 2 }, value_bytes(&schema))?;
        let used = if is_inline { schema.clone() } else { reference(definition) };
        self.definitions[definition] = schema;
        self.progress.insert(terms, Progress::Done(used.clone()));
        Ok(used)
    }

    /// Multiplies out the choice at this place.
    fn choice(&mut self, terms: &[Term], at: usize) -> Lowered {
        let mut lowered = Vec::new();
        for branch in self.branches(terms[at]) {
            let mut terms = terms.to_vec();
            terms[at] = Term::Whole(index(branch));
            self.spend(1, 0, MEMBER_BYTES)?;
            lowered.push(self.conjunction(terms)?);
        }
        lowered.retain(|schema| *schema != false);
        // The grammar cannot rule out a value that fits two branches.
        self.is_exact &= !matches!(terms[at], Term::Choice(_, "oneOf"));
        Ok(any_of(lowered))
    }

    /// The schema for a value that all of `nodes` apply to, of each type that they allow.
    fn value(&mut self, nodes: &[&'a Node]) -> Lowered {
        // Zod writes `undefined` as `{"not": {}}`.
        if operands(nodes, "not").any(|node| self.document.nodes[index(node)].is_empty()) {
            return Ok(false.into());
        }
        let is_lowered = |name: &String| Keyword::named(name).is_some_and(|it| it.is_lowered);
        self.is_exact &= nodes.iter().all(|node| node.keys().all(is_lowered));
        if operands(nodes, "enum").next().is_some() {
            return self.enumeration(nodes);
        }
        let mut lowered = Vec::new();
        for name in ["null", "boolean", "integer", "string", "array", "object"] {
            lowered.push(match name {
                _ if !allows(nodes, name) => continue,
                "integer" => self.number(nodes)?,
                "string" => self.string(nodes)?,
                "array" => self.array(nodes)?,
                "object" => self.object(nodes)?,
                _ => json!({"type": name}),
            });
        }
        lowered.retain(|schema| *schema != false);
        self.spend(1, lowered.len(), 0)?;
        Ok(any_of(lowered))
    }
}

/// None of `branches` is `false`.
pub(super) fn any_of(mut branches: Vec<Value>) -> Value {
    match branches.len() {
        0 | 1 => branches.pop().unwrap_or(false.into()),
        _ => Value::from_iter([("anyOf", branches)]),
    }
}

/// What the names and constants of `schema` take in the lexer, before it checks its fuel.
fn literal_bytes(schema: &Value) -> usize {
    let long = |text: &str| text.len().saturating_sub(20) * BYTES_PER_CHARACTER;
    let constants = schema["enum"].as_array().map_or(0, Vec::len);
    constants * BYTES_PER_CONSTANT
        + match schema {
            Value::String(text) => long(text),
            Value::Array(items) => items.iter().map(literal_bytes).sum(),
            Value::Object(fields) => {
                fields.iter().map(|(name, it)| long(name) + literal_bytes(it)).sum()
            }
            _ => 0,
        }
}

fn reference(definition: usize) -> Value {
    json!({"$ref": format!("#/$defs/{definition}")})
}

/// Whether a schema is cheaper to repeat than to refer to. Constants that are branches of one
/// `anyOf` then also make one lexeme.
fn is_inline(schema: &Value) -> bool {
    let is_small = |(name, operand): (&String, &Value)| match name.as_str() {
        "enum" => operand[1].is_null() && value_bytes(operand) < 256,
        name => ["type", "$ref"].contains(&name),
    };
    schema.as_object().is_none_or(|keywords| keywords.iter().all(is_small))
}
