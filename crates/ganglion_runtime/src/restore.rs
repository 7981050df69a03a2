//! Saving KV caches and reading them back, between steps: a conversation's, or an entry of the prompt cache.

use std::{
    io::{self, Read},
    ops::Range,
    time::Instant,
};

use bevy_ecs::{prelude::*, system::RunSystemOnce};
use ganglion_kernels::PAGE_POSITIONS;
use ganglion_plan::PageKind;

use crate::{
    Cancel, Notices, Owner, Priority, Runtime, SavedKv,
    kv::{KvCache, Snapshot, SnapshotKind, State, read_count},
    prompt_cache::{Entry, Found},
    saved_kv::{Layout, before},
    sequences::{Admitted, Idle, MemoryPool, PromptCache, Rank, Reply, Sequence, Ticket},
    step::CurrentPlan,
    weights::{Model, Models},
};

impl Runtime {
    /// A fingerprint that is equal for two runtimes only if they can use each other's saved KV caches.
    pub fn kv_fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// The size of a saved KV cache of this many tokens, without a snapshot.
    pub fn kv_bytes(&self, tokens: usize) -> u64 {
        let window_pages = self.model().footprint.window.map_or(0, |it| it.needed(tokens).len());
        Layout::of(self.model()).len_bytes(tokens, 1, window_pages)
    }

    /// The extra size of a saved snapshot, excluding the pages of its window. It is zero unless the model has
    /// recurrent or sliding-window layers.
    pub fn snapshot_bytes(&self) -> u64 {
        Layout::of(self.model()).state_bytes
    }

    /// Whether the model has layers that keep only a sliding window of their keys and values.
    pub fn has_window(&self) -> bool {
        self.model().footprint.window.is_some()
    }

    /// How much memory all the KV caches take now, with their states and snapshots.
    pub fn kv_memory(&mut self) -> usize {
        let world = self.app.world_mut();
        world.query::<&Model>().iter(world).map(|model| model.kv.in_use()).sum()
    }

