//! Decides which sequences are written to the prompt cache, and which requests start from it. A request with
//! a matching entry skips one step, after which the entry is read.

use std::io;

use bevy_ecs::prelude::*;
use ganglion_plan::StateShape;

use super::{Admitted, Generator, Idle, MemoryPool, Sequence, Ticket, reuse::cut_for_client};
use crate::{
    Notices, PromptCacheOptions,
    kv::{KvCache, SnapshotKind},
    prompt_cache::{Entry, Folder, Found, Job, MIN_TOKENS, Scope, WriteReason, Writer},
    saved_kv::Layout,
};

/// Computing one token takes at least as long as reading the KV cache of this many tokens.
const READS_PER_TOKEN: usize = 32;

#[derive(Resource)]
pub(crate) struct PromptCache {
    pub folder: Folder,
    fingerprint: u64,
    writer: Writer,
    /// The request that waits to load an entry, and how many of its tokens are to come from that.
    pub wanted: Option<(Entity, Found, usize)>,
    /// Whether a request is waiting for an entry, or its entry is being loaded.
    pub is_loading: bool,
}

impl PromptCache {
    pub fn open(
        options: PromptCacheOptions,
        (fingerprint, layout): (u64, Layout),
        notices: Notices,
    ) -> io::Result<Self> {
        let folder = Folder::open(options)?;
        let writer = Writer::spawn(folder.clone(), layout, notices)?;
        Ok(Self { folder, fingerprint, writer, wanted: None, is_loading: false })
    }

    /// Has an idle sequence written, if that is worth it. Its pages stay in use until then.
    pub fn keep(
        &mut self,
        (sequence, ticket, kv, idle): (&Sequence, &Ticket, &KvCache, &Idle),
        occasion: WriteReason,
    ) {
        if !idle.is_reply || self.folder.is_read_only() {
            return;
        }
        // Where other prompts branch off, a state needs an entry of its own.
        let branch = kv.snapshot(SnapshotKind::Divergence).map(|it| (it.len, 0));
        for (len, prompt) in branch.into_iter().chain([(kv.len(), sequence.prompt)]) {
            let len = kv.reach(len);
            if len < MIN_TOKENS {
                continue;
            }
            let mut kv = kv.prefix(len);
            let is_eager = occasion == WriteReason::Finished && prompt > 0;
            if prompt == 0 {
                kv.drop_snapshots();
            }
            let job = Job {
                scope: self.scope(ticket),
                tokens: sequence.tokens[..len].to_vec(),
                prompt: prompt.min(len),
                kv,
                least_new: if is_eager { MIN_TOKENS.max(len / 4) } else { MIN_TOKENS },
            };
            self.writer.send(job, occasion);
        }
    }

    /// Waits for the oldest write, whose pages are then free. Returns whether there was one.
    pub fn finish_a_write(&mut self) -> bool {
        self.writer.finish_oldest()
    }

    pub fn is_reading(&self) -> bool {
        self.is_loading && self.wanted.is_none()
    }

    fn scope(&self, ticket: &Ticket) -> Scope {
        Scope { fingerprint: self.fingerprint, client: ticket.client_id().cloned() }
    }
}

type IdleSequence<'a> = (&'a Sequence, &'a Ticket, &'a KvCache, &'a Idle);

pub(crate) fn keep_finished(
    mut cache: ResMut<PromptCache>,
    idle: Query<IdleSequence, Added<Idle>>,
) {
    idle.iter().for_each(|it| cache.keep(it, WriteReason::Finished));
}

pub(crate) fn keep_all(mut cache: ResMut<PromptCache>, idle: Query<IdleSequence>) {
    let latest_last = idle.iter().sort_by_key::<&Idle, _>(|idle| idle.since);
    latest_last.for_each(|it| cache.keep(it, WriteReason::Leaving));
}

/// Looks for an entry for each prompt whose prefix is not already in memory. Only one request loads an entry
/// at a time, since the others may then share its pages.
pub(crate) fn look_up(
    pool: MemoryPool,
    mut cache: ResMut<PromptCache>,
    mut requests: Query<(Entity, &Sequence, &Ticket, &KvCache, &mut Admitted), With<Generator>>,
) -> Result {
    let needs_snapshots = pool.model()?.footprint.needs_snapshots();
    for (entity, sequence, ticket, kv, mut admitted) in &mut requests {
        // The last token is computed for its logits.
        let (tokens, wanted) = (&sequence.tokens, sequence.tokens.len() - sequence.drafted - 1);
        if admitted.was_looked_up || kv.len() + MIN_TOKENS > wanted {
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
            (reach >= kv.len() + MIN_TOKENS.max(read / READS_PER_TOKEN))
                .then_some((entity, found, reach))
        });
        let best = usable.max_by_key(|&(.., reach)| reach);
        if needs_snapshots {
            // The next process can only start from a state. It is likely to need one where this prompt
            // left another, or else after the system message.
            let start = best.as_ref().map_or(kv.len(), |&(.., reach)| reach);
            let far = start + MIN_TOKENS..sequence.prompt.saturating_sub(StateShape::LAG);
            let first_end =
                || (MIN_TOKENS..far.end).find(|&len| pool.ids.text.is_end(tokens[len - 1]));
            let branch = Some(furthest).filter(|it| far.contains(it)).or_else(first_end);
            admitted.divergence = branch.filter(|it| far.contains(it));
        }
        admitted.follows |= best.is_some();
        cache.wanted = best;
        cache.is_loading = cache.wanted.is_some();
    }
    Ok(())
}
