//! Preemption, when the KV caches need more memory than the budget has.
//!
//! A KV cache can always be recomputed with identical results. So a preempted request goes back to the queue,
//! and loses only time.

use bevy_ecs::{prelude::*, system::SystemParam};

use super::{
    Admitted, Contention, Drafter, Generator, Idle, MemoryPool, PromptCache, Rank, Reply, Sequence,
    Ticket, draft::Drafting,
};
use crate::{error::Error, kv::KvCache, prompt_cache::WriteReason, step::Batch};

/// Frees KV caches while they are over the budget, and one if some sequence found no room.
pub(crate) fn make_room(
    pool: MemoryPool,
    mut batch: ResMut<Batch>,
    mut contention: ResMut<Contention>,
    mut holders: Holders,
) -> Result {
    let mut starved = contention.starved;
    contention.crowded &= batch.runs.is_empty();
    while starved.is_some() || pool.is_overdrawn()? {
        let for_whom = starved.take();
        if holders.on_flash.as_mut().is_some_and(|cache| cache.finish_a_write()) {
            continue;
        }
        let had_snapshots = holders.drop_old_pages() || holders.drop_snapshots();
        if !had_snapshots && holders.drop_idle() {
            continue;
        }
        if had_snapshots || holders.drop_drafts() || holders.preempt(for_whom) {
            let model = batch.model;
            batch.restart(model);
            contention.crowded = true;
        } else if let Some(rank) = for_whom.filter(|_| batch.runs.is_empty()) {
            holders.fail_if_alone(rank);
        } else {
            break;
        }
    }
    Ok(())
}

/// Everything that holds KV pages. Each method frees pages immediately, and returns whether it found any.
#[derive(SystemParam)]
pub(crate) struct Holders<'w, 's> {
    commands: Commands<'w, 's>,
    on_flash: Option<ResMut<'w, PromptCache>>,
    idle: Query<
        'w,
        's,
        (Entity, &'static Idle, (&'static Sequence, &'static Ticket), &'static mut KvCache),
        Without<Reply>,
    >,
    drafters: Query<
        'w,
        's,
        (Entity, &'static mut Drafter, &'static mut KvCache),
        (Without<Idle>, Without<Reply>),
    >,
    requests: Query<
        'w,
        's,
        (
            Entity,
            &'static Ticket,
            &'static mut Sequence,
            &'static mut KvCache,
            &'static mut Reply,
            Option<&'static mut Drafting>,
            Has<Generator>,
        ),
        With<Admitted>,
    >,
}

impl Holders<'_, '_> {
    /// Drops the pages that prompts have left behind their windows.
    fn drop_old_pages(&mut self) -> bool {
        self.caches().fold(false, |any, mut kv| kv.trim_window(|_| false) | any)
    }

    fn drop_snapshots(&mut self) -> bool {
        self.caches().fold(false, |any, mut kv| kv.drop_snapshots() | any)
    }

    fn caches(&mut self) -> impl Iterator<Item = Mut<'_, KvCache>> {
        (self.idle.iter_mut().map(|(.., kv)| kv))
            .chain(self.drafters.iter_mut().map(|(.., kv)| kv))
            .chain(self.requests.iter_mut().map(|(_, _, _, kv, ..)| kv))
    }

    /// Drops the sequence that has been idle for longest. A prompt cache frees it once it is written.
    fn drop_idle(&mut self) -> bool {
        let held = self.idle.iter_mut().filter(|(.., kv)| kv.holds_memory());
        let Some((entity, idle, (sequence, ticket), mut kv)) =
            held.min_by_key(|(_, idle, ..)| idle.since)
        else {
            return false;
        };
        if let Some(cache) = &mut self.on_flash {
            cache.keep((sequence, ticket, &kv, idle), WriteReason::Leaving);
        }
        *kv = KvCache::default();
        self.commands.entity(entity).despawn();
        true
    }

    /// Drops every draft token, and the draft model's sequences.
    fn drop_drafts(&mut self) -> bool {
        let mut any = false;
        for (entity, mut drafter, mut kv) in &mut self.drafters {
            any |= drafter.chance.take().is_some() | std::mem::take(&mut *kv).holds_memory();
            self.commands.entity(entity).try_despawn();
        }
        for (_, _, mut sequence, .., drafting, _) in &mut self.requests {
            any |= drafting.is_some_and(|mut drafting| drafting.withdraw(&mut sequence));
        }
        any
    }

    /// Preempts the last request, if it ranks after the one that room is being made for.
    fn preempt(&mut self, for_whom: Option<Rank>) -> bool {
        let later = self
            .requests
            .iter_mut()
            .filter(|(_, ticket, _, kv, ..)| kv.holds_memory() && Some(ticket.rank()) > for_whom);
        let Some((entity, _, sequence, mut kv, mut reply, _, writes)) =
            later.max_by_key(|(_, ticket, ..)| ticket.rank())
        else {
            return false;
        };
        reply.go_back(if writes { sequence.tokens.len() - 1 } else { kv.len() }, 0);
        *kv = KvCache::default();
        self.commands.entity(entity).remove::<Admitted>();
        true
    }

    /// Fails a request that has no room even with the whole pool to itself.
    fn fail_if_alone(&mut self, rank: Rank) {
        let mut requests = self.requests.iter();
        if requests.all(|(_, ticket, _, kv, ..)| ticket.rank() == rank || !kv.holds_memory())
            && let Some((entity, _, _, _, reply, ..)) =
                self.requests.iter().find(|(_, ticket, ..)| ticket.rank() == rank)
        {
            reply.fail(self.commands.entity(entity), Error::NoRoom);
        }
    }
}
