//! A request's JSON, read one field at a time. So an error can name its field, and a field that
//! nobody asks for is never parsed.

mod surrogates;

use std::{
    borrow::Cow,
    cell::Cell,
    collections::BTreeMap,
    fmt::Display,
    ops::{Range, RangeInclusive},
};

use axum::http::StatusCode;
use bevy_ganglion::Bytes;
use serde::de::DeserializeOwned;
use serde_json::{Number, Value, value::RawValue};

use crate::commands::serve::{
    error::{ApiError, Result},
    limits,
};

/// The number of values that a schema's value counts as, since the compiled grammar keeps a copy of
/// it.
const GRAMMAR_WEIGHT: usize = 2;
/// One of these comes before each value in a list or an object.
const VALUE_MARKS: &[u8] = b",[{";

pub struct Fields<'a> {
    body: Cow<'a, str>,
    /// The position of each field's value in the body.
    fields: BTreeMap<String, Range<usize>>,
    /// How many values have been parsed, and how many may be.
    values: (Cell<usize>, usize),
}

impl<'a> Fields<'a> {
    pub fn new(body: &'a str, most_values: usize) -> Result<Self> {
        let (body, values) = (surrogates::replace_lone(body), (Cell::new(0), most_values));
        let mut this = Self { body, fields: BTreeMap::new(), values };
        this.check_count(count(&this.body, b":"))?;
        let fields: BTreeMap<String, &RawValue> =
            serde_json::from_str(&this.body).map_err(|cause| {
                let message = format!("the body is not a JSON object: {cause}");
                ApiError::new(StatusCode::BAD_REQUEST, message)
            })?;
        for (name, value) in fields.into_iter().filter(|(_, value)| value.get() != "null") {
            let start = value.get().as_ptr().addr() - this.body.as_ptr().addr();
            this.fields.insert(name, start..start + value.get().len());
        }
        Ok(this)
    }

    /// The size of the body.
    pub fn len(&self) -> usize {
        self.body.len()
    }

    /// A field's JSON, unless it is absent or null.
    pub fn raw(&self, name: &str) -> Option<&str> {
        self.fields.get(name).map(|place| &self.body[place.clone()])
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.parse(name, VALUE_MARKS)
    }

    /// As [`get`](Self::get), for lists of token ids. Those take less memory than they did as text.
    pub fn get_ids<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.parse(name, b"[")
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    pub fn number(&self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        self.get(name)?.map(|value| within(name, value, range)).transpose()
    }

    /// A whole number, which may be written as `16.0`.
    pub fn integer(&self, name: &str, range: RangeInclusive<i128>) -> Result<Option<i128>> {
        let Some(number) = self.get::<Number>(name)? else { return Ok(None) };
        let float = || number.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i128);
        let value = number.as_i128().or_else(float);
        let value = value.ok_or_else(|| ApiError::invalid(name, "it must be a whole number"))?;
        within(name, value, range).map(Some)
    }

    pub fn count(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let range = *range.start() as i128..=*range.end() as i128;
        Ok(self.integer(name, range)?.map(|count| count as usize))
    }

    /// A count for which -1 means no limit, as in other local servers.
    pub fn limit(&self, name: &str) -> Result<Option<usize>> {
        let limit = self.integer(name, -1..=u64::MAX.into())?;
        Ok(limit.map(|limit| usize::try_from(limit).unwrap_or(usize::MAX)))
    }

    /// One string, or a list of them.
    pub fn strings(&self, name: &str) -> Result<Vec<String>> {
        match self.raw(name) {
            Some(json) if json.starts_with('"') => Ok(self.get(name)?.into_iter().collect()),
            _ => Ok(self.get(name)?.unwrap_or_default()),
        }
    }

    /// Rejects a field that would change the reply but is not supported.
    pub fn refuse(&self, name: &str, reason: &str) -> Result<()> {
        match self.raw(name) {
            None | Some("\"\"" | "[]") => Ok(()),
            Some(_) => Err(ApiError::invalid(name, reason)),
        }
    }

    /// Counts the values of stored `json` that the body refers to, against the body's limit.
    pub fn count_values_of(&self, json: &str) -> Result<()> {
        self.add_values(count(json, VALUE_MARKS))
    }

    /// Accounts for compiling a field that has been parsed.
    pub fn count_as_grammar(&self, name: &str) -> Result<()> {
        self.add_values((GRAMMAR_WEIGHT - 1) * count(self.raw(name).unwrap_or(""), VALUE_MARKS))
    }

    /// Parses the schema that a field holds as a string, and accounts for that and for compiling it.
    pub fn schema_in_string(&self, name: &str, json: &str) -> Result<Value> {
        self.add_values(GRAMMAR_WEIGHT * count(json, VALUE_MARKS))?;
        serde_json::from_str(json).map_err(|cause| ApiError::invalid(name, cause))
    }

    /// The maximum memory for compiling a grammar from this body.
    pub fn compiler_memory(&self) -> Bytes {
        limits::compiler_memory(self.values.1)
    }

    /// Parses a field that has about as many values as it has `marks`.
    fn parse<T: DeserializeOwned>(&self, name: &str, marks: &[u8]) -> Result<Option<T>> {
        let Some(json) = self.raw(name) else { return Ok(None) };
        self.add_values(count(json, marks))?;
        serde_json::from_str(json).map(Some).map_err(|cause| {
            // Its line and column count from the start of the field.
            let cause = cause.to_string();
            ApiError::invalid(name, cause.rsplit_once(" at line ").map_or(&*cause, |it| it.0))
        })
    }

    fn add_values(&self, more: usize) -> Result<()> {
        self.values.0.update(|values| values + more);
        self.check_count(self.values.0.get())
    }

    fn check_count(&self, values: usize) -> Result<()> {
        let most = self.values.1;
        if values > most {
            return Err(ApiError::too_large(format!(
                "the body has more than {most} JSON values (each value in an enforced schema counts \
                 as {GRAMMAR_WEIGHT}): send fewer, or raise --max-body"
            )));
        }
        Ok(())
    }
}

pub fn within<T: PartialOrd + Display>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<T> {
    if !range.contains(&value) {
        let (least, most) = range.into_inner();
        return Err(ApiError::invalid(name, format!("{value} is not from {least} to {most}")));
    }
    Ok(value)
}

/// How many of `marks` there are in `json`, outside its strings.
fn count(json: &str, marks: &[u8]) -> usize {
    let (mut bytes, mut is_text, mut count) = (json.bytes(), false, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_text = !is_text,
            _ => count += usize::from(!is_text && marks.contains(&byte)),
        }
    }
    count
}
