//! The `tojson` filter of `transformers`, which is Python's `json.dumps`: spaces after separators,
//! keys in their own order, nothing escaped for HTML.

use minijinja::value::{Rest, Serde, ValueKind, ValueOrKwargs};
use minijinja::{Error, ErrorKind, State, Value};

use super::arguments::{bind, typed};
use super::measuring::{self, check_depth};
use super::memory;
use super::printing::float;
use super::quoting::{ESCAPE, MARK};

const MAX_INDENT: usize = 256;
/// What a parsed value takes apart from its text, in both of the forms that it goes through.
const PARSED_VALUE_BYTES: usize = 512;

pub(super) fn tojson(
    state: &State,
    value: &Value,
    args: Rest<ValueOrKwargs>,
) -> Result<String, Error> {
    let names = ["ensure_ascii", "indent", "separators", "sort_keys"];
    let [ensure_ascii, indent, separators, sort_keys] = bind(&args.into_values(), names)?;
    let indent = typed::<Option<Value>>(&indent)?.as_ref().map(margin);
    let [item_separator, key_separator] = match typed::<Option<Value>>(&separators)? {
        Some(pair) => {
            [pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()]
        }
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let mut writer = Writer {
        state,
        json: String::new(),
        indent,
        item_separator,
        key_separator,
        ensure_ascii: ensure_ascii.is_true(),
        sort_keys: sort_keys.is_true(),
    };
    writer.value(value, 0)?;
    Ok(writer.json)
}

/// The value that a string spells in JSON, or else what it was given. Jinja has no such filter: it is
/// for the built-in templates.
pub(super) fn json_or_text(state: &State, value: &Value) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return Ok(value.clone()) };
    let values = match text.trim_start().starts_with(['[', '{']) {
        true => 1 + text.matches([',', '[', '{']).count(),
        false => 1,
    };
    state.consume_fuel((values + text.len() / 64) as u64)?;
    memory::reserve(state, 2 * text.len() + values.saturating_mul(PARSED_VALUE_BYTES))?;
    let parsed = serde_json::from_str::<serde_json::Value>(text);
    Ok(parsed.map_or_else(|_| value.clone(), |json| Value::from(Serde(&json))))
}

/// An indent is a number of spaces, or a string.
pub(super) fn margin(indent: &Value) -> String {
    match indent.is_number() {
        true => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
        false => indent.to_string(),
    }
}

struct Writer<'a, 'template, 'environment> {
    state: &'a State<'template, 'environment>,
    json: String,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        check_depth(depth)?;
        self.state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)?;
        let text = value.as_str().unwrap_or_default();
        let escapes = text.bytes().filter(|&byte| byte < b' ' || self.ensure_ascii && byte > b'~');
        memory::reserve(self.state, self.json.len() + text.len() + 5 * escapes.count())?;
        match value.kind() {
            ValueKind::None => self.json += "null",
            ValueKind::Bool => self.json += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.json += &value.to_string(),
            ValueKind::Number => {
                self.json += &float(f64::try_from(value.clone())?).replace("inf", "Infinity");
            }
            ValueKind::String => self.string(text),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.collection(value, depth)?;
            }
            kind => {
                let problem = format!("tojson cannot write a value that is {kind}");
                return Err(Error::new(ErrorKind::InvalidOperation, problem));
            }
        }
        Ok(())
    }

    fn collection(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items = measuring::items(self.state, value)?;
        let margin = self.indent.as_ref().map_or(0, String::len) * (depth + 1);
        let punctuation = margin + self.item_separator.len() + self.key_separator.len();
        self.state.consume_fuel(items.len() as u64 * punctuation as u64 / 64)?;
        memory::reserve(self.state, self.json.len() + items.len().saturating_mul(punctuation))?;
        if is_map && self.sort_keys {
            items.sort();
        }
        self.json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.json += &self.item_separator;
            }
            self.new_line(depth + 1);
            if is_map {
                self.key(item, depth)?;
                self.json += &self.key_separator;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    /// A key that is no string is written as JSON, in quotes.
    fn key(&mut self, key: &Value, depth: usize) -> Result<(), Error> {
        let quote = if key.as_str().is_some() { "" } else { "\"" };
        self.json += quote;
        self.value(key, depth + 1)?;
        self.json += quote;
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json.extend(std::iter::repeat_n(indent.as_str(), depth));
        }
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && ![MARK, ESCAPE].contains(&character) {
                let mut units = [0; 2];
                self.json.extend(
                    character.encode_utf16(&mut units).iter().map(|unit| format!("\\u{unit:04x}")),
                );
            } else {
                self.json.push(character);
            }
        }
    }
}
