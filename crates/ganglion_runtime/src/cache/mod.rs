//! The cache's books: which clusters are in memory, and which gives way to which.
//!
//! Nothing here touches a weight or a clock. Each decision is made at once, and goes in a queue of
//! [`Transfers`] for the reads to carry out. So what is a hit never depends on how fast flash is,
//! and a replay, which runs this code without the reads, finds the same hits as the run did.
//!
//! Policies write [`Heat`] and list guesses. Whatever they propose, the segments keep to their
//! capacity.

mod cluster;
mod segment;
mod spawn;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use bevy_ecs::{prelude::*, system::SystemParam};
pub(crate) use cluster::{ClusterMap, LayerClusters, Place, Residency};
pub use cluster::{Heat, NeuronCluster, Placement};
use segment::{CacheSegment, Hot, Segments, Stream};
pub(crate) use spawn::{Classes, spawn_cache};

use crate::{Counters, world::BAND_ROWS};

type Clusters<'w, 's> =
    Query<'w, 's, (Entity, &'static NeuronCluster, &'static mut Residency, &'static Heat)>;

/// What the books say has happened, and has yet to. It must happen in this order.
#[derive(Resource)]
pub(crate) struct Transfers(pub VecDeque<Transfer>);

impl Transfers {
    /// Whether one is waiting for `cluster`'s slot, which must then not be held up.
    pub fn awaits_slot_of(&self, cluster: Entity) -> bool {
        self.0.iter().any(|transfer| transfer.from == Some(cluster))
    }
}

/// A slot changing hands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    /// The cluster that gives it up. Without one, it is a new slot.
    pub from: Option<Entity>,
    /// The cluster to read into it. Without one, it goes back to the system.
    pub to: Option<Entity>,
    pub urgency: Urgency,
    /// Whether to wait until the current layer's own reads have landed.
    pub deferred: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// The engine cannot go on without it.
    Demand,
    /// A later layer may need it.
    Prefetch,
}

/// The clusters whose [`Residency::needed`] is set.
#[derive(Resource)]
struct Needed(Vec<Entity>);

/// The only way to change the books.
#[derive(SystemParam)]
pub(crate) struct Cache<'w, 's> {
    pub classes: ResMut<'w, Classes>,
    clusters: Clusters<'w, 's>,
    hot: Query<'w, 's, (&'static mut CacheSegment, &'static mut Hot)>,
    streams: Query<'w, 's, (&'static mut CacheSegment, &'static mut Stream), Without<Hot>>,
    counters: Query<'w, 's, &'static mut Counters>,
    needed: ResMut<'w, Needed>,
    transfers: ResMut<'w, Transfers>,
}

impl<'w, 's> Cache<'w, 's> {
    /// Gives the cache this many `bytes` for a step of this many `rows`, and evicts what no longer
    /// fits. Returns whether it holds every cluster.
    pub fn resize(&mut self, bytes: u64, rows: usize) -> Result<bool> {
        self.classes.bytes = bytes;
        self.release()?;
        let mut whole = true;
        for index in 0..self.classes.all.len() {
            let (class, capacity) = (self.classes.all[index], self.classes.capacity(index));
            // A prefill holds this layer's clusters and the next one's.
            let prefill = self.classes.most_streamed.min(2 * class.widest_layer);
            let wanted = if rows > BAND_ROWS { prefill } else { self.classes.decode_stream };
            let stream = wanted.min(capacity / 2).max(2 * class.largest).min(capacity);
            let segments = self.segments(index)?;
            (segments.hot.0.capacity, segments.stream.0.capacity) = (capacity - stream, stream);
            while !self.segments(index)?.has_room(0) {
                let from = Some(self.evict(index, 0, Urgency::Demand)?.ok_or(NO_VICTIM)?);
                let urgency = Urgency::Demand;
                self.transfers.0.push_back(Transfer { from, to: None, urgency, deferred: false });
            }
            let segments = self.segments(index)?;
            whole &= segments.hot.0.used + segments.stream.0.used == class.whole;
        }
        Ok(whole)
    }

