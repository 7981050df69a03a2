//! Tracks the live memory of a template while it renders.
//!
//! `minijinja`'s fuel counts all allocation and is never refunded. A long chat needs so much fuel
//! that a template could spend it on hundreds of megabytes at once. Strings and lists are therefore
//! also counted for as long as they are alive, and any operation that builds a larger one first
//! checks that it fits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::Object;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::measuring;

/// A place in a list, with the short string that it may hold.
pub(super) const ITEM_BYTES: usize = 96;
const SHORT_STRING_BYTES: usize = 64;
/// A string is built in a buffer that doubles, and is then copied into a value.
const COPIES: usize = 3;
/// The meter's name among the globals. With a space in it, no template can assign to it.
const GLOBAL: &str = "memory meter";

// The filters that a template's source is rewritten to call.
/// Follows each operand of a sum or a product, and takes the operator before it.
pub(super) const OPERAND: &str = "operand";
/// Follows the last of them.
pub(super) const COMPUTED: &str = "computed";
/// Opens a block whose output becomes a value, such as a macro's body.
pub(super) const CAPTURING: &str = "capturing";
/// Takes the length of some literal text in such a block.
pub(super) const WRITING: &str = "writing";
/// Closes the block.
pub(super) const CAPTURED: &str = "captured";

/// The count for one rendering.
#[derive(Debug)]
pub(super) struct Meter(Mutex<Usage>);

impl Object for Meter {}

#[derive(Debug, Default)]
struct Usage {
    limit: usize,
    is_exceeded: bool,
    /// By address. One that only this map refers to is no longer in use.
    values: HashMap<usize, Shared>,
    value_bytes: usize,
    /// The sums and products that are being computed, innermost last.
    results: Vec<PartialResult>,
    /// What each open block has written, innermost last.
    captures: Vec<usize>,
    output: usize,
}

#[derive(Debug)]
enum Shared {
    Text(Arc<str>),
    List(Arc<Vec<Value>>),
}

/// Takes at most `bytes` × `repeats`.
#[derive(Debug)]
struct PartialResult {
    bytes: usize,
    repeats: f64,
}

impl Meter {
    /// Limits the templates of `environment` to `limit` bytes.
    pub(super) fn add_to(environment: &mut Environment, limit: usize) -> Arc<Self> {
        let meter = Arc::new(Self(Mutex::new(Usage { limit, ..Usage::default() })));
        environment.add_global(GLOBAL, Value::from_dyn_object(Arc::clone(&meter)));
        environment.add_filter(OPERAND, operand);
        environment.add_filter(COMPUTED, |state: &State, value: Value| {
            update(state, 0, |usage| _ = usage.results.pop()).map(|()| value)
        });
        environment.add_filter(CAPTURING, |state: &State, _: Value| {
            update(state, 0, |usage| usage.captures.push(0))
        });
        environment.add_filter(WRITING, |state: &State, bytes| capture(state, bytes).map(|()| ""));
        environment.add_filter(CAPTURED, |state: &State, _: Value| {
            update(state, 0, |usage| _ = usage.captures.pop())
        });
        meter
    }

    /// Counts more of the template's output, and says whether there is room for it.
    pub(super) fn add_output(&self, bytes: usize) -> bool {
        let mut usage = self.usage();
        usage.output += bytes;
        usage.make_room(0)
    }

    pub(super) fn is_exceeded(&self) -> bool {
        self.usage().is_exceeded
    }

    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Fails unless there is room to make a value of this size.
pub(super) fn reserve(state: &State, bytes: usize) -> Result<(), Error> {
    if bytes <= SHORT_STRING_BYTES { Ok(()) } else { update(state, bytes, |_| {}) }
}

/// Counts a string or a list, though not its items, for as long as it lives.
pub(super) fn track(state: &State, value: &Value) -> Result<(), Error> {
    let shared = match value.as_str() {
        Some(text) if text.len() <= SHORT_STRING_BYTES => None,
        Some(_) => value.to_str().map(Shared::Text),
        None => value.downcast_object().map(Shared::List),
    };
    let Some(shared) = shared else { return Ok(()) };
    update(state, 0, |usage| {
        let bytes = shared.bytes();
        if usage.values.insert(shared.address(), shared).is_none() {
            usage.value_bytes += bytes;
        }
    })
}

/// Counts text that is about to be written, if it goes into a value instead of the output.
pub(super) fn capture(state: &State, bytes: usize) -> Result<(), Error> {
    update(state, 0, |usage| {
        usage.captures.last_mut().into_iter().for_each(|len| *len = len.saturating_add(bytes));
    })
}

fn operand(state: &State, value: Value, operator: &str) -> Result<Value, Error> {
    // Dividing by a small number multiplies, so a number counts as itself or as its reciprocal.
    let number = f64::try_from(value.clone()).ok().filter(|_| value.is_number());
    let factor = number.filter(|&it| it != 0.0).map_or(1.0, |it| it.abs().max(it.abs().recip()));
    let bytes = if number.is_some() { 0 } else { measuring::size(state, &value)? };
    update(state, 0, |usage| match (operator, usage.results.last_mut()) {
        ("+", Some(sum)) => (sum.bytes, sum.repeats) = (sum.bytes.saturating_add(bytes), 1.0),
        ("*", Some(it)) => (it.bytes, it.repeats) = (it.bytes.max(bytes), it.repeats * factor),
        ("**", Some(power)) => power.repeats = power.repeats.powf(factor),
        _ => usage.results.push(PartialResult { bytes, repeats: factor }),
    })?;
    Ok(value)
}

/// Changes the count, and fails unless there is then room for `more` bytes.
fn update(state: &State, more: usize, change: impl FnOnce(&mut Usage)) -> Result<(), Error> {
    let meter = state.lookup(GLOBAL).and_then(|meter| meter.downcast_object::<Meter>());
    let has_room = meter.is_some_and(|meter| {
        let mut usage = meter.usage();
        change(&mut usage);
        usage.make_room(more)
    });
    has_room.then_some(()).ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "out of memory"))
}

impl Usage {
    /// Frees the values that are no longer in use, if that is needed to make `more` bytes.
    fn make_room(&mut self, more: usize) -> bool {
        let results = self.results.iter().map(|it| (it.bytes as f64 * it.repeats) as usize);
        let growing = results.chain(self.captures.iter().copied()).chain([self.output]);
        let growing = growing.fold(more, usize::saturating_add).saturating_mul(COPIES);
        if self.value_bytes.saturating_add(growing) <= self.limit {
            return true;
        }
        // To free a list may be to free what it holds.
        let mut before = usize::MAX;
        while self.values.len() < before {
            before = self.values.len();
            self.values.retain(|_, value| value.is_in_use());
        }
        self.value_bytes = self.values.values().map(Shared::bytes).sum();
        // The margin stops a template that is near its limit from triggering this sweep at every
        // step.
        self.is_exceeded |= self.value_bytes.saturating_add(growing) > self.limit / 16 * 15;
        !self.is_exceeded
    }
}

impl Shared {
    fn address(&self) -> usize {
        match self {
            Self::Text(text) => Arc::as_ptr(text).addr(),
            Self::List(items) => Arc::as_ptr(items).addr(),
        }
    }

    /// With its entry in the map.
    fn bytes(&self) -> usize {
        match self {
            Self::Text(text) => ITEM_BYTES + text.len(),
            Self::List(items) => ITEM_BYTES * (items.len() + 2),
        }
    }

    fn is_in_use(&self) -> bool {
        match self {
            Self::Text(text) => Arc::strong_count(text) > 1,
            Self::List(items) => Arc::strong_count(items) > 1,
        }
    }
}
