//! JSON as Python writes it, with `Infinity`, `-Infinity` and `NaN` for numbers.

use std::borrow::Cow;

const WORDS: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

/// Quotes Python's `NaN`, `Infinity` and `-Infinity`, so that `json` becomes standard JSON.
///
/// An unused setting with such a value is then harmless, and one that is read as a number gives an
/// error that names it.
pub fn quote_non_finite(json: Cow<'_, str>) -> Cow<'_, str> {
    if !WORDS.iter().any(|word| json.contains(word)) {
        return json;
    }
    let (mut quoted, mut rest) = (String::with_capacity(json.len()), &*json);
    let (mut in_string, mut is_escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        if !in_string && let Some(word) = WORDS.iter().find(|&word| rest.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !is_escaped;
        is_escaped = next == '\\' && !is_escaped;
        quoted.push(next);
        rest = &rest[next.len_utf8()..];
    }
    Cow::Owned(quoted)
}
