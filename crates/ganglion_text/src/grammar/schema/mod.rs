//! JSON Schema support, split between the grammar (during decoding) and a validator (afterwards).
//!
//! A schema of any draft is read into a [`Document`](document::Document). The document is lowered
//! to a schema that `llguidance` compiles in linear time, but that may be more permissive. In that
//! case the finished value is also checked by a [`Validator`].

mod conjunction;
mod containers;
mod document;
mod integers;
mod keywords;
mod lowering;
mod numbers;
mod patterns;
mod probe;
mod reader;
mod rendering;
mod scalars;
mod validator;

pub(super) use integers::IntegerLexemes;
pub(super) use lowering::STACK_LEVELS;
use probe::Probes;
use serde_json::{Map, Value};
pub(super) use validator::Validator;

use super::{
    GrammarError,
    meter::{Meter, regex_bytes},
};

/// The whitespace between JSON tokens: nothing, a space, or one line break and its indentation.
/// This covers the layouts that models write, and prevents endless whitespace.
const WHITESPACE: &str = r"\x20|\x0A[\x20\x09]{0,32}";

/// What the schemas of one grammar share.
#[derive(Default)]
pub(super) struct Schemas {
    pub integers: IntegerLexemes,
    probes: Probes,
}

impl Schemas {
    /// The schema that `llguidance` is to compile for `schema`, and a validator for what that
    /// leaves out. A schema whose `x-guidance` is `lenient` gets none.
    pub fn lower(
        &mut self,
        schema: &Value,
        meter: &mut Meter,
    ) -> Result<(Value, Option<Validator>), GrammarError> {
        let options = options(schema, meter)?;
        let is_on = |name| options.get(name) == Some(&Value::Bool(true));
        let mut document = reader::read(schema, is_on("lenient"), meter)?;
        if is_on("coerce_one_of") {
            document.coerce_one_of();
        }
        let (mut lowered, is_exact) = lowering::lower(&document, self, meter)?;
        let is_checked = !is_exact && !is_on("lenient");
        let validator = is_checked.then(|| Validator::new(&document, meter)).transpose()?;
        lowered["x-guidance"] = options.into();
        meter.release(document.bytes);
        Ok((lowered, validator))
    }
}

/// A validator for all of `schema`.
pub(super) fn validator(schema: &Value, meter: &mut Meter) -> Result<Validator, GrammarError> {
    let document = reader::read(schema, false, meter)?;
    let validator = Validator::new(&document, meter)?;
    meter.release(document.bytes);
    Ok(validator)
}

/// The options in `x-guidance`, with whitespace bounded by default.
fn options(schema: &Value, meter: &mut Meter) -> Result<Map<String, Value>, GrammarError> {
    let mut options = match &schema["x-guidance"] {
        Value::Null => Map::new(),
        Value::Object(options) => options.clone(),
        _ => return Err(GrammarError::invalid("`x-guidance` must be an object")),
    };
    if !options.contains_key("whitespace_flexible") {
        options.entry("whitespace_pattern").or_insert_with(|| WHITESPACE.into());
    }
    for pattern in options.values().filter_map(Value::as_str) {
        meter.keep_scratch(regex_bytes(pattern))?;
    }
    Ok(options)
}
