//! A conversation's KV cache as bytes, and back.
//!
//! The bytes are each page's heads in order, without the padding that depends on the machine. A
//! recurrent model's go on with a count of states: its own, and perhaps a snapshot.

use std::{
    io::{self, Read, Write},
    sync::Arc,
    time::Instant,
};

use bevy_ecs::system::RunSystemOnce;
use ganglion_kernels::{HeadPage, Kernels, KvFormat, MAX_HEAD_DIM, PAGE_POSITIONS};
use ganglion_model::Manifest;
use ganglion_plan::head_page;

use crate::{
    Owner, Priority, Runtime,
    kv::{KvCache, Snapshot, SnapshotKind, read_count},
    sequences::{Admitted, Idle, MemoryPool, Rank, Sequence, Ticket},
    step::CurrentPlan,
    weights::{Model, Models},
};

/// Raise this with any change to the layout of a page, or to the bits that a layer computes.
const REVISION: u32 = 1;

/// The keys and values of a conversation's tokens, from [`Runtime::saved_kv`].
pub struct SavedKv<'a> {
    tokens: &'a [u32],
    kv: &'a KvCache,
    heads: Vec<HeadPage>,
    states: Vec<Snapshot>,
    /// The size of each of those.
    state_bytes: u64,
}

impl SavedKv<'_> {
    /// The tokens that have been computed.
    pub fn tokens(&self) -> &[u32] {
        self.tokens
    }

    /// How much [`write_to`](Self::write_to) writes.
    pub fn len_bytes(&self) -> u64 {
        len_bytes(&self.heads, self.tokens.len(), self.states.len() as u64 * self.state_bytes)
    }

    /// Writes the keys and values, a few kibibytes at a time.
    ///
    /// # Errors
    ///
    /// If `out` fails.
    pub fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        let (len, zeros, mut copy) = (self.tokens.len(), [0.0; MAX_HEAD_DIM], Vec::new());
        for index in 0..len.div_ceil(PAGE_POSITIONS) {
            let mut page = self.kv.page(index);
            for &head in &self.heads {
                copy.clear();
                copy.extend(page.split_off(..head.bytes()).unwrap_or_default());
                // The rest of the last page may have been copied from another conversation.
                let zeros = &zeros[..head.head_dim];
                for position in len..(index + 1) * PAGE_POSITIONS {
                    Kernels::SCALAR.store_kv(head, &mut copy, position, zeros, zeros);
                }
                out.write_all(&copy)?;
            }
        }
        if !self.states.is_empty() {
            out.write_all(&(self.states.len() as u64).to_le_bytes())?;
        }
        self.states.iter().try_for_each(|state| state.write_to(out))
    }
}

impl Runtime {
    /// A number that two runtimes share only if one can use the other's saved KV caches.
    pub fn kv_fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// The size of a saved KV cache of this many tokens, without a [snapshot](Self::snapshot_bytes).
    pub fn kv_bytes(&self, tokens: usize) -> u64 {
        len_bytes(&self.heads(), tokens, self.snapshot_bytes())
    }

    /// What a snapshot of an earlier state may add to that. It is zero unless the model is recurrent.
    pub fn snapshot_bytes(&self) -> u64 {
        let model = self.model();
        if model.footprint.state > 0 { Snapshot::saved_bytes(&model.kv) } else { 0 }
    }

