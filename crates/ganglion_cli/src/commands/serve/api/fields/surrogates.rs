//! Half of a surrogate pair, as a client sends when it has cut a string inside an emoji.
//!
//! JSON's grammar allows the escape, but it is no character, and `serde_json` refuses it. It reads
//! as U+FFFD, which is what JavaScript's `TextEncoder` makes of it.

use std::borrow::Cow;

const ESCAPE_BYTES: usize = r"\uD83C".len();

/// `body` without lone surrogates, also in the JSON that is inside each `arguments` string.
pub fn replace_lone(body: &str) -> Cow<'_, str> {
    let mut body = replace_in(Cow::Borrowed(body));
    let (mut mended, mut copied) = (String::new(), 0);
    for (at, key) in body.match_indices(r#""arguments""#) {
        let Some(value) = body[at + key.len()..].trim_start().strip_prefix(':') else { continue };
        if at < copied || !value.trim_start().starts_with('"') {
            continue;
        }
        let mut strings = serde_json::Deserializer::from_str(value).into_iter::<String>();
        if let Some(Ok(arguments)) = strings.next()
            && let Cow::Owned(arguments) = replace_in(Cow::Borrowed(&arguments))
        {
            let start = body.len() - value.len();
            mended += &body[copied..start];
            mended += &serde_json::Value::from(arguments).to_string();
            copied = start + strings.byte_offset();
        }
    }
    if copied > 0 {
        body = Cow::Owned(mended + &body[copied..]);
    }
    body
}

/// JSON has backslashes only in its strings, so there is no need to find where those are.
fn replace_in(mut json: Cow<'_, str>) -> Cow<'_, str> {
    let mut next = 0;
    while let Some(found) = json.as_bytes().iter().skip(next).position(|&byte| byte == b'\\') {
        let at = next + found;
        next = match (code_unit(&json, at), code_unit(&json, at + ESCAPE_BYTES)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => at + 2 * ESCAPE_BYTES,
            (Some(0xD800..0xE000), _) => {
                json.to_mut().replace_range(at..at + ESCAPE_BYTES, r"\uFFFD");
                at + ESCAPE_BYTES
            }
            // What is escaped may be another backslash.
            _ => at + 2,
        };
    }
    json
}

/// The value of the `\u` escape at this place, if there is one.
fn code_unit(json: &str, at: usize) -> Option<u16> {
    u16::from_str_radix(json.get(at..at + ESCAPE_BYTES)?.strip_prefix(r"\u")?, 16).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(body: &str) -> Value {
        serde_json::from_str(&replace_lone(body)).unwrap()
    }

    #[test]
    fn a_lone_surrogate_reads_as_utf_16_does_lossily() {
        let units = [0x61, 0xD83C, 0xDF50, 0x5C];
        for number in 0..256 {
            let text = [0, 2, 4, 6].map(|shift| units[number >> shift & 3]);
            let escaped = text.map(|unit| format!("\\u{unit:04x}")).concat();
            let expected = String::from_utf16_lossy(&text);
            assert_eq!(
                read(&format!(r#"{{"{escaped}": "{escaped}"}}"#)),
                json!({&expected: expected})
            );
        }
    }

    #[test]
    fn an_escaped_backslash_is_text_except_in_a_calls_arguments() {
        let inner = r#"{"pear": "\ud83c", "whole": "\ud83c\udf50", "path": "\\ud83c"}"#;
        let body = read(
            &json!([{"arguments": inner, "content": inner}, {"arguments": inner}]).to_string(),
        );
        assert_eq!(body[0]["content"], inner);
        for call in body.as_array().unwrap() {
            let arguments: Value =
                serde_json::from_str(call["arguments"].as_str().unwrap()).unwrap();
            assert_eq!(arguments, json!({"pear": "\u{FFFD}", "whole": "🍐", "path": r"\ud83c"}));
        }
    }
}
