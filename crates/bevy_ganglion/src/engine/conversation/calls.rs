//! Which of a conversation's tool calls still wait for their results.
//!
//! A call is open from when its reply joins the history until its result is sent. A restore announces
//! exactly the open calls, so each call is answered once, whenever the save was made.

use ganglion_text::{Message, ToolCall};

use crate::Conversation;

impl Conversation {
    /// Appends a reply that the plugin has received, and opens its calls.
    pub(crate) fn push_reply(&mut self, reply: Message) {
        let calls = reply.tool_calls().into_iter().map(|call| call.id);
        self.track_calls().extend(calls);
        self.push(reply);
    }

    /// Closes the call that `turn` is the result of, even if the turn never stays in the history.
    pub(crate) fn close_call(&mut self, turn: &Message) {
        self.track_calls().retain(|id| Some(id.as_str()) != turn.tool_call_id());
    }

    /// The ids of the open calls. The plugin must call this before it first appends to a history,
    /// because appending would hide any unanswered calls that the history ended with.
    pub(crate) fn track_calls(&mut self) -> &mut Vec<String> {
        let last = || self.last_unanswered_calls().into_iter().map(|call| call.id).collect();
        let ids = self.open_call_ids.clone().unwrap_or_else(last);
        self.open_call_ids.insert(ids)
    }

    /// The calls that are open, oldest first.
    pub(crate) fn open_calls(&self) -> Vec<ToolCall> {
        match &self.open_call_ids {
            Some(ids) => self.unanswered(&self.messages, |call| ids.contains(&call.id)),
            None => self.last_unanswered_calls(),
        }
    }

    /// The calls that the history ends with, less those that have results. In a history that the
    /// plugin did not write, these are taken to be the open ones.
    pub(crate) fn last_unanswered_calls(&self) -> Vec<ToolCall> {
        self.unanswered(self.last_exchange(), |_| true)
    }

    /// Whether the history ends with the results of only some of a turn's calls.
    pub(crate) fn lacks_results(&self) -> bool {
        let Some((caller, results)) = self.last_exchange().split_first() else { return false };
        (1..caller.tool_calls().len()).contains(&results.len())
    }

    /// The last message that is not a tool's result, and the results after it.
    fn last_exchange(&self) -> &[Message] {
        let caller = self.messages.iter().rposition(|turn| turn.role != "tool");
        &self.messages[caller.unwrap_or(0)..]
    }

    /// The `wanted` calls of `history` that have no result there, nor in a prompt that waits. A
    /// result without an id answers the oldest.
    fn unanswered(&self, history: &[Message], wanted: impl Fn(&ToolCall) -> bool) -> Vec<ToolCall> {
        let mut calls: Vec<ToolCall> = Vec::new();
        let waiting_results = self.waiting().filter(|turn| turn.role == "tool");
        for turn in history.iter().chain(waiting_results) {
            let answers = |call: &ToolCall| turn.tool_call_id().is_none_or(|id| id == call.id);
            if turn.role != "tool" {
                calls.extend(turn.tool_calls().into_iter().filter(&wanted));
            } else if let Some(index) = calls.iter().position(answers) {
                calls.remove(index);
            }
        }
        calls
    }
}
