//! Admit: which requests are being served.
//!
//! Requests are taken in order of [`Ticket`], while there is likely to be room for their KV caches.
//! That is an estimate: if it proves wrong, `make_room` sends the last of them back to wait.

use bevy_ecs::prelude::*;
use ganglion_kernels::PAGE_POSITIONS;

use crate::{
    Cancel, Counters, Error, FinishReason,
    world::{
        Admitted, BAND_ROWS, Batch, Ledger, Reply, Sequence, Settings, Ticket, Writer, reusable,
    },
};

/// How many requests are served at once, not counting those that stand further back in line.
pub(super) const MOST_ADMITTED: usize = BAND_ROWS;

/// Ends the requests that were cancelled, or that a lower budget has left longer than the context.
pub(crate) fn end_requests(
    mut commands: Commands,
    settings: Res<Settings>,
    mut replies: Query<(Entity, &Sequence, &Cancel, &Reply, Option<&mut Writer>)>,
    counters: Query<&Counters>,
) -> Result {
    let (context, &counters) = (settings.plan.context, counters.get(settings.model)?);
    for (entity, sequence, cancel, reply, mut writer) in &mut replies {
        let tokens = sequence.tokens.len() - sequence.drafted;
        let (entity, writer) = (commands.entity(entity), writer.as_deref_mut());
        if cancel.is_cancelled() {
            reply.finish(entity, writer, FinishReason::Cancelled, counters);
        } else if tokens + usize::from(writer.is_some()) <= context {
        } else if reply.usage.generated_tokens > 0 {
            reply.finish(entity, writer, FinishReason::Length, counters);
        } else {
            reply.fail(entity, Error::PromptTooLong { tokens, context });
        }
    }
    Ok(())
}

/// Admits waiting requests, until one has no room.
pub(crate) fn admit(
    mut commands: Commands,
    ledger: Ledger,
    batch: Res<Batch>,
    waiting: Query<(Entity, &Ticket, &Sequence), (With<Reply>, Without<Admitted>)>,
    admitted: Query<(&Ticket, &Sequence, &Admitted)>,
) -> Result {
    // Room that has just been made is not for the request that it was taken from.
    if waiting.is_empty() || batch.crowded && !admitted.is_empty() {
        return Ok(());
    }
    // A draft model keeps pages of its own for each request.
    let page: usize = ledger.models.iter().map(|model| model.footprint.kv_page).sum();
    let state: usize = ledger.models.iter().map(|model| model.footprint.state).sum();
    let room = ledger.kv_room()?.saturating_sub(state);
    let logits = ledger.settings.plan.widths.vocab * size_of::<f32>();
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
        // Those that stand further back will give way.
        let peers = served.iter().filter(|(other, ..)| other.rank() < ticket.rank());
        let shared = peers.clone().map(|&(other_ticket, other, _)| {
            reusable((other, other_ticket), (sequence, ticket), &ledger.settings.text)
        });
        let shared_pages = shared.max().unwrap_or(0) / PAGE_POSITIONS;
        let taken = peers.clone().map(|(_, other, shared)| pages(other) - shared).sum::<usize>();
        let (count, needed) = (peers.count(), taken + pages(sequence) - shared_pages);
        if count >= MOST_ADMITTED || count > 0 && needed * page + count * (state + logits) > room {
            break;
        }
        commands.entity(entity).insert(Admitted::new(shared_pages));
        served.push((ticket, sequence, shared_pages));
        last = Some(ticket.rank());
    }
    Ok(())
}
