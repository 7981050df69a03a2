//! The cold segment's memory.

use std::{mem, ops::Range};

use bevy_ecs::prelude::*;
use ganglion_flash::{Arena, Buffer as Chunk};

use super::NeuronCache;
use crate::{
    compute::{Allocator, Buffer},
    error::Error,
    executor::Pool,
    weights::{Io, Models, Weights},
};

/// How many neurons that the cache does not keep can be on their way at once.
const TRANSIT_SLOTS: u32 = 192;

/// Fewer bundles than this are written in less time than it takes to wake another thread.
const FEWEST_SHARED: usize = 16;

/// A place for each slot of the [`NeuronCache`], and after those the [transit](Self::TRANSIT) ones.
#[derive(Component)]
pub(crate) struct ColdSlots {
    bundle_bytes: usize,
    chunk_bytes: usize,
    arena: Arena,
    /// Each gets its memory when it is first written.
    chunks: Vec<Option<Chunk>>,
    transit: Buffer<u8>,
}

impl ColdSlots {
    /// The places of the neurons that are not kept.
    pub const TRANSIT: Range<u32> = 1 << 31..(1 << 31) + TRANSIT_SLOTS;

    pub(super) fn declare(
        alloc: &mut Allocator,
        arena: &Arena,
        bundle_bytes: usize,
        chunk_bytes: usize,
    ) -> Self {
        let transit = alloc.buffer(Self::TRANSIT.len() * bundle_bytes);
        Self { bundle_bytes, chunk_bytes, arena: arena.clone(), chunks: Vec::new(), transit }
    }

    /// The bundle at a `place` that has been written.
    pub fn bundle(&self, place: u32) -> &[u8] {
        match self.locator()(place) {
            (Some(chunk), at) => {
                &self.chunks[chunk].as_deref().unwrap_or_default()[at * self.bundle_bytes..]
            }
            (None, at) => self.transit.row(at, self.bundle_bytes),
        }
    }

    pub fn bundle_mut(&mut self, place: u32) -> Result<&mut [u8], Error> {
        let (chunk, at) = self.locator()(place);
        let memory = match chunk {
            Some(chunk) => {
                self.chunks.resize_with(self.chunks.len().max(chunk + 1), || None);
                let new = || self.arena.slot(self.chunk_bytes)?.into_memory().ok();
                let memory = self.chunks[chunk].take().or_else(new);
                &mut **self.chunks[chunk].insert(memory.ok_or_else(Error::out_of_memory)?)
            }
            None => self.transit.rows_mut(Self::TRANSIT.len(), self.bundle_bytes),
        };
        Ok(&mut memory[at * self.bundle_bytes..][..self.bundle_bytes])
    }

    /// Calls `write` with each of the `items` and the bundle at its `place`, on all threads. They
    /// must be in order of place, and each place must have had its memory from [`Self::bundle_mut`].
    pub(super) fn write_each<T: Send>(
        &mut self,
        pool: &Pool,
        items: &mut [T],
        place: impl Fn(&T) -> u32 + Sync,
        write: impl Fn(&mut T, &mut [u8]) + Sync,
    ) {
        let (locator, bytes, count) = (self.locator(), self.bundle_bytes, items.len());
        let locate = |item: &T| locator(place(item));
        let (mut chunks, mut next) = (self.chunks.iter_mut(), 0);
        let mut transit = Some(self.transit.rows_mut(Self::TRANSIT.len(), bytes));
        let tiles = items.chunk_by_mut(|a, b| locate(a).0 == locate(b).0).filter_map(|items| {
            let memory = match locate(&items[0]).0 {
                Some(at) => chunks.nth(at - mem::replace(&mut next, at + 1))?.as_deref_mut()?,
                None => transit.take()?,
            };
            Some((memory, items))
        });
        let write_tile = |(memory, items): (&mut [u8], &mut [T])| {
            for item in items {
                write(item, &mut memory[locate(item).1 * bytes..][..bytes]);
            }
        };
        match count {
            ..FEWEST_SHARED => tiles.for_each(write_tile),
            _ => pool.for_each(tiles, write_tile),
        }
    }

    /// Gives the chunk that a place is in, unless it is in transit, and its index there.
    fn locator(&self) -> impl Fn(u32) -> (Option<usize>, usize) + use<> {
        let slots = self.chunk_bytes / self.bundle_bytes;
        move |place| match place.checked_sub(Self::TRANSIT.start) {
            Some(at) => (None, at as usize),
            None => (Some(place as usize / slots), place as usize % slots),
        }
    }
}

/// Frees the chunks that the index has given up, and takes the slots of the clusters that it has adopted.
pub(super) fn resize(
    models: Res<Models>,
    cold: Single<(&mut NeuronCache, &mut ColdSlots)>,
    mut io: Io,
) -> Result {
    let ((mut cache, mut slots), mut reader) = (cold.into_inner(), io.of(models.main)?);
    slots.chunks.resize_with(cache.chunks(), || None);
    while let Some((cluster, chunk)) = cache.adopted.pop() {
        reader.finish()?;
        // The index counts its neurons as cached. If the read fails, they are forgotten.
        if matches!(reader.weights(cluster)?, Weights::Unread) {
            _ = reader.wait_for(cluster, 0)?;
        }
        if !matches!(reader.weights(cluster)?, Weights::Ready(..)) {
            cache.forget_chunk(chunk);
        }
        let slot = reader.take_slot(cluster)?.ok_or("an adopted cluster has no slot")?;
        slots.chunks[chunk] = Some(slot.into_memory().map_err(|_| "a slot is leased")?);
    }
    Ok(())
}
