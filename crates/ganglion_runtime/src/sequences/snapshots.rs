//! Snapshots: the earlier lengths that a model with recurrent or sliding-window layers can roll back to.
//!
//! Taking one only shares a state and retains pages. The cost comes in later steps, which write to a copy and
//! to new pages. So snapshots that the budget cannot afford are dropped before a step is sized.

use std::{cmp::Reverse, collections::HashSet};

use bevy_ecs::prelude::*;
use ganglion_plan::{PageKind, StateShape};

use super::{
    Admitted, Contention, Drafter, Generator, MemoryPool, MemoryPressure, Reply, Sequence, Ticket,
    reusable,
};
use crate::{
    kv::{Allocation, KvCache, SnapshotKind},
    step::Batch,
};

/// Finds where each prompt next diverges from another, and takes a snapshot there of one that has got
/// that far. The snapshot of a prompt's end serves whoever diverges within [`StateShape::LAG`] of it.
pub(crate) fn find_divergences(
    pool: MemoryPool,
    contention: Res<Contention>,
    mut requests: Query<(Entity, &Sequence, &Ticket, &mut Admitted)>,
    mut sequences: Query<(Entity, &Sequence, &mut KvCache, &Ticket, Has<Reply>)>,
) -> Result {
    if !pool.model()?.footprint.needs_snapshots() {
        return Ok(());
    }
    for (entity, own, ticket, mut admitted) in &mut requests {
        let mut kv = sequences.get_mut(entity)?.2;
        let len = kv.len();
        if let Some(at) = admitted.divergence.take_if(|at| *at <= len)
            && !contention.crowded
        {
            kv.take_snapshot(SnapshotKind::Divergence, at);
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

/// Takes a snapshot of each live sequence that is not past its prompt.
pub(crate) fn take_snapshots(
    contention: Res<Contention>,
    mut sequences: Query<(&Sequence, &mut KvCache), Or<(With<Admitted>, With<Drafter>)>>,
) {
    // Do not spend memory that was just freed on snapshots.
    if contention.crowded {
        return;
    }
    for (sequence, mut kv) in &mut sequences {
        let kept = kv.snapshot(SnapshotKind::Prompt).map_or(0, |snapshot| snapshot.len);
        let len = kv.len();
        if (kept + 1..=sequence.prompt).contains(&len) {
            kv.take_snapshot(SnapshotKind::Prompt, len);
        }
    }
}

/// A snapshot, in the order in which they are kept: the latest request's first, and a draft
/// model's after all those.
type EvictionKey = (SnapshotKind, Reverse<Option<u64>>, Entity);

/// The addresses of the states and the windows' pages that are to stay, so that each counts once.
#[derive(Default)]
pub(crate) struct Kept(HashSet<usize>);

impl Kept {
    /// Adds all of some `memory` if what is new in it fits in `left`, and takes that from `left`.
    fn add(&mut self, memory: impl Iterator<Item = Allocation> + Clone, left: &mut usize) -> bool {
        let new = memory.clone().filter(|it| !self.0.contains(&it.address));
        let Some(rest) = left.checked_sub(new.map(|it| it.bytes).sum()) else { return false };
        self.0.extend(memory.map(|it| it.address));
        *left = rest;
        true
    }
}

/// Drops the snapshots beyond what nothing else wants, or else a third of the cache. The first is
/// kept if it fits at all, since the next turn would otherwise compute the whole conversation.
///
/// Then it frees the pages that have left a window, but for the old pages that there is still room for.
pub(crate) fn drop_snapshots(
    pool: MemoryPool,
    pressure: Res<MemoryPressure>,
    mut sequences: Query<(Entity, &Sequence, &mut KvCache, Option<&Ticket>, Has<Admitted>)>,
    mut claims: Local<Vec<EvictionKey>>,
    mut kept: Local<Kept>,
) -> Result {
    let pages: usize = pool.models.iter().map(|it| it.kv.pages_in_use(PageKind::Global)).sum();
    let mut spare = pool.kv_room()?.saturating_sub(pages);
    claims.clear();
    kept.0.clear();
    for (entity, sequence, kv, ticket, is_served) in &sequences {
        if is_served || kv.len() > 0 {
            spare = spare.saturating_sub(pool.models.get(sequence.model)?.footprint.state);
        }
        if !kept.add(kv.window_memory(kv.len()), &mut spare) {
            spare = 0;
        }
        let number = Reverse(ticket.map(|it| it.number));
        claims.extend(SnapshotKind::ALL.map(|kind| (kind, number, entity)));
    }
    claims.sort_unstable();

    let (plan, footprint) = (&pool.plan.0, &pool.model()?.footprint);
    let allowed = pool.allowance(spare).max(footprint.snapshot(plan.context).min(spare));
    let mut left = allowed;
    for &(kind, _, entity) in claims.iter() {
        let (_, sequence, mut kv, ..) = sequences.get_mut(entity)?;
        let own = &pool.models.get(sequence.model)?.footprint;
        if kv.snapshot(kind).is_some_and(|it| !kept.add(kv.memory_of(it, own), &mut left)) {
            kv.set_snapshot(kind, None);
        }
    }

    let spare = spare - (allowed - left);
    let mut left = plan.old_page_allowance(footprint, spare, pressure.weight_limit);
    for &(.., entity) in claims.iter().filter(|(kind, ..)| *kind == SnapshotKind::Prompt) {
        sequences.get_mut(entity)?.2.trim_window(|page| kept.add([page].into_iter(), &mut left));
    }
    Ok(())
}

/// After an abandoned step, rolls back each sequence whose first layers have folded in rows that its later
/// layers never saw. A step of up to [`StateShape::LAG`] rows folds in none of its own.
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
