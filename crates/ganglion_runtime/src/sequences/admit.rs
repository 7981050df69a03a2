//! Admit: which requests are being served.
//!
//! Requests are admitted in [`Ticket`] order, while their KV caches are likely to fit. If that estimate
//! proves wrong, `make_room` preempts the last of them.

use bevy_ecs::prelude::*;
use ganglion_kernels::PAGE_POSITIONS;

use super::{
    Admitted, Contention, Generator, Grammars, MemoryPool, Reply, Sequence, Ticket,
    backlog::Backlog, reusable,
};
use crate::{
    compute::BAND_ROWS,
    error::Error,
    request::{Cancel, FinishReason},
    step::{Batch, CurrentPlan, Run},
    usage::Counters,
    weights::Models,
};

/// How many requests are served at once. Requests further back in line do not count against a new one.
pub(super) const MAX_ADMITTED: usize = BAND_ROWS;

/// Whether admission needs to run. It can be skipped if the last step decoded every running request, and none
/// has ended, been cancelled or arrived since.
pub(super) fn needs_admission(
    batch: Res<Batch>,
    (plan, backlog, grammars): (Res<CurrentPlan>, Res<Backlog>, Res<Grammars>),
    live: Query<&Cancel, With<Reply>>,
) -> bool {
    let goes_on = |run: &Run| live.get(run.sequence).is_ok_and(|it| !it.is_cancelled());
    let is_steady = batch.is_decode
        && batch.runs.len() == live.count().max(1)
        && batch.runs.iter().all(goes_on);
    !is_steady || plan.is_changed() || !backlog.is_empty() || grammars.bytes > 0
}

/// Ends the requests that were cancelled, or that a lower budget has left longer than the context.
pub(crate) fn end_requests(
    mut commands: Commands,
    (plan, ids): (Res<CurrentPlan>, Res<Models>),
    mut replies: Query<(Entity, &Sequence, &Cancel, &Reply, Option<&mut Generator>)>,
    counters: Query<&Counters>,
) -> Result {
    let (context, &counters) = (plan.0.context, counters.get(ids.main)?);
    for (entity, sequence, cancel, reply, mut generator) in &mut replies {
        let tokens = sequence.tokens.len() - sequence.drafted;
        let (entity, generator) = (commands.entity(entity), generator.as_deref_mut());
        if cancel.is_cancelled() {
            reply.finish(entity, generator, FinishReason::Cancelled, counters);
        } else if tokens + usize::from(generator.is_some()) <= context {
        } else if reply.usage.generated_tokens > 0 {
            reply.finish(entity, generator, FinishReason::Length, counters);
        } else {
            reply.fail(entity, Error::PromptTooLong { tokens, context });
        }
    }
    Ok(())
}

/// Admits waiting requests, until one has no room.
pub(crate) fn admit(
    mut commands: Commands,
    pool: MemoryPool,
    contention: Res<Contention>,
    waiting: Query<(Entity, &Ticket, &Sequence), (With<Reply>, Without<Admitted>)>,
    admitted: Query<(&Ticket, &Sequence, &Admitted)>,
) -> Result {
    // Do not readmit a request into the memory that was just freed by preempting it.
    if waiting.is_empty() || contention.crowded && !admitted.is_empty() {
        return Ok(());
    }
    // A draft model keeps pages of its own for each request.
    let bytes = |pages: usize| -> usize {
        pool.models.iter().map(|model| model.footprint.kv_pages(pages * PAGE_POSITIONS)).sum()
    };
    let state: usize = pool.models.iter().map(|model| model.footprint.state).sum();
    let room = pool.kv_room()?.saturating_sub(state);
    let logits = pool.plan.0.widths.vocab * size_of::<f32>();
    // With a page to grow into.
    let pages = |sequence: &Sequence| sequence.tokens.len().div_ceil(PAGE_POSITIONS) + 1;
    let mut served: Vec<_> = admitted
        .iter()
        .map(|(ticket, sequence, own)| (ticket, sequence, own.shared_pages))
        .collect();

    let mut last = None;
    while let Some((entity, ticket, sequence)) = waiting
        .iter()
        .filter(|(_, ticket, _)| Some(ticket.rank()) > last)
        .min_by_key(|(_, ticket, _)| ticket.rank())
    {
        // Requests further back in line can be preempted, so they do not count.
        let peers = served.iter().filter(|(other, ..)| other.rank() < ticket.rank());
        let shared = peers.clone().map(|&(other_ticket, other, _)| {
            reusable((other, other_ticket), (sequence, ticket), &pool.ids.text)
        });
        let shared_pages = shared.max().unwrap_or(0) / PAGE_POSITIONS;
        let taken = peers.clone().map(|(_, other, shared)| bytes(pages(other) - shared));
        let (count, needed) =
            (peers.count(), taken.sum::<usize>() + bytes(pages(sequence) - shared_pages));
        if count >= MAX_ADMITTED || count > 0 && needed + count * (state + logits) > room {
            break;
        }
        commands.entity(entity).insert(Admitted::new(shared_pages));
        served.push((ticket, sequence, shared_pages));
        last = Some(ticket.rank());
    }
    Ok(())
}