    /// The KV cache of `owner`'s latest request, live or over, if it has been kept.
    pub fn saved_kv(&mut self, owner: &Owner) -> Option<SavedKv<'_>> {
        let (heads, state_bytes) = (self.heads(), self.snapshot_bytes());
        let world = self.app.world_mut();
        let mut sequences = world.query::<(&Ticket, &Sequence, &KvCache)>();
        let own = sequences
            .iter(world)
            .filter(|(ticket, _, kv)| ticket.belongs_to(owner) && kv.len() > 0);
        let (_, sequence, kv) = own.max_by_key(|(ticket, ..)| ticket.number)?;
        let mut states: Vec<_> =
            kv.current().into_iter().chain(kv.snapshot(SnapshotKind::Prompt).cloned()).collect();
        states.dedup_by(|a, b| Arc::ptr_eq(&a.state, &b.state));
        Some(SavedKv { tokens: &sequence.tokens[..kv.len()], kv, heads, states, state_bytes })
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
        if !self.make_room_for(tokens.len()) {
            return Ok(false);
        }
        let (mut kv, used) = (KvCache::default(), len_bytes(&self.heads(), 1, 0) as usize);
        kv.reserve_pages(tokens.len(), &self.model().kv).map_err(io::Error::other)?;
        for (_, page) in kv.next_pages(tokens.len()) {
            from.read_exact(&mut page[..used])?;
        }
        kv.advance(tokens.len());
        if self.snapshot_bytes() > 0 {
            self.restore_states(&mut kv, from)?;
        }
        verify(from)?;

        self.tickets += 1;
        let world = self.app.world_mut();
        let sequence = Sequence::new(world.resource::<Models>().main, tokens);
        let rank = Rank::new(Priority::default(), self.tickets, self.tickets);
        let ticket = Ticket::new(rank, None, owner.downgrade());
        world.spawn((sequence, kv, ticket, Idle { since: Instant::now() }));
        Ok(true)
    }

    /// Reads the state of `kv`, and any snapshot, which is kept only if it displaces no KV cache.
    fn restore_states(&mut self, kv: &mut KvCache, from: &mut impl Read) -> io::Result<()> {
        let (count, len, bytes) = (read_count(from, 1..3)?, kv.len(), self.model().footprint.state);
        kv.set_state(Snapshot::read(&self.model().kv, len..len + 1, from)?.state);
        if count == 1 {
            return Ok(());
        }
        let world = self.app.world_mut();
        let taken = world.query::<&Model>().iter(world).map(|it| it.kv.in_use()).sum::<usize>();
        if self.set_aside(bytes, taken) {
            kv.set_snapshot(
                SnapshotKind::Prompt,
                Some(Snapshot::read(&self.model().kv, 0..len + 1, from)?),
            );
        } else {
            io::copy(&mut from.take(self.snapshot_bytes()), &mut io::sink())?;
        }
        Ok(())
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
            self.app.world_mut().run_system_once(|pool: MemoryPool| pool.spare().unwrap_or(0));
        let fits = taken + bytes <= spare.unwrap_or(0);
        if fits {
            self.free_up(bytes);
        }
        fits
    }

    fn model(&self) -> &Model {
        let world = self.app.world();
        world.entity(world.resource::<Models>().main).components::<&Model>()
    }

    /// The layout of each head in a page, in order.
    fn heads(&self) -> Vec<HeadPage> {
        let format = self.model().footprint.kv;
        let layers = self.model().layers.iter().filter_map(|layer| layer.attention());
        layers.flat_map(|spec| vec![head_page(spec, format); spec.cached_heads()]).collect()
    }
}

/// The size of the pages of `tokens`, and of `states` bytes with their count if there are any.
fn len_bytes(heads: &[HeadPage], tokens: usize, states: u64) -> u64 {
    let states = if states > 0 { size_of::<u64>() as u64 + states } else { 0 };
    let page: usize = heads.iter().map(|head| head.bytes()).sum();
    (tokens.div_ceil(PAGE_POSITIONS) as u64).saturating_mul(page as u64).saturating_add(states)
}

/// FNV-1a, over all that decides a KV cache's bytes. The weights count through their checksums.
///
/// The `departures` from the reference are a replaced predictor's name, and whether a trained predictor
/// and an accelerator are used.
pub(crate) fn fingerprint(
    Manifest { architecture, layout, .. }: &Manifest,
    kv: KvFormat,
    departures: (Option<&str>, bool, bool),
) -> u64 {
    let described = serde_json::to_vec(&(REVISION, kv as u8, architecture, departures));
    let described = described.expect("an architecture is plain data");
    let checksums = layout.extents().flat_map(|(_, checksum)| checksum.to_le_bytes());
    described.into_iter().chain(checksums).fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}
