//! Reads a schema into a [`Document`].

use std::{collections::HashMap, ptr};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::{
    document::{ANY, Document, NEVER, Node},
    keywords::{FORMATS, Keyword, Operand, TYPES, draft_of},
    numbers,
};
use crate::grammar::{
    GrammarError,
    meter::{Meter, value_bytes},
};

/// A malformed keyword is an error, or is passed over if the reading `is_lenient`.
pub(super) fn read(
    schema: &Value,
    is_lenient: bool,
    meter: &mut Meter,
) -> Result<Document, GrammarError> {
    if !schema.is_object() && !schema.is_boolean() {
        return Err(GrammarError::invalid("a schema is an object, as {\"type\": \"string\"}"));
    }
    let mut reader = Reader {
        schema,
        draft: draft_of(schema),
        names: HashMap::new(),
        indices: HashMap::new(),
        unread: Vec::new(),
        document: Document::new(),
    };
    reader.document.bytes = value_bytes(schema) / 2 * 3;
    meter.hold(reader.document.bytes)?;
    // A list is copied on its way into a node.
    meter.afford(2 * value_bytes(schema))?;
    reader.find_names(schema);
    reader.document.root = reader.subschema(schema).unwrap_or(ANY);
    while let Some((index, fields)) = reader.unread.pop() {
        let listed = fields.get("enum").and_then(Value::as_array).into_iter().flatten();
        let constants = listed.chain(fields.get("const"));
        let grown = constants.map(constant_bytes).sum();
        meter.hold(grown)?;
        reader.document.bytes += grown;
        for (name, value) in fields {
            match reader.keyword(index, fields, name, value) {
                Err(Fault::Malformed(cause)) if !is_lenient => {
                    return Err(GrammarError::invalid(format_args!("`{name}` {cause}")));
                }
                Err(Fault::Rounded) => return Err(numbers::rounded(name)),
                _ => {}
            }
        }
    }
    Ok(reader.document)
}

enum Fault {
    /// What is wrong with a keyword, to follow its name.
    Malformed(String),
    /// It has a number whose digits were lost in parsing.
    Rounded,
}

fn expected<T>(found: Option<T>, form: &str) -> Result<T, Fault> {
    found.ok_or_else(|| Fault::Malformed(format!("must be {form}")))
}

struct Reader<'a> {
    schema: &'a Value,
    draft: u32,
    /// The subschemas that have an `$id` or an anchor.
    names: HashMap<&'a str, &'a Value>,
    indices: HashMap<*const Value, usize>,
    unread: Vec<(usize, &'a Node)>,
    document: Document,
}

impl<'a> Reader<'a> {
    /// The node that `schema` is to be read into.
    fn subschema(&mut self, schema: &'a Value) -> Result<usize, Fault> {
        if let Value::Bool(is_true) = schema {
            return Ok(if *is_true { ANY } else { NEVER });
        }
        let fields = expected(schema.as_object(), "given schemas, which are objects or booleans")?;
        Ok(*self.indices.entry(ptr::from_ref(schema)).or_insert_with(|| {
            self.unread.push((self.document.nodes.len(), fields));
            self.document.add(Value::Null)
        }))
    }

    fn keyword(
        &mut self,
        index: usize,
        fields: &'a Node,
        name: &str,
        value: &'a Value,
    ) -> Result<(), Fault> {
        let sibling = |name| fields.get(name).unwrap_or(&Value::Null);
        let counts = |it: &Keyword| it.since <= self.draft && it.applies_to(sibling("type"));
        let Some(keyword) = Keyword::named(name).filter(counts) else { return Ok(()) };
        let (name, operand) = match (name, keyword.operand, value) {
            ("items", _, Value::Array(_)) => ("prefixItems", self.subschemas(value)?),
            ("additionalItems", ..) if !sibling("items").is_array() => return Ok(()),
            ("additionalItems", ..) => ("items", self.subschema(value)?.into()),
            (_, Operand::Schema, _) => (name, self.subschema(value)?.into()),
            (_, Operand::Schemas, _) => (name, self.subschemas(value)?),
            ("dependencies" | "dependentRequired" | "dependentSchemas", ..) => {
                ("dependentSchemas", self.named(value, true)?)
            }
            (_, Operand::NamedSchemas, _) => (name, self.named(value, false)?),
            (_, Operand::Reference, _) => ("allOf", json!([self.target(value)?])),
            (_, Operand::Count, _) => {
                let count = value.as_number().and_then(numbers::whole);
                let count = count.and_then(|count| u64::try_from(count).ok());
                (name, expected(count, "a whole number that is not negative")?.into())
            }
            // In draft 4 these are switches on `minimum` and `maximum`.
            ("exclusiveMinimum" | "exclusiveMaximum", _, Value::Bool(is_on)) => {
                let bound = sibling(if name == "exclusiveMinimum" { "minimum" } else { "maximum" });
                let Some(bound) = bound.as_number().filter(|_| *is_on) else { return Ok(()) };
                (name, numbers::bound(name, bound))
            }
            (_, Operand::Bound, _) => {
                (name, numbers::bound(name, expected(value.as_number(), "a number")?))
            }
            ("multipleOf", ..) => {
                expected(value.as_f64().filter(|&it| it > 0.0), "a number above 0")?;
                (name, numbers::exact(value).ok_or(Fault::Rounded)?)
            }
            ("type", ..) => (name, types(value)?),
            ("const", ..) => self.one_of_the(std::slice::from_ref(value))?,
            ("enum", ..) => self.one_of_the(expected(value.as_array(), "a list")?)?,
            ("required", ..) => (name, strings(value)?),
            ("pattern", ..) => (name, expected(value.as_str(), "a string")?.into()),
            ("format", ..) if FORMATS.iter().any(|format| value == format) => (name, value.clone()),
            ("uniqueItems", ..) if expected(value.as_bool(), "a boolean")? => (name, true.into()),
            _ => return Ok(()),
        };
        // The latest draft has no empty lists of these.
        match (name, operand.as_array().is_some_and(Vec::is_empty)) {
            ("allOf" | "prefixItems" | "required", true) => {}
            (_, true) => self.document.conjoin(index, "allOf", json!([NEVER])),
            _ => self.document.conjoin(index, name, operand),
        }
        Ok(())
    }

