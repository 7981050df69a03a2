//! Escapes control characters in text that is written to a terminal.
//!
//! Replies, and the names and messages in a model's files, are untrusted. Their escape sequences
//! could retitle the window, clear it, or hide text.

use std::io::{self, IsTerminal, Write};

/// Writes `text` to `stream`. Control characters are escaped on a terminal, and unchanged anywhere
/// else.
pub fn write_text(mut stream: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    match stream.is_terminal() {
        true => stream.write_all(escape_controls(text).as_bytes()),
        false => stream.write_all(text.as_bytes()),
    }?;
    stream.flush()
}

/// Uses JSON's escapes, so JSON stays valid. A carriage return is dropped, since it has no effect
/// before a line feed and otherwise overwrites the line.
fn escape_controls(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\r' => {}
            '\n' | '\t' => shown.push(character),
            _ if character.is_control() => shown += &format!("\\u{:04x}", u32::from(character)),
            _ => shown.push(character),
        }
    }
    shown
}
