//! Estimates the size of a filter's result from its arguments, before the result is allocated.

use minijinja::value::{Rest, ValueOrKwargs};
use minijinja::{Error, State, Value};

use super::measuring::size;
use super::memory::{self, ITEM_BYTES};

/// About how many bytes a filter makes of its value and its other arguments.
pub(super) type Estimate = fn(&State, &[Value]) -> Result<usize, Error>;

/// Wraps `filter` so that it runs only if its result fits in memory. The result is counted
/// immediately, because `map` can collect many results before any is measured.
pub(super) fn growing(
    filter: Value,
    estimate: Estimate,
) -> impl Fn(&mut State, Rest<ValueOrKwargs>) -> Result<Value, Error> {
    move |state, args| {
        let args = args.into_values();
        memory::reserve(state, estimate(state, &args)?)?;
        let result = filter.call(state, &args)?;
        memory::track(state, &result).map(|()| result)
    }
}

/// A list has the value's items, and may be filled up to a number among the arguments.
pub(super) fn listed_bytes(_: &State, args: &[Value]) -> Result<usize, Error> {
    let numbers = args.iter().filter_map(Value::as_usize);
    Ok(numbers.fold(count(args), usize::saturating_add).saturating_mul(ITEM_BYTES))
}

/// The separator is written once for each item.
pub(super) fn joined_bytes(state: &State, args: &[Value]) -> Result<usize, Error> {
    Ok(total(state, args.get(1..).unwrap_or_default())?.saturating_mul(count(args)))
}

/// A character may become an escape of six bytes.
pub(super) fn escaped_bytes(state: &State, args: &[Value]) -> Result<usize, Error> {
    Ok(total(state, args)?.saturating_mul(6))
}

/// Any number in the format may be a width, and any field may hold any argument.
pub(super) fn formatted_bytes(state: &State, args: &[Value]) -> Result<usize, Error> {
    let Some((format, args)) = args.split_first() else { return Ok(0) };
    let format = format.as_str().unwrap_or_default();
    let fields = total(state, args)?.saturating_mul(format.matches('%').count());
    let widths = format.split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok());
    Ok(widths.fold(fields, usize::saturating_add))
}

fn count(args: &[Value]) -> usize {
    args.first().and_then(Value::len).unwrap_or(0)
}

fn total(state: &State, values: &[Value]) -> Result<usize, Error> {
    values.iter().try_fold(0, |sum: usize, value| Ok(sum.saturating_add(size(state, value)?)))
}
