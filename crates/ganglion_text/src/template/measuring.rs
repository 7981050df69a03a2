//! Filters that measure a value: they charge fuel for all its contents, and reject it if it is
//! nested too deeply.

use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, ErrorKind, State, Value};

use super::memory::{self, ITEM_BYTES};

/// What an item of a collection is printed with, or a number printed as.
const PUNCTUATION_BYTES: usize = 8;
/// The same as the JSON parser's nesting limit.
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
    let size = visit(state, &value, 0, &|part, depth| match depth > 0 && is_a(part, LOOP) {
        true => Err(refuse("a list or a dictionary cannot hold `loop`")),
        false => Ok(()),
    })?;
    // Whatever takes the value may copy it, or print it.
    memory::reserve(state, size)?;
    Ok(value)
}

/// Measures a value that is assigned to a namespace attribute, the only storage that outlives a
/// loop iteration.
pub(super) fn stored(state: &State, value: Value) -> Result<Value, Error> {
    let value = without_view(state, value)?;
    visit(state, &value, 0, &|part, _| match is_a(part, NAMESPACE) || is_a(part, LOOP) {
        true => Err(refuse("a namespace cannot be given a namespace or `loop` to hold")),
        false => Ok(()),
    })?;
    Ok(value)
}

/// Wraps a filter that evaluates its arguments once per item, so that fuel is charged for each
/// item.
pub(super) fn per_item(
    filter: Value,
) -> impl Fn(&mut State, Rest<ValueOrKwargs>) -> Result<Value, Error> {
    move |state, args| {
        let args = args.into_values();
        if let [collection, args @ ..] = &args[..] {
            let spent = |state: &State| state.fuel_levels().map_or(0, |(spent, _)| spent);
            let before = spent(state);
            args.iter().try_for_each(|argument| size(state, argument).map(drop))?;
            let count = collection.try_iter().map_or(0, Iterator::count);
            state.consume_fuel((spent(state) - before).saturating_mul(count as u64))?;
            memory::reserve(state, count.saturating_mul(size_of::<Value>()))?;
        }
        filter.call(state, &args)
    }
}

/// Materializes a lazy slice or concatenation, because nested lazy views have a depth that cannot
/// be measured.
pub(super) fn without_view(state: &State, value: Value) -> Result<Value, Error> {
    Ok(if value.kind() == ValueKind::Iterable { items(state, &value)?.into() } else { value })
}

/// Charges fuel for the contents of `value`, and returns its approximate printed length.
pub(super) fn size(state: &State, value: &Value) -> Result<usize, Error> {
    visit(state, value, 0, &|_, _| Ok(()))
}

/// Calls `check` with each collection in `value`, and its depth. Returns the value's [`size`].
fn visit(
    state: &State,
    value: &Value,
    depth: usize,
    check: &impl Fn(&Value, usize) -> Result<(), Error>,
) -> Result<usize, Error> {
    memory::track(state, value)?;
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
        let len = value.as_str().map_or(0, str::len);
        return state.consume_fuel(len as u64 / 64).map(|()| len);
    }
    check_depth(depth)?;
    check(value, depth)?;
    value.try_iter().into_iter().flatten().try_fold(0, |size: usize, item| {
        state.consume_fuel(1)?;
        let held = (value.kind() == ValueKind::Map).then(|| value.get_item(&item)).transpose()?;
        held.iter().chain([&item]).try_fold(size, |size, part| {
            Ok(size.saturating_add(visit(state, part, depth + 1, check)? + PUNCTUATION_BYTES))
        })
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

/// Collects the items and charges for each, because a lazy value such as `[0] * 99999999` has cost
/// nothing so far.
pub(super) fn items(state: &State, collection: &Value) -> Result<Vec<Value>, Error> {
    paid(state, collection.try_iter()?)
}

pub(super) fn paid(
    state: &State,
    items: impl Iterator<Item: Into<Value>>,
) -> Result<Vec<Value>, Error> {
    let pay = |(item, count): (_, usize)| {
        state.consume_fuel(1)?;
        if count.is_multiple_of(64) {
            memory::reserve(state, count * ITEM_BYTES)?;
        }
        Ok(Into::into(item))
    };
    items.zip(1..).map(pay).collect()
}
