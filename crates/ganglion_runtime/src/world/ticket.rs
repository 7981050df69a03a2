//! A request's place in line, and how far it has got.

use std::{cmp::Reverse, sync::Weak, time::Instant};

use bevy_ecs::prelude::*;

use crate::{Owner, Priority};

/// On every sequence that came from a request, for as long as it exists.
#[derive(Component, Debug)]
pub(crate) struct Ticket {
    pub priority: Priority,
    /// Counts up in the order of arrival.
    pub number: u64,
    /// Dangles if there is no [`Owner`], or no longer one.
    pub owner: Weak<()>,
}

/// The order in which requests are served. The least comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank(Reverse<Priority>, u64);

impl Rank {
    pub const FIRST: Self = Self(Reverse(Priority::High), 0);
    pub const LAST: Self = Self(Reverse(Priority::Low), u64::MAX);

    pub fn new(priority: Priority, number: u64) -> Self {
        Self(Reverse(priority), number)
    }

    pub fn priority(self) -> Priority {
        self.0.0
    }

    pub fn number(self) -> u64 {
        self.1
    }
}

impl Ticket {
    pub fn rank(&self) -> Rank {
        Rank::new(self.priority, self.number)
    }

    pub fn has_owner(&self) -> bool {
        self.owner.strong_count() > 0
    }

    pub fn belongs_to(&self, owner: &Owner) -> bool {
        self.owner.ptr_eq(&owner.downgrade())
    }

    /// Whether this is a later request of the same owner.
    pub fn replaces(&self, other: &Self) -> bool {
        self.number > other.number && self.owner.ptr_eq(&other.owner)
    }
}

/// On a request that is being served. Any other waits, and holds no KV pages.
#[derive(Component, Debug)]
pub(crate) struct Admitted {
    /// How many of its pages were expected to be another request's too.
    pub shared_pages: usize,
    /// Whether it is waiting for another request to compute a prefix that they share.
    pub follows: bool,
    /// Where a recurrent model is to stop in its prompt, for a state that others can start from.
    pub parting: Option<usize>,
}

impl Admitted {
    pub fn new(shared_pages: usize) -> Self {
        Self { shared_pages, follows: false, parting: None }
    }
}

/// On a sequence whose request is over, which is kept for the next one to start from.
#[derive(Component, Debug)]
pub(crate) struct Idle {
    pub since: Instant,
}