    fn subschemas(&mut self, list: &'a Value) -> Result<Value, Fault> {
        expected(list.as_array(), "a list")?.iter().map(|item| self.subschema(item)).collect()
    }

    /// With `takes_lists`, a list of names stands for the schema that requires them.
    fn named(&mut self, schemas: &'a Value, takes_lists: bool) -> Result<Value, Fault> {
        let one = |(name, schema): (&String, &'a Value)| match schema {
            Value::Array(_) if takes_lists => {
                Ok((name.clone(), self.document.add(json!({"required": strings(schema)?}))))
            }
            _ => Ok((name.clone(), self.subschema(schema)?)),
        };
        expected(schemas.as_object(), "an object")?.iter().map(one).collect()
    }

    /// The keyword that allows just these `values`.
    fn one_of_the(&mut self, values: &[Value]) -> Result<(&'static str, Value), Fault> {
        let (containers, scalars): (Vec<_>, Vec<_>) =
            values.iter().partition(|value| value.is_array() || value.is_object());
        let scalars = scalars.into_iter().map(|it| numbers::exact(it).ok_or(Fault::Rounded));
        let scalars: Value = scalars.collect::<Result<_, _>>()?;
        if containers.is_empty() {
            return Ok(("enum", scalars));
        }
        let scalars = Ok(self.document.add(json!({"enum": scalars})));
        let branches = containers.into_iter().map(|value| self.constant(value));
        Ok(("anyOf", branches.chain([scalars]).collect::<Result<_, _>>()?))
    }

    /// The node that allows just `value`.
    fn constant(&mut self, value: &Value) -> Result<usize, Fault> {
        let keywords = match value {
            Value::Array(items) if items.is_empty() => json!({"type": ["array"], "items": NEVER}),
            Value::Array(items) => {
                let each: Result<Value, _> = items.iter().map(|item| self.constant(item)).collect();
                json!({"type": ["array"], "prefixItems": each?, "items": NEVER, "minItems": items.len()})
            }
            Value::Object(fields) => {
                let each = fields.iter().map(|(name, value)| Ok((name, self.constant(value)?)));
                json!({
                    "type": ["object"],
                    "properties": each.collect::<Result<Value, _>>()?,
                    "required": Vec::from_iter(fields.keys()),
                    "additionalProperties": NEVER,
                })
            }
            _ => json!({"enum": [numbers::exact(value).ok_or(Fault::Rounded)?]}),
        };
        Ok(self.document.add(keywords))
    }

    fn target(&mut self, reference: &Value) -> Result<usize, Fault> {
        let reference = expected(reference.as_str(), "a string")?;
        let (base, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let resource = if base.is_empty() { Some(&self.schema) } else { self.names.get(base) };
        let found = resource.and_then(|&resource| match fragment {
            "" | "/" => Some(resource),
            _ if fragment.starts_with('/') => (resource.pointer(fragment))
                .or_else(|| resource.pointer(&percent_decode_str(fragment).decode_utf8_lossy())),
            _ => self.names.get(fragment).copied(),
        });
        let missing = || format!("points to {reference}, which is not in the schema: inline it");
        let target = self.subschema(found.ok_or_else(|| Fault::Malformed(missing()))?)?;
        self.document.targets.push(target);
        Ok(target)
    }

    fn find_names(&mut self, value: &'a Value) {
        for key in ["$id", "id", "$anchor", "$dynamicAnchor"] {
            if let Some(name) = value[key].as_str() {
                self.names.entry(name.trim_matches('#')).or_insert(value);
            }
        }
        let fields = value.as_object().into_iter().flat_map(Map::values);
        fields.chain(value.as_array().into_iter().flatten()).for_each(|it| self.find_names(it));
    }
}

/// An array or an object grows into a node for each value in it.
fn constant_bytes(value: &Value) -> usize {
    if value.is_array() || value.is_object() { 12 * value_bytes(value) } else { 0 }
}

fn types(value: &Value) -> Result<Value, Fault> {
    let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    if let Some(name) = names.iter().find(|&name| TYPES.iter().all(|known| name != known)) {
        return Err(Fault::Malformed(format!(
            "is {name}, but must be one of {}",
            TYPES.join(", ")
        )));
    }
    Ok(TYPES.into_iter().filter(|known| names.iter().any(|name| name == known)).collect())
}

/// A list of strings, without repeats.
fn strings(value: &Value) -> Result<Value, Fault> {
    let names = value.as_array().and_then(|all| {
        all.iter().map(|name| Some((name.as_str()?.into(), Value::Null))).collect::<Option<Node>>()
    });
    Ok(expected(names, "a list of strings")?.into_iter().map(|(name, _)| name).collect())
}
