//! Memory for the replies that follow a grammar.
//!
//! It comes out of the pool, and only once a request needs it. Unless the pool was made larger for
//! it, it gives way to what every plan promises: room for the KV cache of any one request.

use bevy_ecs::{prelude::*, system::RunSystemOnce};
use ganglion_plan::Bytes;
use ganglion_text::{Grammar, GrammarError, TokenIndex};

use crate::{
    Error, Runtime,
    world::{
        Admitted, Contest, Forks, Grammars, Ledger, Reply, Sequence, Throttle, Ticket, Writer,
    },
};

/// What a matcher may grow by before it is counted again.
const GROWTH_BYTES: usize = 256 << 10;

impl Runtime {
    /// Calls `compile` with a number of bytes that the pool has given up for it, and with more for
    /// as long as it asks and the pool can. No step runs meanwhile, so none can need them.
    ///
    /// # Errors
    ///
    /// As the last call.
    pub fn lend_to_compiler<T>(
        &mut self,
        mut compile: impl FnMut(usize) -> Result<T, GrammarError>,
    ) -> Result<T, GrammarError> {
        let unused = |ledger: Ledger, served: Query<&Sequence, With<Admitted>>| {
            room(&ledger, &served).map_or(0, |room| room.saturating_sub(ledger.grammars.bytes))
        };
        let most = self.app_mut().world_mut().run_system_once(unused).unwrap_or(0);
        let outcome = Grammar::in_least_memory(most, |bytes| {
            self.app_mut().world_mut().resource_mut::<Grammars>().compiling = bytes;
            self.tidy();
            compile(bytes)
        });
        self.app_mut().world_mut().resource_mut::<Grammars>().compiling = 0;
        outcome
    }
}

/// What grammars can take, and leave the longest request that is being served its KV cache.
fn room(ledger: &Ledger, served: &Query<&Sequence, With<Admitted>>) -> Result<usize> {
    let longest = served.iter().map(|sequence| sequence.tokens.len() + 1).max().unwrap_or(0);
    let kv = ledger.model()?.footprint.kv_cache(longest.min(ledger.settings.plan.context));
    Ok(ledger.spare()?.saturating_sub(kv))
}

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
    if !is_wanted && ledger.grammars.bytes + ledger.grammars.compiling == 0 {
        return Ok(());
    }
    let room = room(&ledger, &served)?;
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
    if taken == index && !is_kept {
        (grammars.index, taken) = (None, 0);
    }
    grammars.bytes = taken + grammars.compiling;
    Ok(())
}
