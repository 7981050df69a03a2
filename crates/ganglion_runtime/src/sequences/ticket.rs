//! A request's place in line, and how far it has got.

use std::{
    cmp::Reverse,
    sync::{Arc, Weak},
    time::Instant,
};

use bevy_ecs::prelude::*;

use crate::{Client, Owner, Priority};

/// On every sequence that came from a request, for as long as it exists.
#[derive(Component, Debug)]
pub(crate) struct Ticket {
    pub priority: Priority,
    /// Counts up in the order of arrival.
    pub number: u64,
    /// Where it stands in line: its number, or the [round](Client::round) of a client's request.
    pub place: u64,
    pub client: Option<Client>,
    /// Dangles if there is no [`Owner`], or no longer one.
    pub owner: Weak<()>,
}

/// The order in which requests are served. The lowest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    priority: Reverse<Priority>,
    place: u64,
    number: u64,
}

impl Rank {
    pub const FIRST: Self = Self::new(Priority::High, 0, 0);
    pub const LAST: Self = Self::new(Priority::Low, u64::MAX, u64::MAX);

    pub const fn new(priority: Priority, place: u64, number: u64) -> Self {
        Self { priority: Reverse(priority), place, number }
    }

    pub fn priority(self) -> Priority {
        self.priority.0
    }

    pub fn place(self) -> u64 {
        self.place
    }

    pub fn number(self) -> u64 {
        self.number
    }
}

impl Ticket {
    pub fn new(rank: Rank, client: Option<Client>, owner: Weak<()>) -> Self {
        Self { priority: rank.priority(), number: rank.number, place: rank.place, client, owner }
    }

    /// The ticket of candidate `index` of a best-of, whose first has this one.
    pub fn fork(&self, index: usize) -> Self {
        let client = self.client.clone().map(|client| Client { choice: index, ..client });
        let place = self.place.saturating_add(client.as_ref().map_or(index as u64, Client::delay));
        let rank = Rank::new(self.priority, place, self.number + index as u64);
        Self::new(rank, client, Weak::new())
    }

    pub fn client_id(&self) -> Option<&Arc<str>> {
        self.client.as_ref().map(|client| &client.id)
    }

    pub fn rank(&self) -> Rank {
        Rank::new(self.priority, self.place, self.number)
    }

    pub fn has_owner(&self) -> bool {
        self.owner.strong_count() > 0
    }

    pub fn belongs_to(&self, owner: &Owner) -> bool {
        self.owner.ptr_eq(&owner.downgrade())
    }

    /// A number that only the tickets of the same owner have.
    pub fn owner_id(&self) -> usize {
        self.owner.as_ptr().addr()
    }
}

/// On a request that is being served. Any other waits, and holds no KV pages.
#[derive(Component, Debug)]
pub(crate) struct Admitted {
    /// How many of its pages were expected to be another request's too.
    pub shared_pages: usize,
    /// Whether it is waiting for another request to compute a prefix that they share.
    pub follows: bool,
    /// Where its prompt next diverges from another, and a snapshot is due for others to start from.
    pub divergence: Option<usize>,
    /// Whether the prompt cache has been searched for it.
    pub was_looked_up: bool,
}

impl Admitted {
    pub fn new(shared_pages: usize) -> Self {
        Self { shared_pages, follows: false, divergence: None, was_looked_up: false }
    }
}

/// On a sequence whose request is over, which is kept for the next one to start from.
#[derive(Component, Debug)]
pub(crate) struct Idle {
    pub since: Instant,
    /// Whether it was a reply, and not a text that was scored, embedded or restored.
    pub is_reply: bool,
}
