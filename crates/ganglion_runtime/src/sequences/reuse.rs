//! Prefix caching: computing a prefix once, and keeping it for as long as it is worth its memory.

use std::collections::HashMap;

use bevy_ecs::prelude::*;
use ganglion_plan::StateShape;
use ganglion_text::TextModel;

use super::{Admitted, Idle, MemoryPool, PromptCache, Reply, Sequence, Ticket};
use crate::{compute::BAND_ROWS, kv::KvCache, prompt_cache::WriteReason, weights::Models};

/// Where no message ends, a client's prompts share only whole blocks of this many tokens.
const SHARED_BLOCK: usize = 128;

/// How many sequences without an owner outlast the next request's arrival.
#[derive(Resource)]
pub(crate) struct KeptPrompts(pub usize);

/// Starts each prompt from the longest prefix that any sequence has computed. A prompt that shares more with
/// one ahead of it *follows* that one: it waits until the shared part has been computed.
pub(crate) fn share_prefixes(
    ids: Res<Models>,
    mut requests: Query<(Entity, &mut Reply, &mut Admitted)>,
    mut sequences: Query<(&Sequence, &Ticket, &mut KvCache, Has<Admitted>)>,
) -> Result {
    for (entity, mut reply, mut admitted) in &mut requests {
        let (own, ticket, kv, _) = sequences.get(entity)?;
        // A few rows cost less than a step does, so it takes more to start following.
        let margin = if std::mem::take(&mut admitted.follows) { 0 } else { BAND_ROWS };
        if kv.len() >= reply.first_output {
            continue;
        }
        let wanted = reply.first_output.min(own.tokens.len() - 1);
        let (mut best, mut coming) = ((kv.len(), kv), 0);
        for (other, other_ticket, kv, is_served) in &sequences {
            if !is_served && kv.len() <= best.0 {
                continue;
            }
            let shared = reusable((other, other_ticket), (own, ticket), &ids.text).min(wanted);
            if kv.reach(shared) > best.0 {
                best = (kv.reach(shared), kv);
            }
            if is_served && kv.len() < shared && other_ticket.rank() < ticket.rank() {
                coming = coming.max(shared);
            }
        }
        admitted.follows = coming > best.0 + margin;
        if best.0 > kv.len() {
            let prefix = best.1.prefix(best.0);
            reply.start_from(&mut sequences.get_mut(entity)?.2, prefix);
        }
    }
    Ok(())
}

/// Drops the sequences that a later one has replaced, and then the oldest, while they take more
/// than a third of the pool from a model that could use it. The latest always stays.
///
/// A sequence without an owner is replaced by the next request, except for the few that `kept_prompts` keeps.
/// Each of those stays until another sequence has computed all of its tokens.
pub(crate) fn drop_stale(
    mut commands: Commands,
    pool: MemoryPool,
    (kept, mut on_flash): (Res<KeptPrompts>, Option<ResMut<PromptCache>>),
    idle: Query<(Entity, &Ticket, &Sequence, &KvCache, &Idle)>,
    others: Query<(&Ticket, &Sequence, &KvCache, Has<Admitted>)>,
    newcomers: Query<(), Added<Admitted>>,
    changed: Query<(), Added<Idle>>,
) -> Result {
    if newcomers.is_empty() && changed.is_empty() && !pool.plan.is_changed() {
        return Ok(());
    }
    let footprint = &pool.model()?.footprint;
    let allowance = pool.allowance(pool.kv_room()?);
    // The number of each owner's latest request that has a KV cache, or soon will.
    let mut latest = HashMap::new();
    for (ticket, ..) in others.iter().filter(|&(_, _, kv, served)| served || kv.len() > 0) {
        let number = latest.entry(ticket.owner_id()).or_insert(0);
        *number = ticket.number.max(*number);
    }
    let (mut held, mut ownerless) = (0, 0);
    let latest_first = idle.iter().sort_by_key::<&Idle, _>(|idle| idle.since).rev();
    for (entity, ticket, sequence, kv, idle) in latest_first {
        let replaced = if ticket.has_owner() {
            latest.get(&ticket.owner_id()).is_some_and(|&number| number > ticket.number)
        } else if ownerless < kept.0 {
            let mut later = others.iter().filter(|(other, ..)| other.number > ticket.number);
            later.any(|(other_ticket, other, other_kv, _)| {
                let shared = reusable((other, other_ticket), (sequence, ticket), &pool.ids.text);
                other_kv.len().min(shared) >= kv.len()
            })
        } else {
            !newcomers.is_empty()
        };
        let total = held + kv.share_of(footprint);
        if replaced || kv.len() == 0 || held > 0 && total > allowance {
            let goes_on = |(later, other, ..): (&Ticket, &Sequence, _, _)| {
                later.number > ticket.number
                    && later.client_id() == ticket.client_id()
                    && other.shared(&sequence.tokens) + StateShape::LAG >= sequence.prompt
            };
            if let Some(cache) = on_flash.as_mut().filter(|_| !others.iter().any(goes_on)) {
                cache.keep((sequence, ticket, kv, idle), WriteReason::Leaving);
            }
            commands.entity(entity).despawn();
        } else {
            held = total;
            ownerless += usize::from(!ticket.has_owner());
        }
    }
    Ok(())
}

/// How many of the first tokens of `taker` may come from the KV cache of `source`.
pub(crate) fn reusable(
    (source, source_ticket): (&Sequence, &Ticket),
    (taker, taker_ticket): (&Sequence, &Ticket),
    text: &TextModel,
) -> usize {
    if source_ticket.client_id() != taker_ticket.client_id() {
        return 0;
    }
    let shared = source.shared(&taker.tokens);
    if taker_ticket.client.is_none() {
        return shared;
    }
    cut_for_client(&source.tokens[..shared], [source.prompt, source.tokens.len()], text)
}

/// How many of some `shared` tokens a client may reuse, if their source's prompt and reply have these `ends`.
///
/// What is reused shows in a reply's usage and in its timing. If a client could reuse any prefix,
/// it could guess the prompt of another user at its address token by token. So the length is cut
/// back to the end of a message, of a whole prompt or reply, or of a block.
pub(super) fn cut_for_client(shared: &[u32], ends: [usize; 2], text: &TextModel) -> usize {
    let is_boundary = |&len: &usize| {
        len.is_multiple_of(SHARED_BLOCK) || ends.contains(&len) || text.is_end(shared[len - 1])
    };
    (0..=shared.len()).rfind(is_boundary).unwrap_or(0)
}
