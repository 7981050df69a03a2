//! Reads: carrying out the cache's transfers, in order, as slots and the device's queue allow.

use std::{io, mem};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::{Landed, Lease, Read, Slot};
use ganglion_trace::Timestamp;

use super::{
    Awaited, Compute, Fault, FlashExtent, FlashQueue, LayerId, Settings, Victims, Weights, read_now,
};
use crate::{
    Counters, Error, NeuronCluster, Verify,
    cache::{Transfer, Transfers, Urgency},
    neurons::{Span, Staging},
};

/// A place in the device's queue. These entities are spawned once and reused.
#[derive(Component, Default)]
pub(crate) struct IoRequest(Option<PendingRead>);

/// A read in flight. The device holds its slot until it lands, whatever becomes of its request.
struct PendingRead {
    target: Target,
    /// Counts up in the order of submission.
    number: u64,
    /// The generation of the pack's files at its submission.
    generation: u64,
    started: Timestamp,
}

enum Target {
    Cluster(Entity),
    Neurons(Span, LayerId),
}

/// Starts the main model's reads, and takes them in as they land.
#[derive(SystemParam)]
pub(crate) struct Reader<'w, 's> {
    pub weights: Query<'w, 's, (&'static mut Weights, &'static mut FlashExtent)>,
    pub awaited: ResMut<'w, Awaited>,
    pub staging: ResMut<'w, Staging>,
    transfers: ResMut<'w, Transfers>,
    clusters: Query<'w, 's, &'static NeuronCluster>,
    models: Query<'w, 's, (&'static mut FlashQueue, &'static mut Counters)>,
    requests: Query<'w, 's, &'static mut IoRequest>,
    settings: Res<'w, Settings>,
    compute: Res<'w, Compute>,
    fault: Res<'w, Fault>,
}

impl Reader<'_, '_> {
    /// How many reads have yet to land.
    pub fn in_flight(&self) -> Result<usize> {
        Ok(self.queue()?.flash.in_flight())
    }

    /// The transfers that have yet to start.
    pub fn backlog(&self) -> impl ExactSizeIterator<Item = &Transfer> {
        self.transfers.0.iter()
    }

    /// Starts all the transfers that it can. Returns false if one has to wait for a slot, or for a
    /// place in the device's queue.
    pub fn start(&mut self) -> Result<bool> {
        let (mut landed, mut unhindered) = (true, true);
        for index in 0..self.awaited.clusters.len() {
            let cluster = self.awaited.clusters[index];
            let weights = self.weights.get(cluster)?.0;
            landed &= matches!(weights, Weights::Ready(..));
            if matches!(weights, Weights::Blank(_)) && self.has_place()? {
                let slot = self.take_slot(cluster)?;
                self.submit(cluster, slot, Urgency::Demand)?;
            }
        }
        while let Some(&Transfer { from, to, urgency, deferred }) = self.transfers.0.front()
            && (landed || !deferred)
        {
            unhindered = self.has_place()? && from.map_or(Ok(true), |from| self.is_free(from))?;
            if !unhindered {
                break;
            }
            self.transfers.0.pop_front();
            let is_ready = |from| matches!(self.weights.get(from), Ok((Weights::Ready(..), _)));
            let intact = from.filter(|&from| is_ready(from));
            let slot = from.map(|from| self.take_slot(from)).transpose()?;
            if let Some(to) = to {
                let slot = slot.map_or_else(|| self.new_slot(to), Ok)?;
                self.submit(to, slot, urgency)?;
            } else if let Some(given_up) = &mut self.staging.given_up {
                given_up.extend(intact.zip(slot));
            }
        }
        self.flush().map(|()| unhindered)
    }

    /// Whether there is a place in the device's queue, and a slot, for a read of neurons.
    pub fn can_stage(&self) -> Result<bool> {
        Ok(!self.staging.free.is_empty() && self.has_place()?)
    }