    /// The KV cache of `owner`'s latest request, running or finished, if it has been kept.
    pub fn saved_kv(&mut self, owner: &Owner) -> Option<SavedKv<'_>> {
        let layout = Layout::of(self.model());
        let world = self.app.world_mut();
        let mut sequences = world.query::<(&Ticket, &Sequence, &KvCache)>();
        let own = sequences
            .iter(world)
            .filter(|(ticket, _, kv)| ticket.belongs_to(owner) && kv.len() > 0);
        let (_, sequence, kv) = own.max_by_key(|(ticket, ..)| ticket.number)?;
        Some(SavedKv::new(&sequence.tokens, kv, layout))
    }

    /// Reads a KV cache of `tokens` that was saved with this [fingerprint](Self::kv_fingerprint),
    /// for `owner`'s next request to start from. It is kept only if `verify` then passes.
    ///
    /// Returns false, having read nothing, if the context or the budget has no room for it.
    ///
    /// # Errors
    ///
    /// If `from` or `verify` fails, or the system refuses memory.
    pub fn restore_kv<R: Read>(
        &mut self,
        owner: &Owner,
        tokens: Vec<u32>,
        from: &mut R,
        verify: impl FnOnce(&mut R) -> io::Result<()>,
    ) -> io::Result<bool> {
        let Some(kv) = self.read_kv(tokens.len(), from)? else { return Ok(false) };
        verify(from)?;

        self.tickets += 1;
        let world = self.app.world_mut();
        let sequence = Sequence::new(world.resource::<Models>().main, tokens);
        let rank = Rank::new(Priority::default(), self.tickets, self.tickets);
        let ticket = Ticket::new(rank, None, owner.downgrade());
        world.spawn((sequence, kv, ticket, Idle { since: Instant::now(), is_reply: false }));
        Ok(true)
    }

    /// Reads a KV cache of `len` tokens, if there is room for it. Without states, it can be the start of a longer one.
    fn read_kv(&mut self, len: usize, from: &mut impl Read) -> io::Result<Option<KvCache>> {
        if !self.make_room_for(len) {
            return Ok(None);
        }
        let mut kv = KvCache::default();
        self.read_pages(&mut kv, PageKind::Global, 0..len.div_ceil(PAGE_POSITIONS), from)?;
        kv.advance(len);
        if self.model().footprint.needs_snapshots() {
            self.restore_states(&mut kv, from)?;
        }
        Ok(Some(kv))
    }

    /// Reads the state of `kv`, and any snapshot, which is kept only if it displaces no KV cache.
    fn restore_states(&mut self, kv: &mut KvCache, from: &mut impl Read) -> io::Result<()> {
        let count = read_count(from, 1..3)?;
        let (len, pages) = self.read_extent(kv.len()..kv.len() + 1, from)?;
        self.read_pages(kv, PageKind::Window, pages.clone(), from)?;
        kv.set_state(State::read(&self.model().kv, len, from)?);
        if count == 1 {
            return Ok(());
        }

        let (len, own) = self.read_extent(0..len + 1, from)?;
        let (pages, footprint) = (before(own, &pages), &self.model().footprint);
        let bytes = footprint.state + pages.len() * footprint.page_bytes(PageKind::Window);
        let taken = self.kv_memory();
        if self.set_aside(bytes, taken) {
            self.read_pages(kv, PageKind::Window, pages, from)?;
            let state = State::read(&self.model().kv, len, from)?;
            kv.set_snapshot(SnapshotKind::Prompt, Some(Snapshot { len, state }));
        } else {
            let pages = pages.len() * Layout::of(self.model()).page_bytes(PageKind::Window);
            let skipped = pages as u64 + State::saved_bytes(&self.model().kv);
            io::copy(&mut from.take(skipped), &mut io::sink())?;
        }
        Ok(())
    }

    /// Reads the length of a state, which must be among `lens`, and which pages its window has.
    fn read_extent(
        &self,
        lens: Range<usize>,
        from: &mut impl Read,
    ) -> io::Result<(usize, Range<usize>)> {
        let len = read_count(from, lens)?;
        let Some(window) = self.model().footprint.window else { return Ok((len, 0..0)) };
        let (kept, needed) = (window.kept(len), window.needed(len));
        Ok((len, read_count(from, kept.start..needed.start + 1)?..needed.end))
    }

    fn read_pages(
        &self,
        kv: &mut KvCache,
        kind: PageKind,
        indices: Range<usize>,
        from: &mut impl Read,
    ) -> io::Result<()> {
        let used = Layout::of(self.model()).page_bytes(kind);
        if used == 0 {
            return Ok(());
        }
        kv.reserve_pages(kind, indices.clone(), &self.model().kv)?;
        kv.pages_mut(kind, indices).try_for_each(|(_, page)| from.read_exact(&mut page[..used]))
    }

    /// Frees enough of the pool for the KV cache of this many `tokens`, unless live requests need it.
    fn make_room_for(&mut self, tokens: usize) -> bool {
        let footprint = self.model().footprint.clone();
        let world = self.app.world_mut();
        let mut live = world.query::<(&KvCache, &Admitted)>();
        let taken: usize = live.iter(world).map(|(kv, _)| footprint.kv_cache(kv.len())).sum();
        tokens <= world.resource::<CurrentPlan>().0.context
            && self.set_aside(footprint.kv_cache(tokens), taken)
    }

    /// Frees `bytes` of the pool, if that leaves enough to decode with beside what is `taken`.
    fn set_aside(&mut self, bytes: usize, taken: usize) -> bool {
        let spare =
            self.app.world_mut().run_system_once(|pool: MemoryPool| pool.kv_room().unwrap_or(0));
        let fits = taken + bytes <= spare.unwrap_or(0);
        if fits {
            self.free_up(bytes);
        }
        fits
    }

    pub(crate) fn model(&self) -> &Model {
        let world = self.app.world();
        world.entity(world.resource::<Models>().main).components::<&Model>()
    }
}

impl Runtime {
    /// Loads the prompt cache entry that a request is waiting for. A corrupt entry is deleted.
    pub(crate) fn load_wanted_prompt(&mut self) {
        let cache = self.app.world_mut().get_resource_mut::<PromptCache>();
        let Some((request, Found { path, entry }, len)) = cache.and_then(|mut it| it.wanted.take())
        else {
            return;
        };
        let outcome = self.load_entry(request, entry, len);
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

    fn load_entry(&mut self, request: Entity, entry: Entry, len: usize) -> io::Result<()> {
        let mut served = self.app.world_mut().query_filtered::<&Cancel, With<Admitted>>();
        let read = if self.snapshot_bytes() > 0 { entry.len } else { len };
        if served.get(self.app.world(), request).ok().is_none_or(Cancel::is_cancelled) {
            return Ok(());
        }
        // Making room takes steps, during which the request may end or be preempted.
        let Some(loaded) = self.read_kv(read, &mut entry.into_body()?)? else { return Ok(()) };
        let world = self.app.world_mut();
        let mut requests = world.query_filtered::<(&mut KvCache, &mut Reply), With<Admitted>>();
        if let Ok((mut kv, mut reply)) = requests.get_mut(world, request) {
            reply.start_from(&mut kv, loaded.prefix(loaded.reach(len)));
        }
        Ok(())
    }
}
