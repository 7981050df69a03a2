//! Snapshots: the earlier states that a recurrent model can go back to.
//!
//! Taking one only shares the state. It is the next step that pays, by writing to a copy, so those
//! that the budget cannot spare are dropped before that step is sized.

use std::{cmp::Reverse, sync::Arc};

use bevy_ecs::prelude::*;
use ganglion_plan::StateShape;

use super::{
    Admitted, Contention, Drafter, Generator, MemoryPool, Reply, Sequence, Ticket, reusable,
};
use crate::{
    kv::{KvCache, SnapshotKind},
    step::Batch,
};

/// Finds where each prompt next diverges from another, for its chunk to end there, and keeps the state
/// of one that has got there. The end of a prompt serves whoever diverges within its journal's reach.
pub(crate) fn find_divergences(
    pool: MemoryPool,
    contention: Res<Contention>,
    mut requests: Query<(Entity, &Sequence, &Ticket, &mut Admitted)>,
    mut sequences: Query<(Entity, &Sequence, &mut KvCache, &Ticket, Has<Reply>)>,
) -> Result {
    if pool.model()?.footprint.state == 0 {
        return Ok(());
    }
    for (entity, own, ticket, mut admitted) in &mut requests {
        let mut kv = sequences.get_mut(entity)?.2;
        let len = kv.len();
        if admitted.divergence.take_if(|at| *at <= len) == Some(len) && !contention.crowded {
            kv.take_snapshot(SnapshotKind::Divergence);
        }
        let far = len + StateShape::LAG + 1..own.prompt.saturating_sub(StateShape::LAG);
        if far.is_empty() {
            continue;
        }
        let others = sequences.iter().filter(|&(other, ..)| other != entity);
        let divergences = others.filter_map(|(_, other, kv, other_ticket, is_live)| {
            let shared = reusable((other, other_ticket), (own, ticket), &pool.ids.text);
            let is_wanted = is_live && kv.len() < shared || shared + StateShape::LAG < other.prompt;
            (is_wanted && far.contains(&shared)).then_some(shared)
        });
        admitted.divergence = divergences.chain(admitted.divergence).min();
    }
    Ok(())
}

/// Keeps the state of each live sequence that is not past its prompt.
pub(crate) fn take_snapshots(
    contention: Res<Contention>,
    mut sequences: Query<(&Sequence, &mut KvCache), Or<(With<Admitted>, With<Drafter>)>>,
) {
    // Room that has just been made is not for snapshots.
    if contention.crowded {
        return;
    }
    for (sequence, mut kv) in &mut sequences {
        let kept = kv.snapshot(SnapshotKind::Prompt).map_or(0, |snapshot| snapshot.len);
        if (kept + 1..=sequence.prompt).contains(&kv.len()) {
            kv.take_snapshot(SnapshotKind::Prompt);
        }
    }
}

/// A snapshot, in the order in which they are kept: the latest request's first, and a draft
/// model's after all those.
type Claim = (SnapshotKind, Reverse<Option<u64>>, Entity);

/// Drops the snapshots beyond what nothing else wants, or else a third of the cache. The first is
/// kept if it fits at all, since the next turn would otherwise compute the whole conversation.
pub(crate) fn drop_snapshots(
    pool: MemoryPool,
    mut sequences: Query<(Entity, &Sequence, &mut KvCache, Option<&Ticket>, Has<Admitted>)>,
    mut claims: Local<Vec<Claim>>,
    mut kept: Local<Vec<usize>>,
) -> Result {
    let pages: usize = pool.models.iter().map(|model| model.kv.pages_in_use()).sum();
    let mut spare = pool.kv_room()?.saturating_sub(pages);
    for (entity, sequence, kv, ticket, is_served) in &sequences {
        if is_served || kv.len() > 0 {
            spare = spare.saturating_sub(pool.models.get(sequence.model)?.footprint.state);
        }
        let held = SnapshotKind::ALL.into_iter().filter(|&kind| kv.snapshot(kind).is_some());
        claims.extend(held.map(|kind| (kind, Reverse(ticket.map(|it| it.number)), entity)));
    }
    let footprint = &pool.model()?.footprint;
    let mut left = pool.allowance(spare).max(footprint.state.min(spare));
    claims.sort_unstable();
    kept.clear();
    for (kind, _, entity) in claims.drain(..) {
        let (_, sequence, mut kv, ..) = sequences.get_mut(entity)?;
        let state = kv.snapshot(kind).map(|snapshot| Arc::as_ptr(&snapshot.state).addr());
        let Some(state) = state.filter(|state| !kept.contains(state)) else { continue };
        if let Some(rest) = left.checked_sub(pool.models.get(sequence.model)?.footprint.state) {
            left = rest;
            kept.push(state);
        } else {
            kv.set_snapshot(kind, None);
        }
    }
    Ok(())
}

/// After a step that was abandoned, sends back each sequence whose first layers have folded in rows
/// that the others never saw. A step of up to [`StateShape::LAG`] rows folds in none of its own.
pub(crate) fn recover(
    batch: Res<Batch>,
    mut sequences: Query<(&Sequence, &mut KvCache, Option<&mut Reply>, Has<Generator>)>,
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
