//! The filters of Jinja that `minijinja` lacks, or gives other arguments or results.

use minijinja::value::{Kwargs, Rest, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};

use super::arguments::{bind, no_names, typed};
use super::markup::{self, escape};
use super::measuring::{self, per_item, without_view};
use super::printing::to_str;
use super::strings;
use super::tojson::{margin, tojson};

type Args = Rest<ValueOrKwargs>;

pub(super) fn add_to(environment: &mut Environment) {
    environment.add_filter("center", center);
    environment.add_filter("d", default);
    environment.add_filter("default", default);
    environment.add_filter("dictsort", dictsort);
    environment.add_filter("e", escape);
    environment.add_filter("escape", escape);
    environment.add_filter("float", float);
    environment.add_filter("indent", indent);
    environment.add_filter("int", int);
    environment.add_filter("string", to_str);
    environment.add_filter("tojson", tojson);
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
        ("join", Value::from_function(filters::join)),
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
}

fn center(state: &mut State, text: String, args: Args) -> Result<Value, Error> {
    let [width] = bind(&args.into_values(), ["width"])?;
    strings::call(state, &text, "center", &[or(width, 80)])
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
