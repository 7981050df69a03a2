//! The prompt cache: KV caches on flash, for later requests and later processes to start from.
//!
//! An [`entry`] is a file in a [`folder`], which is its own index, so that processes can share it. A
//! [`writer`] fills it on a thread of its own, from pages that it shares with the sequence. A request
//! that could [`load`] an entry sits out one step.

mod blocks;
mod entry;
mod folder;
mod load;
mod writer;

use std::{io, path::PathBuf};

use bevy_ecs::prelude::*;
use ganglion_flash::Uncached;

use crate::{
    Notices,
    kv::{KvCache, SnapshotKind},
    saved_kv::Layout,
    sequences::{Idle, Sequence, Ticket},
};
use entry::Scope;
use folder::{Folder, Found};
pub(crate) use load::look_up;
use writer::{Job, Writer};

/// Fewer tokens than this are not worth a file, or a read.
const LEAST_TOKENS: usize = 64;

/// Where computed prompts are kept, and how much they may take.
#[derive(Clone, Debug)]
pub struct PromptCacheOptions {
    /// It is made if need be.
    pub folder: PathBuf,
    /// With none, the folder is only read.
    pub most_bytes: u64,
}

impl PromptCacheOptions {
    /// The buffers and the page cache of one file that is being read and one that is being written.
    pub const MEMORY: usize = 2 * (Uncached::WINDOW_BYTES + (512 << 10));
}

#[derive(Resource)]
pub(crate) struct PromptCache {
    folder: Folder,
    fingerprint: u64,
    writer: Writer,
    /// The request that waits to load an entry, and how many of its tokens are to come from that.
    wanted: Option<(Entity, Found, usize)>,
    /// Whether one does, or is being given it.
    is_loading: bool,
}

/// Why a sequence is offered to the cache.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    /// Its reply has ended. It is written only if a quarter of it is new, so that all the turns of a
    /// conversation write a few times its size.
    Finished,
    /// It is about to leave memory.
    Leaving,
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
        occasion: Occasion,
    ) {
        if !idle.is_reply || self.folder.is_read_only() {
            return;
        }
        // Where other prompts branch off, a state needs an entry of its own.
        let branch = kv.snapshot(SnapshotKind::Divergence).map(|it| (it.len, 0));
        for (len, prompt) in branch.into_iter().chain([(kv.len(), sequence.prompt)]) {
            let len = kv.reach(len);
            if len < LEAST_TOKENS {
                continue;
            }
            let mut kv = kv.prefix(len);
            let is_eager = occasion == Occasion::Finished && prompt > 0;
            if prompt == 0 {
                kv.drop_snapshots();
            }
            let job = Job {
                scope: self.scope(ticket),
                tokens: sequence.tokens[..len].to_vec(),
                prompt: prompt.min(len),
                kv,
                least_new: if is_eager { LEAST_TOKENS.max(len / 4) } else { LEAST_TOKENS },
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
    idle.iter().for_each(|it| cache.keep(it, Occasion::Finished));
}

pub(crate) fn keep_all(mut cache: ResMut<PromptCache>, idle: Query<IdleSequence>) {
    let latest_last = idle.iter().sort_by_key::<&Idle, _>(|idle| idle.since);
    latest_last.for_each(|it| cache.keep(it, Occasion::Leaving));
}
