//! Parsing inside a reasoning block.
//!
//! A model may sketch a tool call while reasoning, and may also forget to close its reasoning
//! before a real call. Calls inside reasoning are therefore buffered, and count only if the reply
//! ends with them.

use std::sync::Arc;

use super::{ReplyParser, State, before_marker};
use crate::calls::{CallFormat, Fault};
use crate::reasoning::{CHANNEL, START};

impl ReplyParser {
    pub(super) fn thinking<'a>(&mut self, text: &'a str, closer: &str, is_last: bool) -> &'a str {
        let text = if self.has_thought { text } else { text.trim_start() };
        let syntax = Arc::clone(&self.syntax);
        let openers = match syntax.is_harmony {
            true => &[START, CHANNEL],
            false => syntax.format.map_or(&[][..], CallFormat::openers),
        };
        let (before, found) = before_marker(text, &[&[closer], openers].concat(), is_last);
        let (thought, from_marker) = (before.trim_end(), &text[before.len()..]);
        self.think(thought);
        let rest = &text[thought.len()..];
        let Some(marker) = found else { return rest };
        if marker == closer || syntax.is_harmony {
            // In Harmony the next message's header ends a thought too.
            self.state = State::Boundary;
            return from_marker.strip_prefix(closer).unwrap_or(from_marker);
        }

        let format = syntax.format.filter(|_| !from_marker.contains(closer));
        match format.map(|format| format.read_to_end(from_marker, &syntax.tools, is_last)) {
            Some(Ok(calls)) => {
                let most = if syntax.stops_at_call { 1 } else { calls.len() };
                calls.into_iter().take(most).for_each(|call| self.add_call(call));
                ""
            }
            Some(Err(Fault::Short)) if !is_last => rest,
            _ => {
                let after_marker = &from_marker[marker.len()..];
                self.think(&rest[..rest.len() - after_marker.len()]);
                after_marker
            }
        }
    }

    fn think(&mut self, text: &str) {
        self.extras.thinking += text;
        self.has_thought |= !text.is_empty();
    }
}
