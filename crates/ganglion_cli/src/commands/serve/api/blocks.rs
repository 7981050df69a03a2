//! A reply as a list of reasoning, text and tool call blocks, as in the Responses and Messages
//! APIs.

use bevy_ganglion::ToolCall;

use super::replies::Delta;
use crate::commands::serve::error::Result;

pub enum Block {
    Thinking(String),
    Text(String),
    Call(ToolCall),
}

/// What happens to a block, in this order.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Begins,
    /// It gains this text, or a call its arguments.
    Grows(&'a str),
    Ends,
}

#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    /// Whether the last has yet to end.
    is_open: bool,
}

impl Blocks {
    /// Adds a `delta`, and tells `changed` of each block with its index.
    pub fn add(
        &mut self,
        delta: Delta,
        mut changed: impl FnMut(usize, &Block, Change) -> Result<()>,
    ) -> Result<()> {
        let words = [
            (Block::Thinking(String::new()), delta.thinking),
            (Block::Text(String::new()), delta.text),
        ];
        let calls = delta.calls.into_iter().map(|(_, call)| {
            let arguments = call.arguments.to_string();
            (Block::Call(call), arguments)
        });
        for (new, more) in words.into_iter().chain(calls).filter(|(_, more)| !more.is_empty()) {
            let goes_on = matches!(
                (self.all.last(), &new),
                (Some(Block::Thinking(_)), Block::Thinking(_))
                    | (Some(Block::Text(_)), Block::Text(_))
            );
            if !goes_on {
                self.end(&mut changed)?;
                changed(self.all.len(), &new, Change::Begins)?;
                self.all.push(new);
                self.is_open = true;
            }
            let last = self.all.len() - 1;
            if let Block::Thinking(text) | Block::Text(text) = &mut self.all[last] {
                *text += &more;
            }
            changed(last, &self.all[last], Change::Grows(&more))?;
        }
        if delta.finish_reason.is_some() { self.end(changed) } else { Ok(()) }
    }

    fn end(&mut self, mut changed: impl FnMut(usize, &Block, Change) -> Result<()>) -> Result<()> {
        match self.all.last().filter(|_| std::mem::take(&mut self.is_open)) {
            Some(last) => changed(self.all.len() - 1, last, Change::Ends),
            None => Ok(()),
        }
    }
}
