//! Snapshots: the earlier states that a recurrent model can go back to.
//!
//! Taking one only shares the state. It is the next step that pays, by writing to a copy, so those
//! that the budget cannot spare are dropped before that step is sized.

use std::{cmp::Reverse, sync::Arc};

use bevy_ecs::prelude::*;
use ganglion_plan::StateShape;

use crate::world::{
    Admitted, Batch, Drafter, KvCache, Landmark, Ledger, Reply, Sequence, Ticket, Writer, reusable,
};

/// Finds where each prompt next parts from another, for its chunk to end there, and keeps the state
/// of one that has got there. The end of a prompt serves whoever parts within its journal's reach.
pub(crate) fn find_partings(
    ledger: Ledger,
    batch: Res<Batch>,
    mut requests: Query<(Entity, &Sequence, &Ticket, &mut Admitted)>,
    mut sequences: Query<(Entity, &Sequence, &mut KvCache, &Ticket, Has<Reply>)>,
) -> Result {
    if ledger.model()?.footprint.state == 0 {
        return Ok(());
    }
    for (entity, own, ticket, mut admitted) in &mut requests {
        let mut kv = sequences.get_mut(entity)?.2;
        let len = kv.len();
        if admitted.parting.take_if(|at| *at <= len) == Some(len) && !batch.crowded {
            kv.take_snapshot(Landmark::Parting);
        }
        let far = len + StateShape::LAG + 1..own.prompt.saturating_sub(StateShape::LAG);
        if far.is_empty() {
            continue;
        }
        let others = sequences.iter().filter(|&(other, ..)| other != entity);
        let partings = others.filter_map(|(_, other, kv, other_ticket, is_live)| {
            let shared = reusable((other, other_ticket), (own, ticket), &ledger.settings.text);
            let is_wanted = is_live && kv.len() < shared || shared + StateShape::LAG < other.prompt;
            (is_wanted && far.contains(&shared)).then_some(shared)
        });
        admitted.parting = partings.chain(admitted.parting).min();
    }
    Ok(())
}

/// Keeps the state of each live sequence that is not past its prompt.
pub(crate) fn take_snapshots(
    batch: Res<Batch>,
    mut sequences: Query<(&Sequence, &mut KvCache), Or<(With<Admitted>, With<Drafter>)>>,
) {
    // Room that has just been made is not for snapshots.
    if batch.crowded {
        return;
    }
    for (sequence, mut kv) in &mut sequences {
        let kept = kv.snapshot(Landmark::Prompt).map_or(0, |snapshot| snapshot.len);
        if (kept + 1..=sequence.prompt).contains(&kv.len()) {
            kv.take_snapshot(Landmark::Prompt);
        }
    }
}

/// A snapshot, in the order in which they are kept: the latest request's first, and a draft
/// model's after all those.
type Claim = (Landmark, Reverse<Option<u64>>, Entity);

/// Drops the snapshots beyond what nothing else wants, or else a third of the cache. The first is
/// kept if it fits at all, since the next turn would otherwise compute the whole conversation.
pub(crate) fn drop_snapshots(
    ledger: Ledger,
    mut sequences: Query<(Entity, &Sequence, &mut KvCache, Option<&Ticket>, Has<Admitted>)>,
    mut claims: Local<Vec<Claim>>,
    mut kept: Local<Vec<usize>>,
) -> Result {
    let pages: usize = ledger.models.iter().map(|model| model.page_bytes()).sum();
    let mut spare = ledger.kv_room()?.saturating_sub(pages);
    for (entity, sequence, kv, ticket, is_served) in &sequences {
        if is_served || kv.len() > 0 {
            spare = spare.saturating_sub(ledger.models.get(sequence.model)?.footprint.state);
        }
        let held = Landmark::ALL.into_iter().filter(|&landmark| kv.snapshot(landmark).is_some());
        claims.extend(held.map(|landmark| (landmark, Reverse(ticket.map(|it| it.number)), entity)));
    }
    let footprint = &ledger.model()?.footprint;
    let mut left = footprint.allowance(spare).max(footprint.state.min(spare));
    claims.sort_unstable();
    kept.clear();
    for (landmark, _, entity) in claims.drain(..) {
        let (_, sequence, mut kv, ..) = sequences.get_mut(entity)?;
        let state = kv.snapshot(landmark).map(|snapshot| Arc::as_ptr(&snapshot.state).addr());
        let Some(state) = state.filter(|state| !kept.contains(state)) else { continue };
        if let Some(rest) = left.checked_sub(ledger.models.get(sequence.model)?.footprint.state) {
            left = rest;
            kept.push(state);
        } else {
            kv.set_snapshot(landmark, None);
        }
    }
    Ok(())
}

/// After a step that was abandoned, sends back each sequence whose first layers have folded in rows
/// that the others never saw. A step of up to [`StateShape::LAG`] rows folds in none of its own.
pub(crate) fn recover(
    batch: Res<Batch>,
    mut sequences: Query<(&Sequence, &mut KvCache, Option<&mut Reply>, Has<Writer>)>,
) {
    if !batch.runs.is_empty() {
        return;
    }
    for (sequence, mut kv, reply, writes) in &mut sequences {
        let len = kv.len();
        kv.rewind(len);
        if let Some(mut reply) = reply.filter(|_| kv.len() < len) {
            reply.go_back(if writes { sequence.tokens.len() - 1 } else { len }, kv.len());
        }
    }
}
