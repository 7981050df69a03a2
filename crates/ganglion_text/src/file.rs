//! Decoding text files. The byte-order mark decides the encoding, and a file without one must be
//! UTF-8.

use std::borrow::Cow;

use crate::TextError;

/// Reads a prompt or messages file: UTF-8 with or without a byte-order mark, or UTF-16 with one.
///
/// The byte-order mark is removed, and line endings are unchanged.
///
/// # Errors
///
/// [`TextError::Encoding`], naming the encoding, for anything else.
pub fn decode_text_file(bytes: &[u8]) -> Result<String, TextError> {
    decode(bytes).map(Cow::into_owned)
}

/// [`decode_text_file`], without copying what is UTF-8 already.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    match bytes {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => Err(refuse("UTF-32")),
        [0x84, 0x31, 0x95, 0x33, ..] => Err(refuse("GB18030")),
        [b'+', b'/', b'v', b'8' | b'9' | b'+' | b'/', ..] => Err(refuse("UTF-7")),
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] => utf8(rest),
        // ASCII text in UTF-16 or UTF-32 is also valid UTF-8, and would be silently misread.
        _ if bytes.contains(&0) => {
            Err(refuse("UTF-16 or UTF-32 without a byte-order mark, or binary"))
        }
        _ => utf8(bytes),
    }
}

fn utf8(bytes: &[u8]) -> Result<Cow<'_, str>, TextError> {
    str::from_utf8(bytes).map(Cow::Borrowed).map_err(|error| {
        let line = 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
        refuse(format!(
            "not valid UTF-8 on line {line}: probably Windows-1252, Shift JIS or another code page"
        ))
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Cow<'static, str>, TextError> {
    let (pairs, []) = bytes.as_chunks() else {
        return Err(refuse("UTF-16 that ends in mid-character"));
    };
    char::decode_utf16(pairs.iter().copied().map(unit))
        .collect::<Result<_, _>>()
        .map_err(|_| refuse("UTF-16 with an unpaired surrogate"))
}

fn refuse(found: impl Into<String>) -> TextError {
    TextError::Encoding { found: found.into() }
}
