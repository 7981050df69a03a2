//! Memory for the replies that follow a grammar.
//!
//! It comes out of the pool, and only once a request needs it. Unless the pool was made larger for
//! it, it gives way to what every plan promises: room for the KV cache of any one request.

use bevy_ecs::prelude::*;
use ganglion_plan::Bytes;
use ganglion_text::TokenIndex;

use crate::{
    Error,
    world::{
        Admitted, Contest, Forks, Grammars, Ledger, Reply, Sequence, Throttle, Ticket, Writer,
    },
};

/// What a matcher may grow by before it is counted again.
const GROWTH_BYTES: usize = 256 << 10;

/// Counts the matchers and their index against the pool, and fails the requests that do not fit.
pub(crate) fn reserve_grammars(
    mut commands: Commands,
    mut books: ParamSet<(Ledger, ResMut<Grammars>)>,
    throttle: Res<Throttle>,
    served: Query<&Sequence, With<Admitted>>,
    writers: Query<(Entity, &Ticket, &Reply, &Writer, Option<&Forks>)>,
    contests: Query<&Contest>,
) -> Result {
    let ledger = books.p0();
    let is_wanted = writers.iter().any(|(.., writer, _)| writer.matcher.is_some());
    if !is_wanted && ledger.grammars.bytes == 0 {
        return Ok(());
    }
    let longest = served.iter().map(|sequence| sequence.tokens.len() + 1).max().unwrap_or(0);
    let kv = ledger.model()?.footprint.kv_cache(longest.min(ledger.settings.plan.context));
    let room = ledger.spare()?.saturating_sub(kv);
    let index = ledger.grammars.index.as_ref();
    let index =
        index.map_or_else(|| TokenIndex::peak_bytes(&ledger.settings.text), TokenIndex::heap_bytes);

    let mut taken = index;
    for (entity, _, reply, writer, forks) in
        writers.iter().sort_by_key::<&Ticket, _>(|ticket| ticket.rank())
    {
        let Some(matcher) = &writer.matcher else { continue };
        let copies = forks.and_then(|it| contests.get(it.contest).ok()).map_or(1, |it| it.count);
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
    let mut grammars = books.p1();
    let is_kept = grammars.index.is_some() && index <= room && !throttle.suspended;
    if taken > index || is_kept {
        grammars.bytes = taken;
    } else {
        *grammars = Grammars::default();
    }
    Ok(())
}