    /// Starts a `layer` that has `needed` these clusters, and tells `found` where each one was.
    pub fn look_up(
        &mut self,
        layer: usize,
        needed: impl Iterator<Item = Entity>,
        mut found: impl FnMut(Entity, &NeuronCluster, Place),
    ) -> Result {
        self.release()?;
        let mut counters = self.counters.get_mut(self.classes.model)?;
        for entity in needed {
            let (_, cluster, mut residency, _) = self.clusters.get_mut(entity)?;
            residency.needed = true;
            self.needed.0.push(entity);
            counters.lookups += 1;
            counters.hits += u64::from(residency.place == Place::Hot);
            counters.useful_prefetches += u64::from(residency.place == Place::Ahead);
            found(entity, cluster, residency.place);
        }
        // This layer's guesses have now proved right or wrong.
        for class in 0..self.classes.all.len() {
            let mut segments = self.segments(class)?;
            for _ in 0..segments.stream.1.ahead.len() {
                let Some(guess) = segments.stream.1.ahead.pop_front() else { break };
                let (_, cluster, residency, _) = segments.clusters.get(guess)?;
                let place = match (cluster.layer() == layer, residency.needed) {
                    (false, _) => Place::Ahead,
                    (true, true) => Place::Used,
                    (true, false) => Place::Hot,
                };
                segments.put(guess, place)?;
            }
        }
        Ok(())
    }

    /// Finds `cluster` a slot and queues its read, unless it has one or is not a cluster.
    /// Returns false if it is a guess that there is no room for.
    pub fn admit(&mut self, cluster: Entity, urgency: Urgency, deferred: bool) -> Result<bool> {
        let (class, bytes) = match self.clusters.get(cluster) {
            // One that this layer has already passed through the ring would only be read again.
            Ok((_, _, Residency { needed: true, .. } | Residency { lent: true, .. }, _))
                if urgency == Urgency::Prefetch =>
            {
                return Ok(true);
            }
            Ok((_, cluster, Residency { place: Place::Flash, .. }, _)) => {
                (cluster.shape.class, cluster.bytes())
            }
            _ => return Ok(true),
        };
        let is_guess = urgency == Urgency::Prefetch;
        // A cache with room to spare is filling, and no guess costs it anything.
        let segments = self.segments(class)?;
        if is_guess && !segments.may_guess(bytes) && !segments.has_room(bytes) {
            return Ok(false);
        }
        let mut transfer = Transfer { from: None, to: None, urgency, deferred };
        while !self.segments(class)?.has_room(bytes) {
            // Only a recording from elsewhere has clusters of several sizes in a class.
            if transfer.from.is_some() {
                self.transfers.0.push_back(transfer);
            }
            transfer.from = self.evict(class, bytes, urgency)?;
            if transfer.from.is_none() {
                return if is_guess { Ok(false) } else { Err(NO_VICTIM.into()) };
            }
        }
        self.segments(class)?.put(cluster, if is_guess { Place::Ahead } else { Place::Used })?;
        self.counters.get_mut(self.classes.model)?.prefetches += u64::from(is_guess);
        self.transfers.0.push_back(Transfer { to: Some(cluster), ..transfer });
        Ok(true)
    }

    /// Ends the last layer: what it used joins the hot segment, and may be evicted.
    fn release(&mut self) -> Result {
        for cluster in self.needed.0.drain(..) {
            self.clusters.get_mut(cluster)?.2.needed = false;
        }
        for class in 0..self.classes.all.len() {
            let mut segments = self.segments(class)?;
            segments.hot.1.stale = true;
            while let Some(used) = segments.stream.1.used.pop_front() {
                segments.put(used, Place::Hot)?;
            }
        }
        Ok(())
    }

    fn evict(&mut self, class: usize, bytes: u64, urgency: Urgency) -> Result<Option<Entity>> {
        let victim = self.segments(class)?.evict(bytes, urgency)?;
        self.counters.get_mut(self.classes.model)?.evictions += u64::from(victim.is_some());
        Ok(victim)
    }

    fn segments(&mut self, class: usize) -> Result<Segments<'_, 'w, 's>> {
        let hot = self.hot.get_mut(self.classes.all[class].hot)?;
        let stream = self.streams.get_mut(self.classes.all[class].stream)?;
        Ok(Segments {
            class,
            clusters: &mut self.clusters,
            hot: (hot.0.into_inner(), hot.1.into_inner()),
            stream: (stream.0.into_inner(), stream.1.into_inner()),
        })
    }
}

const NO_VICTIM: &str = "the cache is full, and has nothing to evict";
