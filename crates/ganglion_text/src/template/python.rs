//! Where `minijinja` differs from Jinja on Python in ways that chat templates meet.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use super::tojson::tojson;

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(method);
    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", |text: String, set: Option<&str>| {
        strip(&text, "strip", set).to_owned()
    });
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    Ok(environment)
}

/// Jinja reads every line end as `\n`. `{% generation %}` only labels text for training, and is a
/// scope of its own, as `{% with %}` is.
pub(super) fn adapt_source(source: &str) -> Box<str> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let adapt_tag = |tag: &str| {
        let name = tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim());
        match name {
            Some("generation" | "endgeneration") => tag.replacen("generation", "with", 1),
            _ => tag.to_owned(),
        }
    };
    source.split_inclusive("{%").map(adapt_tag).collect::<String>().into()
}

fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    let missing = || Error::new(ErrorKind::InvalidOperation, "index: not found");
    Ok(match (value.as_str(), name) {
        (Some(text), "strip" | "lstrip" | "rstrip") => {
            strip(text, name, from_args::<(_,)>(args)?.0).into()
        }
        (Some(text), "removeprefix") => {
            text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()
        }
        (Some(text), "removesuffix") => {
            text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into()
        }
        (Some(text), "rsplit") if !args.is_empty() => {
            let (separator, limit): (&str, Option<i64>) = from_args(args)?;
            let limit = limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
            let parts: Vec<_> = text.rsplitn(limit.saturating_add(1), separator).collect();
            parts.into_iter().rev().collect()
        }
        (Some(text), "index") => {
            let at = text.find(from_args::<(&str,)>(args)?.0).ok_or_else(missing)?;
            text[..at].chars().count().into()
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(args)?;
            value.try_iter()?.position(|item| item == *wanted).ok_or_else(missing)?.into()
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args)?,
    })
}

/// Python counts the four information separators as white space.
fn strip<'a>(text: &'a str, method: &str, set: Option<&str>) -> &'a str {
    let strips = |character: char| match set {
        Some(set) => set.contains(character),
        None => character.is_whitespace() || ('\x1C'..='\x1F').contains(&character),
    };
    match method {
        "lstrip" => text.trim_start_matches(strips),
        "rstrip" => text.trim_end_matches(strips),
        _ => text.trim_matches(strips),
    }
}
