//! Starting a request from an entry.

use std::io;

use bevy_ecs::prelude::*;
use ganglion_plan::StateShape;

use super::{LEAST_TOKENS, PromptCache, entry::Entry, folder::Found};
use crate::{
    Cancel, Notices, Runtime,
    kv::KvCache,
    sequences::{Admitted, Generator, MemoryPool, Reply, Sequence, Ticket, cut_for_client},
};

/// Computing a token takes at least as long as reading this many.
const READS_PER_TOKEN: usize = 32;

/// Finds an entry for each prompt that memory has too little of. Only one request at a time has one,
/// since the others may then share its pages.
pub(crate) fn look_up(
    pool: MemoryPool,
    mut cache: ResMut<PromptCache>,
    mut requests: Query<(Entity, &Sequence, &Ticket, &KvCache, &mut Admitted), With<Generator>>,
) -> Result {
    let needs_snapshots = pool.model()?.footprint.needs_snapshots();
    for (entity, sequence, ticket, kv, mut admitted) in &mut requests {
        // The last token is computed for its logits.
        let (tokens, wanted) = (&sequence.tokens, sequence.tokens.len() - sequence.drafted - 1);
        if admitted.was_looked_up || kv.len() + LEAST_TOKENS > wanted {
            continue;
        }
        if cache.is_loading {
            admitted.follows = true;
            continue;
        }
        admitted.was_looked_up = true;
        let scope = cache.scope(ticket);
        cache.writer.finish_leaving(&scope.key(tokens));
        let mut furthest = 0;
        let usable = cache.folder.find(&scope, tokens).filter_map(|found| {
            let Entry { len, prompt, shared, .. } = found.entry;
            let shared = match ticket.client {
                Some(_) => cut_for_client(&tokens[..shared], [prompt, len], &pool.ids.text),
                None => shared,
            };
            furthest = shared.max(furthest);
            let reach = found.entry.reach(shared.min(wanted));
            // States come at the end of a file.
            let read = if needs_snapshots { len } else { reach };
            (reach >= kv.len() + LEAST_TOKENS.max(read / READS_PER_TOKEN))
                .then_some((entity, found, reach))
        });
        let best = usable.max_by_key(|&(.., reach)| reach);
        if needs_snapshots {
            // The next process can only start from a state. It is likely to need one where this prompt
            // left another, or else after the system message.
            let start = best.as_ref().map_or(kv.len(), |&(.., reach)| reach);
            let far = start + LEAST_TOKENS..sequence.prompt.saturating_sub(StateShape::LAG);
            let first_end =
                || (LEAST_TOKENS..far.end).find(|&len| pool.ids.text.is_end(tokens[len - 1]));
            let branch = Some(furthest).filter(|it| far.contains(it)).or_else(first_end);
            admitted.divergence = branch.filter(|it| far.contains(it));
        }
        admitted.follows |= best.is_some();
        cache.wanted = best;
        cache.is_loading = cache.wanted.is_some();
    }
    Ok(())
}

impl Runtime {
    /// Gives a request the entry that it waits for. An entry that proves to be damaged is deleted.
    pub(crate) fn load_wanted_prompt(&mut self) {
        let cache = self.app.world_mut().get_resource_mut::<PromptCache>();
        let Some((request, Found { path, entry }, len)) = cache.and_then(|mut it| it.wanted.take())
        else {
            return;
        };
        let outcome = self.load(request, entry, len);
        let world = self.app.world_mut();
        world.resource_mut::<PromptCache>().is_loading = false;
        let folder = &world.resource::<PromptCache>().folder;
        match outcome {
            Ok(()) => folder.touch(&path),
            Err(cause) => {
                if matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
                {
                    folder.remove(&path);
                }
                let line = format!(
                    "cannot read {} ({cause}), so its prompt is computed again",
                    path.display()
                );
                world.resource::<Notices>().say(line);
            }
        }
    }

    fn load(&mut self, request: Entity, entry: Entry, len: usize) -> io::Result<()> {
        let mut served = self.app.world_mut().query_filtered::<&Cancel, With<Admitted>>();
        let read = if self.snapshot_bytes() > 0 { entry.len } else { len };
        if served.get(self.app.world(), request).ok().is_none_or(Cancel::is_cancelled) {
            return Ok(());
        }
        // Making room takes steps, in which the request may end or be sent back to wait.
        let Some(loaded) = self.read_kv(read, &mut entry.into_body()?)? else { return Ok(()) };
        let world = self.app.world_mut();
        let mut requests = world.query_filtered::<(&mut KvCache, &mut Reply), With<Admitted>>();
        if let Ok((mut kv, mut reply)) = requests.get_mut(world, request) {
            reply.start_from(&mut kv, loaded.prefix(loaded.reach(len)));
        }
        Ok(())
    }
}
