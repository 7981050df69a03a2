//! Memory for constrained decoding.
//!
//! It is taken from the pool only when a request needs it. Unless the pool was enlarged for grammars, it
//! never takes the room that every plan guarantees for one request's full KV cache.

use bevy_ecs::prelude::*;
use ganglion_plan::Bytes;
use ganglion_text::TokenIndex;

use super::{Admitted, BestOf, Forks, Generator, Grammars, MemoryPool, Reply, Sequence, Ticket};
use crate::{error::Error, step::Throttle};

/// What a matcher may grow by before it is counted again.
const GROWTH_BYTES: usize = 256 << 10;

/// What the pool can lend a grammar's compiler.
pub(crate) fn unused_room(pool: MemoryPool, served: Query<&Sequence, With<Admitted>>) -> usize {
    room(&pool, &served).map_or(0, |room| room.saturating_sub(pool.grammars.bytes))
}

/// The memory that grammars can take while leaving room for the longest running request's KV cache.
fn room(pool: &MemoryPool, served: &Query<&Sequence, With<Admitted>>) -> Result<usize> {
    let longest = served.iter().map(|sequence| sequence.tokens.len() + 1).max().unwrap_or(0);
    let kv = pool.model()?.footprint.kv_cache(longest.min(pool.plan.0.context));
    Ok(pool.spare()?.saturating_sub(kv))
}

/// Counts the matchers and their index against the pool, and fails the requests that do not fit.
pub(super) fn reserve_grammars(
    mut commands: Commands,
    mut shared: ParamSet<(MemoryPool, ResMut<Grammars>)>,
    throttle: Res<Throttle>,
    served: Query<&Sequence, With<Admitted>>,
    generators: Query<(Entity, &Ticket, &Reply, &Generator, Option<&Forks>)>,
    requests: Query<&BestOf>,
) -> Result {
    let pool = shared.p0();
    let is_wanted = generators.iter().any(|(.., generator, _)| generator.matcher.is_some());
    if !is_wanted && pool.grammars.bytes == 0 {
        return Ok(());
    }
    let room = room(&pool, &served)?;
    let index = pool.grammars.index.as_ref();
    let index =
        index.map_or_else(|| TokenIndex::peak_bytes(&pool.ids.text), TokenIndex::heap_bytes);

    let mut taken = index;
    for (entity, _, reply, generator, forks) in
        generators.iter().sort_by_key::<&Ticket, _>(|ticket| ticket.rank())
    {
        let Some(matcher) = &generator.matcher else { continue };
        let copies = forks.and_then(|it| requests.get(it.best_of).ok()).map_or(1, |it| it.count);
        let growth = if served.contains(entity) { GROWTH_BYTES } else { 0 };
        let needed = taken + copies * (matcher.heap_bytes() + growth);
        if needed <= room {
            taken = needed;
        } else {
            let short = Bytes::mib((needed - room).div_ceil(1 << 20) as u64);
            reply.fail(commands.entity(entity), Error::NoRoomForGrammar { short });
        }
    }

    // The index is kept for the next such request, while nothing else needs its memory.
    let mut grammars = shared.p1();
    let is_kept = grammars.index.is_some() && index <= room && !throttle.suspended;
    if taken == index && !is_kept {
        (grammars.index, taken) = (None, 0);
    }
    grammars.bytes = taken;
    Ok(())
}
