//! The `tojson` filter of `transformers`, which is Python's `json.dumps`: spaces after separators,
//! keys in their own order, nothing escaped for HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::quoting::{ESCAPE, MARK};

const MAX_DEPTH: usize = 128;
const MAX_INDENT: usize = 256;

pub(super) fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option =
        |name| Ok::<_, Error>(options.get::<Option<Value>>(name)?.filter(|value| !value.is_none()));
    let indent = match option("indent")? {
        Some(indent) if indent.is_number() => {
            Some(" ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)))
        }
        indent => indent.map(|text| text.to_string()),
    };
    let [item_separator, key_separator] = match option("separators")? {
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
        ensure_ascii: option("ensure_ascii")?.or(ensure_ascii).is_some_and(|flag| flag.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|flag| flag.is_true()),
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.json)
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
        let refuse =
            |what| Error::new(ErrorKind::InvalidOperation, format!("tojson cannot write {what}"));
        self.state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)?;
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(refuse("a value nested this deeply".into())),
            ValueKind::None => self.json += "null",
            ValueKind::Bool => self.json += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.json += &value.to_string(),
            ValueKind::Number => self.json += &float(f64::try_from(value.clone())?),
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.collection(value, depth)?;
            }
            kind => return Err(refuse(format!("a value that is {kind}"))),
        }
        Ok(())
    }

    fn collection(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<_> = value.try_iter()?.collect();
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
                self.string(&item.to_string());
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

/// Rust's `{:?}` picks the digits and the notation that Python's `repr` does, but writes the
/// exponent bare.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text.replace("inf", "Infinity"),
    }
}
