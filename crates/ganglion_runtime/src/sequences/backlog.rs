//! The backlog: requests that are too far back in line to be sequences yet.
//!
//! Systems look at every sequence in every step. Only the head of the line is spawned, so a step
//! costs the same however many requests wait behind it.

use std::{collections::BTreeMap, time::Instant};

use bevy_ecs::prelude::*;

use super::{Admitted, Rank, Reply, Ticket, admit::MAX_ADMITTED, submit::spawn_request};
use crate::{request::Request, step::Batch};

/// How many sequences may wait ahead of a request that is spawned.
const MAX_WAITING: usize = 4 * MAX_ADMITTED;
/// How many requests a busy step checks for having been cancelled.
const CHECKS_PER_STEP: usize = 1024;

#[derive(Default, Resource)]
pub(crate) struct Backlog {
    /// Each with its time of arrival.
    requests: BTreeMap<Rank, (Request, Instant)>,
    /// Where the search for cancelled ones left off, if it did not reach the end.
    unchecked: Option<Rank>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// The cancelled requests among the next `most`.
    fn find_cancelled(&mut self, most: usize) -> Vec<Rank> {
        let from = self.unchecked.filter(|_| self.requests.len() > most);
        let mut rest = self.requests.range(from.unwrap_or(Rank::FIRST)..);
        let next = rest.by_ref().take(most);
        let cancelled = next.filter(|(_, (request, _))| request.cancel.is_cancelled());
        let cancelled = cancelled.map(|(&rank, _)| rank).collect();
        self.unchecked = rest.next().map(|(&rank, _)| rank);
        cancelled
    }
}

/// Puts a request in line, with the ticket `number`.
pub(crate) fn enqueue(world: &mut World, request: Request, number: u64) {
    let place = request.client.as_ref().map_or(number, |client| {
        let mut live = world.query_filtered::<&Ticket, With<Reply>>();
        let live = live.iter(world).filter_map(|it| Some((it.client.as_ref()?, it.place)));
        let backlog = world.resource::<Backlog>().requests.iter();
        let backlog =
            backlog.filter_map(|(rank, (it, _))| Some((it.client.as_ref()?, rank.place())));
        client.round(live.chain(backlog), number)
    });
    let rank = Rank::new(request.priority, place, number);
    world.resource_mut::<Backlog>().requests.insert(rank, (request, Instant::now()));
}

/// Ends the requests that were cancelled in the backlog, and spawns those whose turn is near.
pub(crate) fn spawn_next(
    world: &mut World,
    waiting: &mut QueryState<&Ticket, (With<Reply>, Without<Admitted>)>,
) {
    // An idle engine may take no further step, so it checks the whole backlog.
    let is_resting = world.resource::<Batch>().runs.is_empty();
    let most = if is_resting { usize::MAX } else { CHECKS_PER_STEP };
    for rank in world.resource_mut::<Backlog>().find_cancelled(most) {
        take_up(world, rank);
    }
    while let Some((&rank, _)) = world.resource::<Backlog>().requests.first_key_value()
        && waiting.iter(world).filter(|ticket| ticket.rank() < rank).count() < MAX_WAITING
    {
        take_up(world, rank);
    }
}

/// Cancels and ends every request in the backlog.
pub(crate) fn cancel_all(world: &mut World) {
    while let Some((&rank, (request, _))) = world.resource::<Backlog>().requests.first_key_value() {
        request.cancel.cancel();
        take_up(world, rank);
    }
}

fn take_up(world: &mut World, rank: Rank) {
    if let Some((request, arrived)) = world.resource_mut::<Backlog>().requests.remove(&rank) {
        spawn_request(world, request, rank, arrived);
    }
}