    /// Queues a read of neurons, which will land in [`Staging::landed`].
    pub fn stage(&mut self, span: Span, extent: (u64, usize), layer: LayerId) -> Result {
        let slot = self.staging.free.pop().ok_or("no staging slot is free")?;
        self.staging.in_flight += 1;
        self.request(Target::Neurons(span, layer), extent, slot)
    }

    /// Starts the reads that have been queued.
    pub fn flush(&mut self) -> Result {
        self.models.get_mut(self.settings.model)?.0.flash.flush();
        Ok(())
    }

    pub fn queue(&self) -> Result<&FlashQueue> {
        Ok(self.models.get(self.settings.model)?.0)
    }

    /// Takes in the reads that have landed, and says whether there were any.
    pub fn poll(&mut self) -> Result<bool> {
        let mut any = false;
        while let Some(landed) = self.models.get_mut(self.settings.model)?.0.flash.poll() {
            self.take_in(landed)?;
            any = true;
        }
        Ok(any)
    }

    /// Blocks until a read lands. Returns false if none is in flight.
    pub fn wait(&mut self) -> Result<bool> {
        let landed = self.models.get_mut(self.settings.model)?.0.flash.wait();
        landed.map_or(Ok(false), |landed| self.take_in(landed).map(|()| true))
    }

    /// Blocks until no more than `most` transfers have yet to start, or the next one waits for an
    /// accelerator. No cluster may be awaited.
    pub fn catch_up(&mut self, most: usize) -> Result {
        while !self.start()? && self.transfers.0.len() > most {
            if !self.wait()? {
                let excused = self.awaited.is_lending.then_some(());
                return Ok(excused.ok_or("a slot is held, but nothing is being read")?);
            }
        }
        Ok(())
    }

    /// A cluster's weights, between steps: from its slot, or else read into one outside the cache.
    pub fn borrow(&mut self, cluster: Entity) -> Result<Lease> {
        self.catch_up(0)?;
        while self.wait()? {}
        let (weights, &FlashExtent { shape, .. }) = self.weights.get(cluster)?;
        if let Weights::Ready(slot, _) = weights {
            return Ok(slot.lease());
        }
        let (mut slot, bytes) = (None, self.clusters.get(cluster)?.bytes() as usize);
        let queue = self.models.get_mut(self.settings.model)?.0.into_inner();
        let extent = (shape.extent.offset, shape.extent.len as usize);
        let read = read_now(&mut queue.flash, &queue.arena, (&mut slot, bytes), extent);
        queue.check(read, shape.extent, shape.checksum)?;
        Ok(slot.ok_or("a read left no slot")?.lease())
    }

    fn has_place(&self) -> Result<bool> {
        Ok(!self.queue()?.idle.is_empty())
    }

    /// Whether `cluster` has a slot that it can give up.
    fn is_free(&self, cluster: Entity) -> Result<bool> {
        let (Weights::Ready(slot, _) | Weights::Blank(slot)) = self.weights.get(cluster)?.0 else {
            return Ok(false);
        };
        Ok(!slot.is_leased() && !self.awaited.clusters.contains(&cluster))
    }

    fn take_slot(&mut self, cluster: Entity) -> Result<Slot> {
        match mem::take(&mut *self.weights.get_mut(cluster)?.0) {
            Weights::Ready(slot, _) | Weights::Blank(slot) => Ok(slot),
            Weights::Absent | Weights::Reading(_) => Err("a cluster has no slot to give up".into()),
        }
    }

    fn new_slot(&self, cluster: Entity) -> Result<Slot> {
        let slot = self.queue()?.arena.slot(self.clusters.get(cluster)?.bytes() as usize);
        Ok(slot.ok_or(Error::memory(io::ErrorKind::OutOfMemory.into()))?)
    }

    fn submit(&mut self, cluster: Entity, slot: Slot, urgency: Urgency) -> Result {
        let (mut weights, place) = self.weights.get_mut(cluster)?;
        let extent = (place.shape.extent.offset, place.shape.extent.len as usize);
        *weights = Weights::Reading(urgency);
        self.request(Target::Cluster(cluster), extent, slot)
    }

