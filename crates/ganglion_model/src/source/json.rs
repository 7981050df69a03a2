//! JSON files as editors and Python save them.

use ganglion_text::quote_non_finite;
use serde::de::DeserializeOwned;

use super::{allowance::Allowance, blob::Blob, sniff};
use crate::{Error, Result};

/// Each of its bytes takes `factor` of the `allowance`.
pub(crate) fn read<T: DeserializeOwned>(
    blob: &dyn Blob,
    max_bytes: u64,
    factor: u64,
    allowance: &Allowance,
) -> Result<T> {
    let damaged = |problem: String| Error::damaged(blob.name(), problem);
    blob.check_at_most(max_bytes)?;
    allowance.spend(blob.name(), factor * blob.len())?;
    let bytes = blob.read(0..blob.len())?;
    sniff::refuse_stand_in(blob.name(), &bytes[..bytes.len().min(sniff::HEAD_BYTES as usize)])?;
    let text = decode(bytes).ok_or_else(|| damaged("it is neither UTF-8 nor UTF-16".to_owned()))?;
    serde_json::from_str(&quote_non_finite(text.trim_start_matches('\u{feff}').into()))
        .map_err(|problem| damaged(format!("its JSON cannot be read: {problem}")))
}

fn decode(bytes: Vec<u8>) -> Option<String> {
    let Some(unit) = utf16_byte_order(&bytes) else { return String::from_utf8(bytes).ok() };
    let units = bytes.as_chunks().0.iter().copied().map(unit);
    char::decode_utf16(units).collect::<Result<_, _>>().ok()
}

/// How to read the units of a file with this `start`, unless it is UTF-8. JSON begins with an ASCII
/// character, so a zero byte betrays UTF-16 even without a mark.
pub(super) fn utf16_byte_order(start: &[u8]) -> Option<fn([u8; 2]) -> u16> {
    match start {
        [0xFF, 0xFE, ..] | [_, 0, ..] => Some(u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, _, ..] => Some(u16::from_be_bytes),
        _ => None,
    }
}
