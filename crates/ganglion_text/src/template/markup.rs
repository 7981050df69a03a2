//! In Jinja, `'a' | safe + text` escapes `text` for HTML, even where nothing else is escaped.
//!
//! `minijinja` has no hook on `+`. So the safe part is fenced with marks, and when a string with
//! fences is written, what lies outside them is escaped.

/// [`MARK`](super::quoting::MARK), and a noncharacter that follows it nowhere else.
const FENCE: &str = "\u{FDD0}\u{FDD2}";
/// The filter that takes the place of `safe` before a `+`.
pub(super) const FILTER: &str = "fenced";

pub(super) fn adapt_source(source: &str) -> String {
    let sum = format!("|{FILTER} +");
    source.replace("|safe +", &sum).replace("| safe +", &sum)
}

pub(super) fn fence(text: String) -> String {
    [FENCE, &text, FENCE].concat()
}

/// Gives `None` for a text without fences.
pub(super) fn escape_unfenced(text: &str) -> Option<String> {
    let parts = text.split(FENCE).zip([false, true].into_iter().cycle());
    let parts =
        parts.map(|(part, is_safe)| if is_safe { part.into() } else { escape(part.into()) });
    text.contains(FENCE).then(|| parts.collect())
}

pub(super) fn escape(text: String) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&#34;"), ("'", "&#39;")];
    entities.into_iter().fold(text, |text, (sign, entity)| text.replace(sign, entity))
}
