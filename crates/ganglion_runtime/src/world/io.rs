//! Reads: from a cluster's extent into a slot of the stream segment.

use std::{collections::VecDeque, io, sync::Arc};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::{Arena, Flash, Landed, Read, Slot};
use ganglion_model::{Extent, checksum};
use ganglion_trace::Timestamp;

use super::{
    Batch, Cache, Compute, Fault, FlashExtent, NeuronCluster, Residency, SegmentPair, Standing,
};
use crate::{Counters, Error};

/// A model's pack, and the memory that it is read into.
#[derive(Component)]
pub(crate) struct FlashQueue {
    /// What to call the pack in an error.
    pub pack: String,
    pub flash: Flash,
    pub arena: Arena,
    /// The [`IoRequest`] entities that are not in flight.
    pub idle: Vec<Entity>,
    /// How many reads have been submitted.
    pub submitted: u64,
    /// The highest [`PendingRead::number`] that has landed.
    pub latest_landed: u64,
}

impl FlashQueue {
    pub fn read_error(&self, cause: io::Error) -> Error {
        Error::Read { pack: self.pack.clone(), cause: Arc::new(cause) }
    }

    /// Checks the outcome of reading `extent` and, if one is given, its checksum.
    pub fn check(
        &self,
        outcome: io::Result<&[u8]>,
        extent: Extent,
        expected: Option<u32>,
    ) -> Result<(), Error> {
        let bytes = outcome.map_err(|cause| self.read_error(cause))?;
        expected.map_or(Ok(()), |expected| self.compare(extent, checksum(bytes), expected))
    }

    pub fn compare(&self, extent: Extent, checksum: u32, expected: u32) -> Result<(), Error> {
        if checksum == expected {
            Ok(())
        } else {
            Err(Error::Damaged { pack: self.pack.clone(), offset: extent.offset })
        }
    }
}

/// Reads `len` bytes at `offset` from an idle device and waits for them. They go into `buffer`,
/// which is given a slot of `slot_bytes` if it has none.
pub(crate) fn read_now<'a>(
    flash: &mut Flash,
    arena: &Arena,
    (buffer, slot_bytes): (&'a mut Option<Slot>, usize),
    (offset, len): (u64, usize),
) -> io::Result<&'a [u8]> {
    let slot =
        buffer.take().or_else(|| arena.slot(slot_bytes)).ok_or(io::ErrorKind::OutOfMemory)?;
    flash.submit(Read { id: 0, offset, len, slot })?;
    let landed = flash.wait().ok_or(io::ErrorKind::Interrupted)?;
    landed.result.map(|()| buffer.insert(landed.slot).bytes())
}

/// A place in the device's queue. These entities are spawned once and reused.
#[derive(Component, Default)]
pub(crate) struct IoRequest(Option<PendingRead>);

/// A read in flight. The device holds its slot until it lands, whatever becomes of its request.
pub(crate) struct PendingRead {
    cluster: Entity,
    urgency: Urgency,
    /// Counts up in the order of submission.
    number: u64,
    started: Timestamp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// This layer cannot finish without it.
    Demand,
    /// A later layer may need it.
    Prefetch,
}

/// The clusters that this layer has to read, or had read ahead, and has not computed yet.
#[derive(Default, Resource)]
pub(crate) struct Awaited(pub Vec<Entity>);

/// What the prefetch policy expects later layers to need.
#[derive(Default, Resource)]
pub(crate) struct Guesses {
    /// The most urgent first.
    pub clusters: VecDeque<Entity>,
    /// Whether to read them only once this layer's own reads have landed.
    pub deferred: bool,
}

/// Starts reads for the batch's model, and takes them in as they land.
#[derive(SystemParam)]
pub(crate) struct Reader<'w, 's> {
    pub cache: Cache<'w, 's>,
    models: Query<'w, 's, (&'static mut FlashQueue, &'static mut Counters)>,
    extents: Query<'w, 's, (&'static NeuronCluster, &'static mut FlashExtent)>,
    requests: Query<'w, 's, &'static mut IoRequest>,
    batch: Res<'w, Batch>,
    compute: Res<'w, Compute>,
    fault: Res<'w, Fault>,
}

impl Reader<'_, '_> {
    /// How many reads have yet to land.
    pub fn in_flight(&self) -> Result<usize> {
        Ok(self.models.get(self.batch.model)?.0.flash.in_flight())
    }

    /// Starts reading the `awaited` clusters and then, once they are all under way, the `guesses`.
    /// Returns false if some read has to wait for a slot, and so for the next call.
    pub fn fetch(&mut self, awaited: &[Entity], guesses: &mut Guesses) -> Result<bool> {
        let (mut unhindered, mut landed) = (true, true);
        for &cluster in awaited {
            unhindered = unhindered && self.start(cluster, Urgency::Demand)?;
            landed &= self.cache.clusters.get(cluster)?.0.slot().is_some();
        }
        while unhindered
            && (landed || !guesses.deferred)
            && let Some(&guess) = guesses.clusters.front()
        {
            unhindered = self.start(guess, Urgency::Prefetch)?;
            if unhindered {
                guesses.clusters.pop_front();
            }
        }
        self.models.get_mut(self.batch.model)?.0.flash.flush();
        Ok(unhindered)
    }

