//! Requests on behalf of clients who do not trust one another: what they may share, and how they
//! take turns.

use std::sync::Arc;

use ganglion_text::TextModel;

use super::{Sequence, Ticket};

/// Where no message ends, a client's prompts share only whole blocks of this many tokens.
const SHARED_BLOCK: usize = 128;
/// How many later requests may pass a reply, for each one that its client has in line already.
const PLACES_PER_QUEUED_REPLY: u64 = 4;
/// The same, for each earlier reply to the same question.
pub(crate) const PLACES_PER_CHOICE: u64 = 64;

/// On whose behalf a request is made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Client {
    /// Requests share KV caches only if this is equal.
    pub id: Arc<str>,
    /// Which of the replies that were asked for together this is, counting from 0.
    pub choice: usize,
}

impl Client {
    /// How far behind its arrival this request stands in line, if its client has `queued` others.
    ///
    /// This is fair queueing by virtual arrival time: whoever asks for much falls behind whoever
    /// asks for little, but only by a bounded number of requests, so nobody starves.
    pub(crate) fn places_yielded(&self, queued: usize) -> u64 {
        let own = PLACES_PER_CHOICE.saturating_mul(self.choice as u64);
        own.saturating_add(PLACES_PER_QUEUED_REPLY * queued as u64)
    }
}

/// How many of the first tokens of `taker` may come from the KV cache of `source`.
///
/// What is reused shows in a reply's usage and in its timing. If a client could reuse any prefix,
/// it could guess the prompt of another user at its address token by token. So the length is cut
/// back to the end of a message, of a whole prompt or reply, or of a block.
pub(crate) fn reusable(
    (source, source_ticket): (&Sequence, &Ticket),
    (taker, taker_ticket): (&Sequence, &Ticket),
    text: &TextModel,
) -> usize {
    if source_ticket.client != taker_ticket.client {
        return 0;
    }
    let shared = source.shared(&taker.tokens);
    if taker_ticket.client.is_none() {
        return shared;
    }
    let is_boundary = |&len: &usize| {
        len.is_multiple_of(SHARED_BLOCK)
            || [source.prompt, source.tokens.len()].contains(&len)
            || text.is_end(source.tokens[len - 1])
    };
    (0..=shared).rfind(is_boundary).unwrap_or(0)
}
