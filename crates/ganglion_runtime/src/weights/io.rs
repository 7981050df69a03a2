//! Reads: carrying out the transfers, in order, as slots and the device's queue allow.

use std::{
    collections::VecDeque,
    io, mem,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::{Arena, Flash, Landed, Lease, Read, Slot};
use ganglion_model::{Extent, FileMap, ModelFile};
use ganglion_trace::{Recorder, Timestamp, stall};

use super::{
    FlashExtent, NeuronCluster, Slots, Transfer, Transfers, Urgency, Verify, WeightGroup, Weights,
    fill::Unfilled,
    landing::{Arrival, Repacking},
};
use crate::{compute::Compute, error::Error, usage::Counters};

/// A model's queue of reads from flash.
#[derive(Component)]
#[require(Transfers, Counters)]
pub(crate) struct IoQueue {
    /// The name of the model's file, for error messages.
    pub(super) file: String,
    /// Where the weights are in a GGUF file that runs in place.
    pub(super) in_place: Option<Arc<FileMap>>,
    /// The groups whose reads have completed, but have not been verified.
    pub(super) arrivals: Vec<Arrival>,
    /// The groups that were left as [`Weights::Landed`], oldest first. Some may have changed state since.
    pub(super) landed: VecDeque<Entity>,
    /// Scratch list of the groups that are being rearranged into panels.
    pub(super) laying: Vec<Repacking>,
    pub(super) unfilled: Unfilled,
    pub flash: Flash,
    pub arena: Arena,
    pub verify: Verify,
    pub recorder: Recorder,
    /// The [`IoRequest`]s that are idle.
    pub idle: Vec<Entity>,
    /// This step's failed demand reads. A failed prefetch fails no request, and is retried.
    pub failures: Vec<(Entity, Error)>,
    /// How many reads have been submitted.
    submitted: u64,
    /// How many of those were submitted before this step.
    submitted_before: u64,
    /// The highest submission number, counting from 1, of any completed read.
    latest_landed: u64,
    /// How many of the bytes read have been added to the model's counters.
    counted_bytes: u64,
}

impl IoQueue {
    /// Spawns an [`IoRequest`] for each entry of the queue of `flash`.
    pub fn new(world: &mut World, file: &dyn ModelFile, flash: Flash, arena: Arena) -> Self {
        Self {
            idle: (0..flash.depth()).map(|_| world.spawn(IoRequest::new()).id()).collect(),
            file: file.name().into(),
            in_place: file.manifest().layout.in_place.clone(),
            arrivals: Vec::with_capacity(flash.depth()),
            landed: VecDeque::with_capacity(4 * flash.depth()),
            laying: Vec::with_capacity(flash.depth()),
            unfilled: Unfilled::default(),
            counted_bytes: 0,
            flash,
            arena,
            verify: Verify::FirstRead,
            recorder: Recorder::off(),
            failures: Vec::new(),
            submitted: 0,
            submitted_before: 0,
            latest_landed: 0,
        }
    }

    /// A failed step may have left reads in flight. If those fail, they must not fail a later step.
    pub fn begin_step(&mut self) {
        self.failures.clear();
        self.submitted_before = self.submitted;
    }

    pub fn read_error(&self, cause: io::Error) -> Error {
        Error::Read { pack: self.file.clone(), cause: Arc::new(cause) }
    }

    pub fn damage_at(&self, offset: u64) -> Error {
        Error::Damaged { pack: self.file.clone(), offset }
    }
}

/// One entry of the flash read queue. These entities are spawned once and reused.
#[derive(Component)]
pub struct IoRequest {
    state: ReadState,
    /// When its latest read was submitted.
    submitted: Instant,
    time_in_flight: Duration,
}

#[derive(Default)]
enum ReadState {
    #[default]
    Idle,
    /// The device holds the slot until the read lands, whatever becomes of the step.
    InFlight {
        target: Target,
        /// Counts up in the order of submission.
        number: u64,
        /// The generation of the model's files at its submission.
        generation: u64,
        started: Timestamp,
    },
    /// Neurons, which have yet to be copied out. A group's slot goes straight to its segment.
    Landed(NeuronRows, Slot, Result<(), Error>),
}

impl IoRequest {
    fn new() -> Self {
        Self { state: ReadState::Idle, submitted: Instant::now(), time_in_flight: Duration::ZERO }
    }

    /// Whether a read has been submitted, and the engine has not yet seen it complete.
    pub fn is_in_flight(&self) -> bool {
        matches!(self.state, ReadState::InFlight { .. })
    }

    /// The total time that this entry's completed reads were in flight.
    ///
    /// Few reads are in flight between steps, so sampling that count is misleading. For the mean queue depth,
    /// sum the increase of this value over all entries, and divide by the elapsed time.
    pub fn time_in_flight(&self) -> Duration {
        self.time_in_flight
    }

    /// Takes a completed neuron read, if there is one, and makes the request idle.
    pub(crate) fn take_landed(&mut self) -> Option<(NeuronRows, Slot, Result<(), Error>)> {
        match matches!(self.state, ReadState::Landed(..)).then(|| mem::take(&mut self.state))? {
            ReadState::Landed(rows, slot, outcome) => Some((rows, slot, outcome)),
            _ => None,
        }
    }
}

pub(crate) enum Target {
    Group(Entity),
    Neurons { rows: NeuronRows, layer: usize },
}

/// The same rows of some neighbouring neurons.
#[derive(Clone, Debug)]
pub(crate) struct NeuronRows {
    /// Places among the layer's neurons that are being read.
    pub neurons: Range<usize>,
    /// Gate, up and down are 0, 1 and 2. A bundle's header goes with its gate.
    pub rows: Range<usize>,
}

pub(super) type Groups<'w, 's> =
    Query<'w, 's, (&'static WeightGroup, &'static mut FlashExtent, Option<&'static NeuronCluster>)>;

/// What reading writes to: the queues, their requests, and the segments' slots.
#[derive(SystemParam)]
pub(crate) struct Io<'w, 's> {
    queues: Query<'w, 's, (&'static mut IoQueue, &'static mut Transfers, &'static mut Counters)>,
    requests: Query<'w, 's, (Entity, &'static mut IoRequest)>,
    slots: Query<'w, 's, &'static mut Slots>,
    groups: Groups<'w, 's>,
    compute: Res<'w, Compute>,
}

impl<'w, 's> Io<'w, 's> {
    pub fn of(&mut self, model: Entity) -> Result<Reader<'_, 'w, 's>> {
        let Self { queues, requests, slots, groups, compute } = self;
        let (queue, transfers, counters) = queues.get_mut(model)?;
        let (queue, transfers) = (queue.into_inner(), transfers.into_inner());
        let counters = counters.into_inner();
        Ok(Reader { queue, transfers, counters, requests, slots, groups, compute })
    }
}

/// Starts one model's reads, and collects them as they complete.
///
/// An `awaited` argument lists the groups that the current layer has yet to compute. Their slots are not reassigned.
pub(crate) struct Reader<'a, 'w, 's> {
    pub queue: &'a mut IoQueue,
    pub transfers: &'a mut Transfers,
    pub requests: &'a mut Query<'w, 's, (Entity, &'static mut IoRequest)>,
    pub counters: &'a mut Counters,
    slots: &'a mut Query<'w, 's, &'static mut Slots>,
    pub(super) groups: &'a mut Groups<'w, 's>,
    pub(super) compute: &'a Compute,
}

impl Reader<'_, '_, '_> {
    pub fn weights(&mut self, group: Entity) -> Result<&mut Weights> {
        let &WeightGroup { segment, index, .. } = self.groups.get(group)?.0;
        Ok(&mut self.slots.get_mut(segment)?.into_inner().0[index])
    }

    pub fn extent(&mut self, group: Entity) -> Result<&mut FlashExtent> {
        Ok(self.groups.get_mut(group)?.1.into_inner())
    }

    /// Whether every group of `segment` has landed.
    pub fn is_filled(&self, segment: Entity) -> bool {
        let is_ready = |weights: &Weights| matches!(weights, Weights::Ready(..));
        self.slots.get(segment).is_ok_and(|slots| slots.0.iter().all(is_ready))
    }

    /// Starts as many transfers as possible. Returns false if one has to wait for a slot, or for room in the
    /// device's queue.
    pub fn start(&mut self, awaited: &[Entity]) -> Result<bool> {
        let (mut all_landed, mut unhindered) = (true, true);
        for &group in awaited {
            all_landed &= matches!(self.weights(group)?, Weights::Landed(..) | Weights::Ready(..));
            self.retry(group, awaited)?;
        }
        while let Some(&Transfer { from, to, urgency, deferred }) = self.transfers.front()
            && (all_landed || !deferred)
        {
            let is_free = from.map_or(Ok(true), |from| self.can_give_up(from, awaited))?;
            unhindered = is_free && !self.queue.idle.is_empty();
            if !unhindered {
                break;
            }
            self.transfers.pop_front();
            let slot = match (from.map(|from| self.take_slot(from)).transpose()?, to) {
                (Some(None), Some(to)) => self.recycle(to, awaited)?,
                (slot, _) => slot.flatten(),
            };
            to.map(|to| self.read(to, slot, urgency)).transpose()?;
        }
        self.queue.flash.flush();
        Ok(unhindered)
    }

    /// Collects completed reads, and returns whether there were any.
    pub fn poll(&mut self) -> Result<bool> {
        let first = self.queue.flash.poll();
        self.take_in(first)
    }

    /// Blocks until a read lands. Returns false if none is in flight.
    pub fn wait(&mut self) -> Result<bool> {
        let first = self.queue.flash.wait();
        self.take_in(first)
    }

    /// Blocks until a read completes, with the workers asleep, and records `cause` in the trace. A read is
    /// too slow for spinning to help, and the cores may be needed to serve it.
    pub fn stall(&mut self, cause: &'static str, layer: usize) -> Result {
        let recorder = self.queue.recorder.clone();
        let stall = stall!(recorder, cause, layer = layer);
        let first = self.compute.pool.stall(|| self.queue.flash.wait());
        drop(stall);
        let landed = self.take_in(first)?.then_some(());
        Ok(landed.ok_or("weights are awaited, but nothing is being read")?)
    }

    /// Blocks until no more than `most` transfers have yet to start, or the next one waits for a slot
    /// that an accelerator is using.
    pub fn catch_up(&mut self, most: usize) -> Result {
        while !self.start(&[])? && self.transfers.len() > most && self.wait()? {}
        Ok(())
    }

    /// Blocks until every transfer is over, and its weights are ready.
    pub fn finish(&mut self) -> Result {
        self.catch_up(0)?;
        while self.wait()? {}
        while self.lay_out_oldest()? {}
        Ok(())
    }

    /// Blocks until `group`, which has been assigned a slot, has been read. The inner error is the read's.
    pub fn wait_for(&mut self, group: Entity, layer: usize) -> Result<Result<Lease, Error>> {
        loop {
            self.poll()?;
            if let Some((_, error)) = self.take_failure(&[group]) {
                return Ok(Err(error));
            }
            self.retry(group, &[])?;
            self.start(&[])?;
            if !self.transfers.awaits_slot_of(group)
                && let Weights::Ready(slot, _) = self.weights(group)?
            {
                return Ok(Ok(slot.lease()));
            }
            if !self.lay_out_oldest()? {
                self.stall("fixed weights", layer)?;
            }
        }
    }

    /// Leases a group's weights between steps. If it has no slot, it gets one for as long as the lease lasts.
    pub fn borrow(&mut self, group: Entity) -> Result<Lease> {
        self.finish()?;
        let is_absent = matches!(self.weights(group)?, Weights::Absent);
        self.transfers.extend(is_absent.then_some(Transfer::read(None, group, Urgency::Demand)));
        let lease = self.wait_for(group, 0)?;
        if is_absent {
            self.take_slot(group)?;
        }
        Ok(lease?)
    }

    /// Any of the `groups` whose demand read has failed, and why.
    pub fn take_failure(&mut self, groups: &[Entity]) -> Option<(Entity, Error)> {
        let index = self.queue.failures.iter().position(|(group, _)| groups.contains(group))?;
        Some(self.queue.failures.swap_remove(index))
    }

    /// Discards weights that have proved corrupt, and keeps their slot.
    pub fn discard(&mut self, group: Entity) -> Result<Error> {
        *self.weights(group)? = self.take_slot(group)?.map_or(Weights::Unread, Weights::Failed);
        let place = self.extent(group)?;
        place.verified = false;
        let offset = place.extent.offset;
        Ok(self.queue.damage_at(offset))
    }

    /// Moves a group's weights to a new slot, if the old one has a lease that may never end.
    pub fn escape_leases(&mut self, group: Entity) -> Result {
        let Weights::Ready(old, read) = self.weights(group)? else { return Ok(()) };
        if old.is_leased() {
            let (bytes, capacity, read) = (old.lease(), old.capacity(), *read);
            let mut new = self.queue.arena.slot(capacity).ok_or_else(Error::out_of_memory)?;
            new.rewrite(bytes.len())[..bytes.len()].copy_from_slice(&bytes);
            *self.weights(group)? = Weights::Ready(new, read);
        }
        Ok(())
    }

    /// Evicts a group, and returns its slot. A group that was never read has no slot to return.
    pub fn take_slot(&mut self, group: Entity) -> Result<Option<Slot>> {
        match mem::take(self.weights(group)?) {
            Weights::Landed(slot, _) | Weights::Ready(slot, _) | Weights::Failed(slot) => {
                Ok(Some(slot))
            }
            Weights::Unread => Ok(None),
            Weights::Absent | Weights::Reading(_) => Err("a group has no slot to give up".into()),
        }
    }

    /// Queues a read of `extent` on an idle request.
    pub fn submit(&mut self, target: Target, extent: Extent, slot: Slot) -> Result {
        let queue = &mut *self.queue;
        let request = queue.idle.pop().ok_or("the queue is full")?;
        let (id, Extent { offset, len }) = (request.to_bits(), extent);
        match &queue.in_place {
            Some(map) => queue.flash.gather(id, slot, map.reads(extent)),
            None => queue.flash.submit(Read { id, offset, len: len as usize, slot })?,
        }
        queue.submitted += 1;
        let (number, generation) = (queue.submitted, queue.flash.generation());
        let (mut request, started) = (self.requests.get_mut(request)?.1, queue.recorder.now());
        request.state = ReadState::InFlight { target, number, generation, started };
        request.submitted = Instant::now();
        Ok(())
    }

    /// Reads a needed group that has never been read, or whose last read failed and has been reported.
    fn retry(&mut self, group: Entity, awaited: &[Entity]) -> Result {
        if matches!(self.weights(group)?, Weights::Unread | Weights::Failed(_))
            && !self.queue.idle.is_empty()
            && self.queue.failures.iter().all(|&(failed, _)| failed != group)
        {
            let slot = self.take_slot(group)?;
            let slot = if slot.is_some() { slot } else { self.recycle(group, awaited)? };
            self.read(group, slot, Urgency::Demand)?;
        }
        Ok(())
    }

    fn can_give_up(&mut self, group: Entity, awaited: &[Entity]) -> Result<bool> {
        let is_idle = match self.weights(group)? {
            Weights::Landed(slot, _) | Weights::Ready(slot, _) | Weights::Failed(slot) => {
                !slot.is_leased()
            }
            Weights::Unread => true,
            Weights::Absent | Weights::Reading(_) => false,
        };
        // A strip may be waiting for reads that are behind this transfer. It was then evicted before
        // it was needed, and a later transfer brings it back.
        let is_strip = self.groups.get(group)?.2.is_some_and(NeuronCluster::is_strip);
        let comes_back =
            || is_strip && self.transfers.iter().skip(1).any(|it| it.to == Some(group));
        Ok(is_idle && (!awaited.contains(&group) || comes_back()))
    }

    /// Reads `group` into `slot` if that has its size, and otherwise into a new one.
    pub(super) fn read(&mut self, group: Entity, slot: Option<Slot>, urgency: Urgency) -> Result {
        let (&WeightGroup { slot_bytes, .. }, &FlashExtent { extent, .. }, _) =
            self.groups.get(group)?;
        let slot = slot.filter(|slot| slot.capacity() == slot_bytes);
        let slot = slot.or_else(|| self.queue.arena.slot(slot_bytes));
        let slot = slot.ok_or_else(Error::out_of_memory)?;
        *self.weights(group)? = Weights::Reading(urgency);
        self.submit(Target::Group(group), extent, slot)
    }

    /// Collects the `first` read, if any, and all other completed reads. Returns whether there were any.
    fn take_in(&mut self, first: Option<Landed>) -> Result<bool> {
        let Some(first) = first else { return Ok(false) };
        self.land(first)?;
        while let Some(landed) = self.queue.flash.poll() {
            self.land(landed)?;
        }
        self.receive().map(|()| true)
    }

    fn land(&mut self, Landed { id, slot, result }: Landed) -> Result {
        let (queue, counters, entity) =
            (&mut *self.queue, &mut *self.counters, Entity::from_bits(id));
        let (_, mut request) = self.requests.get_mut(entity)?;
        let ReadState::InFlight { target, number, generation, started } =
            mem::take(&mut request.state)
        else {
            return Err("a read landed twice".into());
        };
        let time = request.submitted.elapsed();
        request.time_in_flight += time;
        counters.reads += 1;
        counters.overtaken_reads += u64::from(number < queue.latest_landed);
        counters.slow_reads = queue.flash.late_reads();
        let total = queue.flash.bytes_read();
        counters.flash_bytes += total - mem::replace(&mut queue.counted_bytes, total);
        queue.latest_landed = queue.latest_landed.max(number);

        let result = result.map_err(|cause| queue.read_error(cause));
        match target {
            Target::Group(group) => {
                queue.idle.push(entity);
                let (extent, span) =
                    (self.groups.get(group)?.1.extent, started..queue.recorder.now());
                let is_stale = number <= queue.submitted_before;
                let arrival = Arrival { group, extent, slot, result, generation, is_stale, span };
                queue.arrivals.push(arrival);
            }
            Target::Neurons { rows, layer } => {
                let args = [("layer", layer), ("bytes", slot.bytes().len())];
                queue.recorder.flash_span("read", started, queue.recorder.now(), args);
                request.state = ReadState::Landed(rows, slot, result);
            }
        }
        Ok(())
    }
}