    /// Queues a read of `cluster`, if it needs one. Returns false if that has to wait.
    fn start(&mut self, cluster: Entity, urgency: Urgency) -> Result<bool> {
        if !matches!(self.cache.clusters.get(cluster), Ok((Residency::Flash, _))) {
            return Ok(true);
        }
        let (mut queue, mut counters) = self.models.get_mut(self.batch.model)?;
        let (&NeuronCluster { segments, .. }, &FlashExtent { extent, .. }) =
            self.extents.get(cluster)?;
        let Some(&request) = queue.idle.last() else { return Ok(false) };
        let (standing, may_evict) = match urgency {
            Urgency::Demand => (Standing::Awaited, Standing::Ahead),
            Urgency::Prefetch => (Standing::Ahead, Standing::Used),
        };
        let slot = if self.cache.room(segments)? > 0 {
            queue.arena.slot(self.cache.segments.get(segments.stream)?.slot_bytes)
        } else {
            self.cache.evict(segments, may_evict)?.inspect(|_| counters.evictions += 1)
        };
        let Some(slot) = slot else { return Ok(false) };

        let read =
            Read { id: request.to_bits(), offset: extent.offset, len: extent.len as usize, slot };
        if let Err(refused) = queue.flash.submit(read) {
            self.fault.raise(queue.read_error(refused.into()));
            return Ok(false);
        }
        queue.idle.pop();
        queue.submitted += 1;
        counters.prefetches += u64::from(urgency == Urgency::Prefetch);
        let (number, started) = (queue.submitted, self.compute.recorder.now());
        self.requests.get_mut(request)?.0 = Some(PendingRead { cluster, urgency, number, started });
        let (mut residency, heat) = self.cache.clusters.get_mut(cluster)?;
        self.cache.segments.get_mut(segments.stream)?.insert(cluster, heat.0);
        *residency = Residency::Reading(standing);
        Ok(true)
    }

    /// Evicts from a `model`'s segments until they are within their capacity.
    pub fn shrink(&mut self, model: Entity, pair: SegmentPair) -> Result {
        while self.cache.room(pair)? < 0 {
            if self.cache.evict(pair, Standing::Ahead)?.is_some() {
                self.models.get_mut(model)?.1.evictions += 1;
            } else {
                let landed = self.models.get_mut(model)?.0.flash.wait();
                self.take_in(
                    model,
                    landed.ok_or("the cache is over its capacity, with nothing to evict")?,
                )?;
            }
        }
        Ok(())
    }

    /// Takes in the reads that have landed, and says whether there were any.
    pub fn poll(&mut self) -> Result<bool> {
        let mut any = false;
        while let Some(landed) = self.models.get_mut(self.batch.model)?.0.flash.poll() {
            self.take_in(self.batch.model, landed)?;
            any = true;
        }
        Ok(any)
    }

    /// Blocks until a read lands. Returns false if none is in flight.
    pub fn wait(&mut self) -> Result<bool> {
        let landed = self.models.get_mut(self.batch.model)?.0.flash.wait();
        landed.map_or(Ok(false), |landed| self.take_in(self.batch.model, landed).map(|()| true))
    }

    fn take_in(&mut self, model: Entity, Landed { id, slot, result }: Landed) -> Result {
        let (mut queue, mut counters) = self.models.get_mut(model)?;
        let request = Entity::from_bits(id);
        let read = self.requests.get_mut(request)?.0.take().ok_or("a read landed twice")?;
        let (cluster, mut place) = self.extents.get_mut(read.cluster)?;
        queue.idle.push(request);
        counters.overtaken_reads += u64::from(read.number < queue.latest_landed);
        counters.flash_bytes += place.extent.padded_len();
        queue.latest_landed = queue.latest_landed.max(read.number);
        let recorder = &self.compute.recorder;
        let name = if read.urgency == Urgency::Demand { "read" } else { "prefetch" };
        let args = [
            ("layer", cluster.layer.0),
            ("expert", cluster.shape.expert),
            ("bytes", place.extent.len as usize),
        ];
        recorder.flash_span(name, read.started, recorder.now(), args);

        let (mut residency, _) = self.cache.clusters.get_mut(read.cluster)?;
        let standing =
            *residency.standing_mut().ok_or("a read landed for a cluster that had none")?;
        match queue.check(result.map(|()| slot.bytes()), place.extent, place.unverified) {
            Ok(()) => (*residency, place.unverified) = (Residency::Streamed(slot, standing), None),
            Err(error) => {
                *residency = Residency::Flash;
                self.cache.segments.get_mut(cluster.segments.stream)?.remove(read.cluster);
                // A guess that failed is read again if it turns out to be needed.
                if read.urgency == Urgency::Demand {
                    self.fault.raise(error);
                }
            }
        }
        Ok(())
    }
}
