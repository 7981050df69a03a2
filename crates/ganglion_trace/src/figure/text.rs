//! Text and numbers as they appear in a page.

use std::fmt::{self, Display, Write};

/// Text that is escaped for an element or a quoted attribute of HTML or XML.
///
/// Characters that are invisible, reorder their neighbours or are not allowed in XML are spelt out,
/// as `\u{202e}`.
pub(crate) struct Escaped<T>(pub T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(Escaper(f), "{}", self.0)
    }
}

struct Escaper<W>(W);

impl<W: Write> Write for Escaper<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(self.0, "&#{};", u32::from(c)),
            '\n' | '\t' => self.0.write_char(c),
            '\0'..='\u{1f}'
            | '\u{7f}'..='\u{9f}'
            | '\u{61c}'
            | '\u{200e}'
            | '\u{200f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}'
            | '\u{fffe}'
            | '\u{ffff}' => write!(self.0, "{}", c.escape_unicode()),
            _ => self.0.write_char(c),
        })
    }
}

/// The width of a character in a figure, on average. SVG cannot measure text without a script.
pub(crate) const CHARACTER: f64 = 6.6;

/// As much of `text` as fits in `width`, on one line.
pub(crate) fn fitted(text: &str, width: f64) -> String {
    let (most, text) = ((width / CHARACTER) as usize, text.replace('\n', "↵"));
    if text.chars().count() <= most {
        return text;
    }
    text.chars().take(most.saturating_sub(1)).chain(['…']).collect()
}

/// Nanoseconds, displayed to three significant figures in a suitable unit.
pub(crate) struct Time(pub u64);

impl Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (per_unit, unit) = time_unit(self.0 as f64);
        let value = self.0 as f64 / per_unit;
        let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
        write!(f, "{value:.decimals$} {unit}")
    }
}

/// The nanoseconds in the unit that suits `nanos`, and its name.
pub(crate) fn time_unit(nanos: f64) -> (f64, &'static str) {
    [(1e9, "s"), (1e6, "ms")].into_iter().find(|unit| nanos >= unit.0).unwrap_or((1e3, "µs"))
}

/// A part and a total, displayed as a percentage, or as a dash if the total is zero.
pub(crate) struct Percent(pub u64, pub u64);

impl Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(_, 0) => f.write_str("–"),
            Self(part, whole) => write!(f, "{:.1}%", 100.0 * part as f64 / whole as f64),
        }
    }
}
