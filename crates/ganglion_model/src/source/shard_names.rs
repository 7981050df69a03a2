//! Lists the files that an index of shards names, without holding the index in memory.
//!
//! Which files make up a model must not depend on the budget, or a small one would let an output
//! replace a shard. `serde_json` can stream, but it buffers each string whole, and takes neither
//! UTF-16 nor Python's `NaN`. So this follows only strings and brackets, and checks nothing else.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Read},
    iter,
};

use super::json;

pub(super) const MAX_SHARDS: usize = 1 << 12;
pub(super) const MAX_NAME_BYTES: usize = 1 << 10;
/// A name between quotes, with each of its bytes escaped as `\u0000`.
const MAX_LITERAL_UNITS: usize = 6 * MAX_NAME_BYTES + 2;

const QUOTE: u16 = b'"' as u16;
const BACKSLASH: u16 = b'\\' as u16;

/// The values of `weight_map` that are within the limits above. A damaged index gives those that can
/// be made out.
pub(super) fn scan(index: impl Read) -> BTreeSet<String> {
    let mut index = BufReader::new(index);
    let utf16 = index.fill_buf().ok().and_then(json::utf16_byte_order);
    let mut bytes = index.bytes().map_while(Result::ok);
    let mut units = iter::from_fn(|| match utf16 {
        Some(unit) => Some(unit([bytes.next()?, bytes.next()?])),
        None => bytes.next().map(u16::from),
    });
    let decode = |literal: &[u16]| {
        let text = match utf16 {
            Some(_) => String::from_utf16(literal).ok(),
            None => String::from_utf8(literal.iter().map(|&byte| byte as u8).collect()).ok(),
        };
        serde_json::from_str::<String>(&text?).ok()
    };

    let (mut names, mut literal) = (BTreeSet::new(), Vec::new());
    let (mut depth, mut is_value, mut in_weight_map) = (0_usize, false, true);
    while let Some(unit) = units.next().filter(|_| names.len() < MAX_SHARDS) {
        match u8::try_from(unit) {
            Ok(b'{' | b'[') => (depth, is_value) = (depth + 1, false),
            Ok(b'}' | b']') => depth = depth.saturating_sub(1),
            Ok(b':') => is_value = true,
            Ok(b',') => is_value = false,
            Ok(b'"') => {
                read_literal(&mut units, &mut literal);
                if depth == 1 && !is_value {
                    in_weight_map = decode(&literal).is_some_and(|key| key == "weight_map");
                } else if depth == 2 && is_value && in_weight_map {
                    names.extend(decode(&literal).filter(|name| name.len() <= MAX_NAME_BYTES));
                }
            }
            _ => {}
        }
    }
    names
}

/// Reads the rest of a string, and leaves it in `literal` with its quotes. One that is too long
/// loses its end, and so is not JSON.
fn read_literal(units: impl Iterator<Item = u16>, literal: &mut Vec<u16>) {
    literal.clear();
    literal.push(QUOTE);
    let mut is_escaped = false;
    for unit in units {
        if literal.len() < MAX_LITERAL_UNITS {
            literal.push(unit);
        }
        if unit == QUOTE && !is_escaped {
            return;
        }
        is_escaped = unit == BACKSLASH && !is_escaped;
    }
}
