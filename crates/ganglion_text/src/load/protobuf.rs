//! A zero-copy reader for the Protocol Buffers wire format, as [`json`](super::json) is for JSON.

/// A field's value. What it means is up to the message.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Integer(u64),
    Float(f32),
    Bytes(&'a [u8]),
    Wide,
}

/// A message whose fields are known to be whole.
#[derive(Clone, Copy, Default)]
pub(super) struct Message<'a>(&'a [u8]);

impl<'a> Message<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = bytes;
        while !rest.is_empty() {
            take_field(&mut rest)?;
        }
        Some(Self(bytes))
    }

    /// Each value of a repeated string or message.
    pub(super) fn repeated(self, field: u64) -> impl Iterator<Item = &'a [u8]> {
        self.values(field).filter_map(|value| match value {
            Value::Bytes(bytes) => Some(bytes),
            _ => None,
        })
    }

    pub(super) fn bytes(self, field: u64) -> Option<&'a [u8]> {
        self.repeated(field).last()
    }

    pub(super) fn integer(self, field: u64) -> Option<u64> {
        let Value::Integer(value) = self.values(field).last()? else { return None };
        Some(value)
    }

    pub(super) fn float(self, field: u64) -> Option<f32> {
        let Value::Float(value) = self.values(field).last()? else { return None };
        Some(value)
    }

    fn values(mut self, field: u64) -> impl Iterator<Item = Value<'a>> {
        std::iter::from_fn(move || take_field(&mut self.0))
            .filter_map(move |(number, value)| (number == field).then_some(value))
    }
}

fn take_field<'a>(rest: &mut &'a [u8]) -> Option<(u64, Value<'a>)> {
    let tag = take_integer(rest)?;
    let value = match tag & 7 {
        0 => Value::Integer(take_integer(rest)?),
        1 => rest.split_off(..8).map(|_| Value::Wide)?,
        2 => {
            let len = usize::try_from(take_integer(rest)?).ok()?;
            Value::Bytes(rest.split_off(..len)?)
        }
        5 => Value::Float(f32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?)),
        _ => return None,
    };
    Some((tag >> 3, value))
}

/// Seven bits to a byte, lowest first; the high bit says that more follow.
fn take_integer(rest: &mut &[u8]) -> Option<u64> {
    let last = rest.iter().take(10).position(|&byte| byte < 0x80)?;
    let bytes = rest.split_off(..=last)?;
    Some(bytes.iter().rev().fold(0, |value, &byte| value << 7 | u64::from(byte & 0x7F)))
}
