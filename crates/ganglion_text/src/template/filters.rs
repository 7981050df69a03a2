//! The filters of Jinja that `minijinja` lacks, or gives other arguments or results.

use minijinja::value::{Kwargs, Rest, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};

use super::arguments::{bind, no_names, typed};
use super::growth::{
    Estimate, escaped_bytes, formatted_bytes, growing, joined_bytes, listed_bytes,
};
use super::markup::{self, escape};
use super::measuring::{self, per_item, without_view};
use super::printing::to_str;
use super::tojson::{json_or_text, margin, tojson};
use super::{memory, strings};

type Args = Rest<ValueOrKwargs>;

pub(super) fn add_to(environment: &mut Environment) {
    environment.add_filter("d", default);
    environment.add_filter("default", default);
    environment.add_filter("dictsort", dictsort);
    environment.add_filter("float", float);
    environment.add_filter("int", int);
    environment.add_filter("json_or_text", json_or_text);
    environment.add_filter("string", to_str);
    environment.add_filter("trim", trim);
    environment.add_filter("truncate", truncate);
    environment.add_filter(markup::FILTER, markup::fence);
    environment.add_filter(measuring::MEASURED, measuring::measured);
    environment.add_filter(measuring::STORED, measuring::stored);
    // Jinja has no such filter, and its result holds more than it shows.
    environment.remove_filter("chain");
    // Each takes a filter, a test or an attribute's path, to use on every item.
    for (name, filter) in [
        ("groupby", Value::from_function(filters::groupby)),
        ("join", Value::from_function(growing(Value::from_function(filters::join), joined_bytes))),
        ("map", Value::from_function(map)),
        ("max", Value::from_function(filters::max)),
        ("min", Value::from_function(filters::min)),
        ("reject", Value::from_function(filters::reject)),
        ("rejectattr", Value::from_function(filters::rejectattr)),
        ("select", Value::from_function(filters::select)),
        ("selectattr", Value::from_function(filters::selectattr)),
        ("sort", Value::from_function(sort)),
        ("sum", Value::from_function(filters::sum)),
        ("unique", Value::from_function(filters::unique)),
    ] {
        environment.add_filter(name, per_item(filter));
    }
    // Each can make a value that is far larger than its arguments.
    let counts_itself: Estimate = |_, _| Ok(0);
    for (name, filter, estimate) in [
        ("batch", Value::from_function(filters::batch), listed_bytes as Estimate),
        ("center", Value::from_function(center), counts_itself),
        ("e", Value::from_function(escape), escaped_bytes),
        ("escape", Value::from_function(escape), escaped_bytes),
        ("format", Value::from_function(filters::format), formatted_bytes),
        ("indent", Value::from_function(indent), counts_itself),
        ("lines", Value::from_function(lines), counts_itself),
        ("list", Value::from_function(filters::list), listed_bytes),
        ("pprint", Value::from_function(filters::pprint), escaped_bytes),
        ("replace", Value::from_function(replace), counts_itself),
        ("slice", Value::from_function(filters::slice), listed_bytes),
        ("split", Value::from_function(split), counts_itself),
        ("tojson", Value::from_function(tojson), counts_itself),
    ] {
        environment.add_filter(name, growing(filter, estimate));
    }
}

fn center(state: &mut State, text: String, args: Args) -> Result<Value, Error> {
    let [width] = bind(&args.into_values(), ["width"])?;
    strings::call(state, &text, "center", &[or(width, 80)])
}

fn lines(state: &mut State, text: &str) -> Result<Value, Error> {
    strings::call(state, text, "splitlines", &[])
}

fn split(state: &mut State, text: &str, args: Args) -> Result<Value, Error> {
    strings::call(state, text, "split", &args.into_values())
}

fn replace(state: &mut State, value: &Value, args: Args) -> Result<Value, Error> {
    let [old, new, count] = bind(&args.into_values(), ["old", "new", "count"])?;
    let count = typed::<Option<i64>>(&count)?.unwrap_or(-1);
    let (text, args) =
        (to_str(state, value)?, [to_str(state, &old)?, to_str(state, &new)?, count.into()]);
    strings::call(state, text.as_str().unwrap_or_default(), "replace", &args)
}

fn default(value: Value, args: Args) -> Result<Value, Error> {
    let [other, if_false] = bind(&args.into_values(), ["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || if_false.is_true() && !value.is_true();
    Ok(if is_missing { or(other, "") } else { value })
}

fn dictsort(value: &Value, args: Args) -> Result<Value, Error> {
    filters::dictsort(value, by_name(args, ["case_sensitive", "by", "reverse"])?)
}

fn map(state: &mut State, value: Value, args: Args) -> Result<Vec<Value>, Error> {
    filters::map(state, value, args)?.into_iter().map(|item| without_view(state, item)).collect()
}

fn sort(state: &State, value: Value, args: Args) -> Result<Value, Error> {
    filters::sort(state, value, by_name(args, ["reverse", "case_sensitive", "attribute"])?)
}

fn indent(state: &State, text: String, args: Args) -> Result<String, Error> {
    let [width, first, blank] = bind(&args.into_values(), ["width", "first", "blank"])?;
    let margin = margin(&or(width, 4));
    // A line end at the very end is kept, and starts a blank line.
    let (text, mut indented) = (text + "\n", String::new());
    for (index, line) in strings::lines(&text, false).enumerate() {
        state.consume_fuel(1 + margin.len() as u64 / 64)?;
        memory::reserve(state, indented.len() + margin.len() + line.len())?;
        let has_margin =
            if index == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        indented.extend([
            if index == 0 { "" } else { "\n" },
            if has_margin { &margin } else { "" },
            line,
        ]);
    }
    Ok(indented)
}

fn truncate(state: &mut State, value: &Value, args: Args) -> Result<Value, Error> {
    let options = by_name(args, ["length", "killwords", "end", "leeway"])?;
    minijinja_contrib::filters::truncate(state, value, options)
}

fn float(state: &State, value: Value, args: Args) -> Result<Value, Error> {
    let [default] = bind(&args.into_values(), ["default"])?;
    filters::float(state, &unpadded(value), Some(or(default, 0.0)), no_names())
}

fn int(state: &State, value: Value, args: Args) -> Result<Value, Error> {
    let [default, base] = bind(&args.into_values(), ["default", "base"])?;
    filters::int(state, &unpadded(value), Some(or(default, 0)), typed(&base)?, no_names())
}

fn trim(state: &mut State, value: &Value, args: Args) -> Result<Value, Error> {
    let text = to_str(state, value)?;
    strings::call(state, text.as_str().unwrap_or_default(), "strip", &args.into_values())
}

fn or(argument: Value, default: impl Into<Value>) -> Value {
    if argument.is_undefined() { default.into() } else { argument }
}

fn by_name<const N: usize>(args: Args, names: [&'static str; N]) -> Result<Kwargs, Error> {
    let values = bind(&args.into_values(), names)?;
    Ok(names.into_iter().zip(values).filter(|(_, value)| !value.is_undefined()).collect())
}

fn unpadded(value: Value) -> Value {
    value.as_str().map(|text| text.trim().into()).unwrap_or(value)
}
