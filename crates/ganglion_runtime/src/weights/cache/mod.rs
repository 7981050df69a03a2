//! The hot segments' index: which clusters are in memory, and which are evicted for which.
//!
//! Policies write [`Heat`] and list clusters to prefetch. Whatever they propose, the segments keep to
//! their capacity.

mod hot;
mod proposals;
mod spawn;
#[cfg(test)]
mod tests;

use std::mem;

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_plan::Tuning;
use ganglion_trace::ClusterUse;
use hot::{EvictionKey, Hot, HotIndex, Ranking};
pub use proposals::{Guesses, Misses};
pub(crate) use spawn::{index_bytes, spawn_cache};

use super::{
    Heat, Needs, NeuronCluster, Place, Residency, Segment, Split, Transfer, Transfers, Urgency,
};
use crate::{
    compute::BAND_ROWS,
    step::{Batch, Tracer},
    usage::Counters,
};

const NO_VICTIM: &str = "the cache is full, and has nothing to evict";

type Clusters<'w, 's> =
    Query<'w, 's, (Entity, &'static NeuronCluster, &'static mut Residency, &'static Heat)>;

/// On the model whose clusters are cached. Sizes are in bytes of slots.
#[derive(Component)]
pub(crate) struct ClusterCache {
    /// One for each size of slot.
    pub segments: Vec<Entity>,
    /// Zero disables the cache. Any other size gives each segment at least one slot.
    pub bytes: u64,
    /// Whether it has every cluster, or has queued its read.
    pub is_whole: bool,
    /// The maximum size of a segment's ring in prefill.
    prefill_ring: u64,
    /// The size of the ring in decoding.
    decode_ring: u64,
    /// See [`Tuning::prefetch_depth`].
    pub prefetch_depth: Option<usize>,
    /// The clusters whose [`Residency::needed`] is set.
    needed: Vec<Entity>,
}

impl ClusterCache {
    /// Takes up the settings of `tuning` that are the cache's.
    pub fn follow(&mut self, tuning: &Tuning) {
        (self.decode_ring, self.prefetch_depth) = (tuning.stream.0, tuning.prefetch_depth);
    }
}

/// Has the hot segments give up what no longer fits their share.
pub(crate) fn resize(batch: Res<Batch>, split: Res<Split>, mut index: CacheIndex) -> Result {
    // A prompt changes every heat.
    for (_, mut hot) in index.segments.iter_mut().filter(|_| !batch.is_decode) {
        hot.ranking = Ranking::Stale;
    }
    index.resize(&split, batch.rows())
}

/// Finds out which of the needed clusters the cache has, and lists the others.
pub(crate) fn look_up(
    needs: Needs,
    tracer: Res<Tracer>,
    mut index: CacheIndex,
    mut misses: ResMut<Misses>,
) -> Result {
    misses.0.clear();
    index.look_up(needs.batch.layer, needs.clusters(), |entity, cluster, place| {
        let usage = match place {
            Place::Flash => ClusterUse::Miss,
            Place::Prefetched => ClusterUse::Prefetched,
            Place::Hot | Place::Used => ClusterUse::Hit,
        };
        tracer.0.cluster_use(cluster.layer(), cluster.index, usage);
        misses.0.extend((place == Place::Flash).then_some(entity));
    })
}

/// Gives each miss the slot of the coldest evictable cluster. Strips go last, because a strip may reuse
/// another strip's slot, which is free only once the clusters that it waits for have been read.
pub(super) fn retain(misses: Res<Misses>, mut index: CacheIndex) -> Result {
    for strips in [false, true] {
        for &miss in misses.iter() {
            if index.clusters.get(miss)?.1.is_strip() == strips {
                index.admit(miss, Urgency::Demand, false)?;
            }
        }
    }
    Ok(())
}

/// Queues the prefetches behind the misses, until one finds no room in its ring.
pub(super) fn prefetch(mut guesses: ResMut<Guesses>, mut index: CacheIndex) -> Result {
    let deferred = mem::take(&mut guesses.deferred);
    for cluster in guesses.clusters.drain(..) {
        if !index.admit(cluster, Urgency::Prefetch, deferred)? {
            break;
        }
    }
    Ok(())
}

/// Brings the segments' rankings up to date, for a policy that will write no heat before the next
/// layer's evictions. Otherwise each layer that evicts ranks all the clusters anew.
pub(crate) fn rank_ahead(
    batch: Res<Batch>,
    cache: Single<&ClusterCache>,
    mut segments: Query<&mut Hot>,
    changed: Query<
        (Entity, &NeuronCluster, &Residency, &Heat),
        Or<(Changed<Heat>, Changed<Residency>)>,
    >,
) -> Result {
    if !batch.is_decode || segments.iter().all(|hot| hot.ranking == Ranking::Stale) {
        return Ok(());
    }
    for mut hot in segments.iter_mut().filter(|hot| hot.ranking == Ranking::ThisLayer) {
        hot.ranking = Ranking::NextLayer;
    }
    for item @ (_, cluster, residency, _) in &changed {
        if residency.place == Place::Hot {
            segments.get_mut(cache.segments[cluster.shape.class])?.rerank(EvictionKey::new(item));
        }
    }
    Ok(())
}

/// The only way to change the index.
#[derive(SystemParam)]
pub(crate) struct CacheIndex<'w, 's> {
    model:
        Single<'w, 's, (&'static mut ClusterCache, &'static mut Transfers, &'static mut Counters)>,
    segments: Query<'w, 's, (&'static mut Segment, &'static mut Hot)>,
    clusters: Clusters<'w, 's>,
}

impl<'w, 's> CacheIndex<'w, 's> {
    /// Takes the hot share of `split` for a step of this many `rows`, and evicts what no longer fits.
    fn resize(&mut self, split: &Split, rows: usize) -> Result {
        self.end_layer()?;
        let (bytes, mut is_whole) = (split.granted().hot, true);
        let ClusterCache { prefill_ring, decode_ring, .. } = *self.model.0;
        for class in 0..self.model.0.segments.len() {
            let HotIndex { segment, hot, .. } = self.segment(class)?;
            segment.capacity = hot.capacity(bytes, split);
            // A prefill holds this layer's clusters and the next one's.
            let wanted = if rows > BAND_ROWS {
                prefill_ring.min(2 * hot.widest_layer)
            } else {
                (decode_ring as f64 * hot.ring_share) as u64
            };
            hot.ring_capacity =
                wanted.min(segment.capacity / 2).max(2 * hot.largest).min(segment.capacity);
            while !self.segment(class)?.has_room(0) {
                let victim = self.evict(class, 0, Urgency::Demand)?.ok_or(NO_VICTIM)?;
                self.model.1.push_back(Transfer::release(victim));
            }
            let HotIndex { segment, hot, .. } = self.segment(class)?;
            is_whole &= segment.used == hot.whole;
        }
        (self.model.0.bytes, self.model.0.is_whole) = (bytes, is_whole);
        Ok(())
    }

    /// Starts a `layer` that has `needed` these clusters, and tells `found` where each one was.
    fn look_up(
        &mut self,
        layer: usize,
        needed: impl Iterator<Item = Entity>,
        mut found: impl FnMut(Entity, &NeuronCluster, Place),
    ) -> Result {
        self.end_layer()?;
        let (cache, _, counters) = &mut *self.model;
        for entity in needed {
            let (_, cluster, mut residency, _) = self.clusters.get_mut(entity)?;
            residency.needed = true;
            cache.needed.push(entity);
            counters.lookups += 1;
            counters.hits += u64::from(residency.place == Place::Hot);
            counters.useful_prefetches += u64::from(residency.place == Place::Prefetched);
            found(entity, cluster, residency.place);
        }
        (0..cache.segments.len()).try_for_each(|class| self.segment(class)?.begin_layer(layer))
    }

    /// Finds `cluster` a slot and queues its read, unless it has one or is not a cluster.
    /// Returns false if it is a prefetch that there is no room for.
    fn admit(&mut self, cluster: Entity, urgency: Urgency, deferred: bool) -> Result<bool> {
        let is_prefetch = urgency == Urgency::Prefetch;
        let Ok((_, shape, residency, _)) = self.clusters.get(cluster) else { return Ok(true) };
        // One that this layer has already passed through the ring would only be read again.
        if residency.place != Place::Flash
            || is_prefetch && (residency.needed || residency.accelerated)
        {
            return Ok(true);
        }
        let (class, bytes) = (shape.shape.class, shape.bytes());
        // A cache with room to spare is filling, and no prefetch costs it anything.
        let segment = self.segment(class)?;
        if is_prefetch && !segment.may_prefetch(bytes) && !segment.has_room(bytes) {
            return Ok(false);
        }
        let mut transfer = Transfer { from: None, to: None, urgency, deferred };
        while !self.segment(class)?.has_room(bytes) {
            // Only an imported recording has clusters of several sizes in a segment.
            self.model.1.extend(transfer.from.map(Transfer::release));
            transfer.from = self.evict(class, bytes, urgency)?;
            if transfer.from.is_none() {
                return if is_prefetch { Ok(false) } else { Err(NO_VICTIM.into()) };
            }
        }
        self.segment(class)?
            .put(cluster, if is_prefetch { Place::Prefetched } else { Place::Used })?;
        self.model.2.prefetches += u64::from(is_prefetch);
        self.model.1.push_back(Transfer { to: Some(cluster), ..transfer });
        Ok(true)
    }

    /// What the last layer used leaves the rings, and may be evicted.
    fn end_layer(&mut self) -> Result {
        for cluster in self.model.0.needed.drain(..) {
            self.clusters.get_mut(cluster)?.2.needed = false;
        }
        (0..self.model.0.segments.len()).try_for_each(|class| self.segment(class)?.end_layer())
    }

    fn evict(&mut self, class: usize, bytes: u64, urgency: Urgency) -> Result<Option<Entity>> {
        let victim = self.segment(class)?.evict(bytes, urgency)?;
        self.model.2.evictions += u64::from(victim.is_some());
        Ok(victim)
    }

    fn segment(&mut self, class: usize) -> Result<HotIndex<'_, 'w, 's>> {
        let (segment, hot) = self.segments.get_mut(self.model.0.segments[class])?;
        Ok(HotIndex {
            segment: segment.into_inner(),
            hot: hot.into_inner(),
            clusters: &mut self.clusters,
        })
    }
}