    fn request(&mut self, target: Target, (offset, len): (u64, usize), slot: Slot) -> Result {
        let (mut queue, _) = self.models.get_mut(self.settings.model)?;
        let request = queue.idle.pop().ok_or("the queue is full")?;
        queue.flash.submit(Read { id: request.to_bits(), offset, len, slot })?;
        queue.submitted += 1;
        let (number, started) = (queue.submitted, self.compute.recorder.now());
        let read = PendingRead { target, number, generation: queue.flash.generation(), started };
        self.requests.get_mut(request)?.0 = Some(read);
        Ok(())
    }

    fn take_in(&mut self, Landed { id, slot, result }: Landed) -> Result {
        let (mut queue, mut counters) = self.models.get_mut(self.settings.model)?;
        let request = Entity::from_bits(id);
        let read = self.requests.get_mut(request)?.0.take().ok_or("a read landed twice")?;
        queue.idle.push(request);
        counters.reads += 1;
        counters.overtaken_reads += u64::from(read.number < queue.latest_landed);
        counters.slow_reads = queue.flash.late_reads();
        let total = queue.flash.bytes_read();
        counters.flash_bytes += total - mem::replace(&mut queue.counted_bytes, total);
        queue.latest_landed = queue.latest_landed.max(read.number);
        match read.target {
            Target::Cluster(cluster) => self.take_cluster(cluster, &read, slot, result),
            Target::Neurons(span, layer) => {
                let (recorder, bytes) = (&self.compute.recorder, slot.bytes().len());
                let args = [("layer", layer.0), ("bytes", bytes)];
                recorder.flash_span("read", read.started, recorder.now(), args);
                self.staging.in_flight -= 1;
                self.staging.landed.push_back((span, slot, result));
                Ok(())
            }
        }
    }

    /// The generation of a cluster that has just landed. A new one voids every earlier check.
    fn generation_of(&mut self, cluster: Entity) -> Result<Option<u64>> {
        let (mut queue, _) = self.models.get_mut(self.settings.model)?;
        let before = queue.flash.generation();
        let generation = queue.generation_of(self.weights.get(cluster)?.1.shape.extent);
        if queue.flash.generation() != before {
            self.weights.iter_mut().for_each(|(_, mut place)| place.verified = false);
        }
        Ok(generation)
    }

    fn take_cluster(
        &mut self,
        entity: Entity,
        read: &PendingRead,
        slot: Slot,
        result: io::Result<()>,
    ) -> Result {
        let is_unchanged = self.generation_of(entity)? == Some(read.generation);
        let (queue, _) = self.models.get(self.settings.model)?;
        let (mut weights, mut place) = self.weights.get_mut(entity)?;
        let (cluster, extent) = (self.clusters.get(entity)?, place.shape.extent);
        let demanded = matches!(*weights, Weights::Reading(Urgency::Demand));
        let (recorder, name) = (&self.compute.recorder, if demanded { "read" } else { "prefetch" });
        let bytes = extent.len as usize;
        let args = [("layer", cluster.layer()), ("expert", cluster.expert()), ("bytes", bytes)];
        let id = recorder.flash_span(name, read.started, recorder.now(), args);

        let is_trusted = queue.verify == Verify::Never || (place.verified && is_unchanged);
        let checked = match result {
            Ok(()) if !is_trusted => {
                queue.compare(extent, self.compute.checksum(slot.bytes()), place.shape.checksum)
            }
            unchecked => unchecked.map_err(|cause| queue.read_error(cause)),
        };
        // A read that began before a change may have brought the old bytes, and vouches for no others.
        place.verified = checked.is_ok() && is_unchanged;
        *weights = if checked.is_ok() { Weights::Ready(slot, id) } else { Weights::Blank(slot) };
        // A guess that fails is read again if it is needed, and only that failure is anyone's.
        if let Err(error) = checked
            && demanded
            && self.awaited.clusters.contains(&entity)
        {
            self.fault.raise_for(Victims::Expert(cluster.expert()), error);
        }
        Ok(())
    }
}
