//! The filters that measure a value: they pay for all that it holds, and refuse it if it is too deep.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, ErrorKind, State, Value};

/// As deep as JSON is read.
const MAX_VALUE_DEPTH: usize = 128;

/// The name of [`measured`].
pub(super) const MEASURED: &str = "measured";
/// The name of [`stored`].
pub(super) const STORED: &str = "stored";

/// The types whose depth cannot be known, by the names that `minijinja` gives them. A namespace can grow
/// after it has been measured, and a loop does not show the items that it is done with.
const NAMESPACE: &str = "Namespace";
const LOOP: &str = "Loop";

pub(super) fn measured(state: &State, value: Value) -> Result<Value, Error> {
    let value = without_view(state, value)?;
    visit(state, &value, 0, &|part, depth| match depth > 0 && is_a(part, LOOP) {
        true => Err(refuse("a list or a dictionary cannot hold `loop`")),
        false => Ok(()),
    })?;
    Ok(value)
}

/// Measures a value on its way to a namespace's attribute, which alone outlasts a turn of a loop.
pub(super) fn stored(state: &State, value: Value) -> Result<Value, Error> {
    let value = without_view(state, value)?;
    visit(state, &value, 0, &|part, _| match is_a(part, NAMESPACE) || is_a(part, LOOP) {
        true => Err(refuse("a namespace cannot be given a namespace or `loop` to hold")),
        false => Ok(()),
    })?;
    Ok(value)
}

/// Makes a filter that goes through its arguments again for each item pay for them each time.
pub(super) fn per_item(
    filter: Value,
) -> impl Fn(&mut State, Rest<ValueOrKwargs>) -> Result<Value, Error> {
    move |state, args| {
        let args = args.into_values();
        if let [collection, args @ ..] = &args[..] {
            let spent = |state: &State| state.fuel_levels().map_or(0, |(spent, _)| spent);
            let before = spent(state);
            args.iter().try_for_each(|argument| visit(state, argument, 0, &|_, _| Ok(())))?;
            let count = collection.try_iter().map_or(0, Iterator::count);
            state.consume_fuel((spent(state) - before).saturating_mul(count as u64))?;
        }
        filter.call(state, &args)
    }
}

/// A slice or a sum is a view of its operands, and views of views have a depth that does not show.
pub(super) fn without_view(state: &State, value: Value) -> Result<Value, Error> {
    Ok(if value.kind() == ValueKind::Iterable { items(state, &value)?.into() } else { value })
}

/// Calls `check` with each collection in `value`, and its depth.
fn visit(
    state: &State,
    value: &Value,
    depth: usize,
    check: &impl Fn(&Value, usize) -> Result<(), Error>,
) -> Result<(), Error> {
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        return state.consume_fuel(value.as_str().map_or(0, str::len) as u64 / 64);
    }
    check_depth(depth)?;
    check(value, depth)?;
    value.try_iter().into_iter().flatten().try_for_each(|item| {
        state.consume_fuel(1)?;
        let held = (value.kind() == ValueKind::Map).then(|| value.get_item(&item)).transpose()?;
        held.iter().chain([&item]).try_for_each(|part| visit(state, part, depth + 1, check))
    })
}

/// The types are private, and so cannot be downcast to.
fn is_a(value: &Value, name: &str) -> bool {
    value.as_object().is_some_and(|object| object.type_name().ends_with(name))
}

fn refuse(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.into())
}

pub(super) fn check_depth(depth: usize) -> Result<(), Error> {
    if depth > MAX_VALUE_DEPTH {
        return Err(refuse(format!("a value is nested more than {MAX_VALUE_DEPTH} deep")));
    }
    Ok(())
}

/// A collection's items, each paid for as it comes: `[0] * 99999999` has cost nothing so far.
pub(super) fn items(state: &State, collection: &Value) -> Result<Vec<Value>, Error> {
    paid(state, collection.try_iter()?)
}

pub(super) fn paid(
    state: &State,
    items: impl Iterator<Item: Into<Value>>,
) -> Result<Vec<Value>, Error> {
    items.map(|item| state.consume_fuel(1).map(|()| item.into())).collect()
}
