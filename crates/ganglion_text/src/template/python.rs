//! Where `minijinja` differs from Jinja on Python in ways that chat templates meet.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, State, Value};

use super::{filters, markup, measuring, memory, printing, strings};

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|out, state, value| {
        let text = printing::to_str(state, value)?;
        let escaped = text.as_str().and_then(markup::escape_unfenced);
        let text = escaped.map_or(text, Value::from);
        memory::capture(state, text.as_str().map_or(0, str::len))?;
        minijinja::escape_formatter(out, state, &text)
    });
    environment.add_function("joiner", joiner);
    filters::add_to(&mut environment);
    environment
        .add_test("number", |value: &Value| value.is_number() || value.kind() == ValueKind::Bool);
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    Ok(environment)
}

/// Jinja reads every line end as `\n`. `{% generation %}` only labels text for training, and is a
/// scope of its own, as `{% with %}` is.
pub(super) fn adapt_source(source: &str) -> String {
    let source = markup::adapt_source(source).replace("\r\n", "\n").replace('\r', "\n");
    let adapt_tag = |tag: &str| {
        let name = tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim());
        match name {
            Some("generation" | "endgeneration") => tag.replacen("generation", "with", 1),
            _ => tag.to_owned(),
        }
    };
    source.split_inclusive("{%").map(adapt_tag).collect()
}

/// It takes only a string, since what it holds cannot be measured.
fn joiner(separator: Option<&str>) -> Value {
    minijinja_contrib::globals::joiner(separator.map(Value::from))
}

fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Undefined | String | Seq | Map | Iterable)
}

fn method(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), name) {
        (Some(text), _) => strings::call(state, text, name, args),
        // Nothing can be changed in place, so a value is as good as its copy.
        (None, "copy") if value.len().is_some() => Ok(value.clone()),
        (None, "index") if value.len().is_some() => {
            let (wanted,): (&Value,) = from_args(args)?;
            let index = measuring::items(state, value)?.iter().position(|item| item == wanted);
            index.map(Value::from).ok_or_else(strings::not_found)
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, args),
    }
}
