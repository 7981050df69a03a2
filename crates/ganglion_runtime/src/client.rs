//! Fair queueing of requests from clients that do not trust one another.

use std::sync::Arc;

/// How many rounds each choice of a request is placed after the previous choice. With two, the client's next
/// request is ahead of the second choice.
const ROUNDS_PER_CHOICE: u64 = 2;

/// The client that made a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Client {
    /// Requests share KV caches only if this is equal.
    pub id: Arc<str>,
    /// This reply's index among the choices that were requested together, counting from 0.
    pub choice: usize,
}

impl Client {
    /// The round in which this request is served, given the clients' requests that are `in_line`,
    /// each with its round. With none, a new count starts at `first`.
    ///
    /// This is start-time fair queueing. A request comes one round after its client's previous request, or
    /// after the current round. So a light user overtakes a heavy one, and since rounds advance, no client
    /// starves.
    pub(crate) fn round<'a>(
        &self,
        in_line: impl Iterator<Item = (&'a Self, u64)>,
        first: u64,
    ) -> u64 {
        let (mut current, mut own_last) = (None::<u64>, None);
        for (other, round) in in_line {
            current = Some(current.map_or(round, |current| current.min(round)));
            if other.id == self.id && other.choice == 0 {
                own_last = own_last.max(Some(round));
            }
        }
        own_last.or(current).unwrap_or(first).saturating_add(self.delay().max(1))
    }

    /// How many rounds it comes after the first choice of its request.
    pub(crate) fn delay(&self) -> u64 {
        ROUNDS_PER_CHOICE.saturating_mul(self.choice as u64)
    }
}
