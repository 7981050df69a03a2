//! A type's JSON schema, narrowed to what serde reads.

use schemars::{JsonSchema, Schema, generate::SchemaSettings, transform::transform_subschemas};
use serde_json::Value;

/// Keywords whose schemas describe the same value as the schema that has them.
const COMBINATORS: [&str; 4] = ["allOf", "anyOf", "oneOf", "$ref"];

pub fn of<T: JsonSchema>() -> Value {
    // Inline, so that a model that is shown a tool need follow no reference.
    let settings =
        SchemaSettings::default().with(|it| (it.inline_subschemas, it.meta_schema) = (true, None));
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    bound_integers(&mut schema);
    close_objects(&mut schema);
    schema.to_value()
}

/// `schemars` gives a wide integer's range only as a `format`, which is no constraint.
fn bound_integers(schema: &mut Schema) {
    let range: Option<(i64, u64)> = match schema.get("format").and_then(Value::as_str) {
        Some("int32") => Some((i32::MIN.into(), i32::MAX as u64)),
        Some("uint32") => Some((0, u32::MAX.into())),
        Some("int64") => Some((i64::MIN, i64::MAX as u64)),
        Some("uint64") => Some((0, u64::MAX)),
        Some("int") => Some((isize::MIN as i64, isize::MAX as u64)),
        Some("uint") => Some((0, usize::MAX as u64)),
        _ => None,
    };
    if let Some((least, most)) = range {
        let keywords = schema.ensure_object();
        keywords.entry("minimum").or_insert(least.into());
        keywords.entry("maximum").or_insert(most.into());
    }
    transform_subschemas(&mut bound_integers, schema);
}

/// serde passes over unknown fields, and a small model would go on inventing them. A struct with a
/// flattened enum stays open, since each of its schemas knows only some of its fields.
fn close_objects(schema: &mut Schema) {
    let has = |keyword: &str| schema.get(keyword).is_some();
    if has("allOf") || has("type") && COMBINATORS.into_iter().any(has) {
        return;
    }
    let types = schema.get("type");
    let is_object = |it: &Value| {
        it == "object" || it.as_array().is_some_and(|all| all.contains(&"object".into()))
    };
    if types.is_some_and(is_object) {
        schema.ensure_object().entry("additionalProperties").or_insert(false.into());
    }
    transform_subschemas(&mut close_objects, schema);
}
