//! Python's `str`, where `minijinja` writes something else: very large and very small floats, and
//! characters that cannot be seen in the strings of a list or a dictionary.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::measuring::{check_depth, size};
use super::memory;
use super::quoting::{ESCAPE, MARK};

pub(super) fn to_str(state: &State, value: &Value) -> Result<Value, Error> {
    Ok(match value.kind() {
        ValueKind::String => value.clone(),
        ValueKind::Undefined => "".into(),
        _ => {
            memory::reserve(state, size(state, value)?)?;
            repr(state, value, 0)?.into()
        }
    })
}

/// Rust's `{:?}` picks the digits and the notation that Python's `repr` does, but writes the
/// exponent bare.
pub(super) fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

fn repr(state: &State, value: &Value, depth: usize) -> Result<String, Error> {
    check_depth(depth)?;
    state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / 64)?;
    let items = || {
        let item = |item: Value| {
            let text = repr(state, &item, depth + 1)?;
            Ok::<_, Error>(match value.kind() {
                ValueKind::Map => {
                    format!("{text}: {}", repr(state, &value.get_item(&item)?, depth + 1)?)
                }
                _ => text,
            })
        };
        Ok::<_, Error>(value.try_iter()?.map(item).collect::<Result<Vec<_>, _>>()?.join(", "))
    };
    Ok(match value.kind() {
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
        ValueKind::String => escape_unseen(&format!("{value:?}")),
        ValueKind::Map => format!("{{{}}}", items()?),
        _ if value.is_tuple() => {
            format!("({}{})", items()?, if value.len() == Some(1) { "," } else { "" })
        }
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", items()?),
        _ => value.to_string(),
    })
}

fn escape_unseen(text: &str) -> String {
    // Rust and Python agree on what is printable, except that Rust escapes a mark that comes first.
    let is_printable = |character| format!("a{character}").escape_debug().count() == 2;
    let mut escaped = String::new();
    for character in text.chars() {
        match u32::from(character) {
            _ if character.is_ascii()
                || [MARK, ESCAPE].contains(&character)
                || is_printable(character) =>
            {
                escaped.push(character);
            }
            code @ ..=0xFF => escaped += &format!("\\x{code:02x}"),
            code @ ..=0xFFFF => escaped += &format!("\\u{code:04x}"),
            code => escaped += &format!("\\U{code:08x}"),
        }
    }
    escaped
}
