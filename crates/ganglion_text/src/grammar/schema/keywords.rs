//! The keywords that validate. All others are annotations.

use serde_json::Value;

pub(super) const TYPES: [&str; 7] =
    ["null", "boolean", "number", "integer", "string", "array", "object"];
/// The formats that `llguidance` has patterns for. Any other is an annotation.
pub(super) const FORMATS: [&str; 10] =
    ["date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

/// What a keyword's value is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operand {
    Schema,
    Schemas,
    NamedSchemas,
    Reference,
    Count,
    Bound,
    /// Each of the rest has a form of its own.
    Other,
}

pub(super) struct Keyword {
    pub operand: Operand,
    /// The one type that it says anything about.
    pub of_type: Option<&'static str>,
    /// The first draft that has it, by its number or its year.
    pub since: u32,
    /// Whether the grammar takes it into account at all.
    pub is_lowered: bool,
}

impl Keyword {
    pub fn named(name: &str) -> Option<Self> {
        use Operand::*;
        let (operand, of_type, since, is_lowered) = match name {
            // `const` is so often written into schemas of draft 4 that it counts there too.
            "type" | "enum" | "const" => (Other, None, 4, true),
            "allOf" | "anyOf" | "oneOf" => (Schemas, None, 4, true),
            "$ref" => (Reference, None, 4, true),
            "$recursiveRef" | "$dynamicRef" => (Reference, None, 2019, true),
            "not" => (Schema, None, 4, false),
            "if" | "then" | "else" => (Schema, None, 7, false),

            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                (Bound, Some("number"), 4, true)
            }
            "multipleOf" => (Other, Some("number"), 4, true),

            "minLength" | "maxLength" => (Count, Some("string"), 4, true),
            "pattern" | "format" => (Other, Some("string"), 4, true),

            "items" | "additionalItems" => (Schema, Some("array"), 4, true),
            "prefixItems" => (Schemas, Some("array"), 2020, true),
            "minItems" | "maxItems" => (Count, Some("array"), 4, true),
            "uniqueItems" => (Other, Some("array"), 4, false),
            "contains" => (Schema, Some("array"), 6, false),
            "minContains" | "maxContains" => (Count, Some("array"), 2019, false),
            "unevaluatedItems" => (Schema, Some("array"), 2019, false),

            "properties" | "patternProperties" => (NamedSchemas, Some("object"), 4, true),
            "additionalProperties" => (Schema, Some("object"), 4, true),
            "required" => (Other, Some("object"), 4, true),
            "minProperties" | "maxProperties" => (Count, Some("object"), 4, true),
            "propertyNames" => (Schema, Some("object"), 6, false),
            "dependencies" => (NamedSchemas, Some("object"), 4, false),
            "dependentRequired" | "dependentSchemas" => (NamedSchemas, Some("object"), 2019, false),
            "unevaluatedProperties" => (Schema, Some("object"), 2019, false),
            _ => return None,
        };
        Some(Self { operand, of_type, since, is_lowered })
    }

    /// Whether it says anything about the values that a `type` allows.
    pub fn applies_to(&self, types: &Value) -> bool {
        let is_own = |name: &Value| {
            self.of_type.is_none_or(|own| name == own || own == "number" && name == "integer")
        };
        match types {
            Value::String(_) => is_own(types),
            Value::Array(names) => names.iter().any(is_own),
            _ => true,
        }
    }
}

/// The draft that a schema's `$schema` names, or else the latest.
pub(super) fn draft_of(schema: &Value) -> u32 {
    let uri = schema["$schema"].as_str().unwrap_or_default();
    let drafts = [("draft-04", 4), ("draft-06", 6), ("draft-07", 7), ("2019-09", 2019)];
    drafts.into_iter().find(|(name, _)| uri.contains(name)).map_or(2020, |(_, draft)| draft)
}
