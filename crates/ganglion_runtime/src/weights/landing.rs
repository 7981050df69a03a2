//! Handling completed ("landed") reads: verifying their bytes and, for a GGUF file, rearranging them into panels.
//!
//! A pack's bytes are compared with their checksums. A GGUF file has none, so its bytes are trusted only
//! while its file stamps are unchanged since it was opened.
//!
//! GGUF rows are rearranged when they are needed, or sooner if the threads would otherwise wait. A device may
//! complete its whole queue at once, and rearranging all of that first would leave the device idle.

use std::{mem, ops::Range};

use bevy_ecs::prelude::*;
use ganglion_flash::Slot;
use ganglion_model::Extent;
use ganglion_trace::{ReadId, Timestamp, span};

use super::{IoQueue, Reader, Urgency, Weights};
use crate::error::Error;

/// Which reads of a whole cluster are verified against its checksum after loading. Reads during loading, and
/// reads of anything other than a whole cluster, are always verified. A GGUF file has no checksums.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verify {
    /// The first read of each cluster, repeated whenever the pack's file has been modified.
    #[default]
    FirstRead,
    /// Every read, for storage that may silently return different bytes the second time.
    EveryRead,
    /// No read, for measuring the overhead of verification. A corrupt pack then gives wrong text.
    Never,
}

/// A completed read of a group.
pub(super) struct Arrival {
    pub group: Entity,
    pub extent: Extent,
    pub slot: Slot,
    pub result: Result<(), Error>,
    /// The generation of the model's files at its submission.
    pub generation: u64,
    /// Whether the read was submitted in an earlier step.
    pub is_stale: bool,
    /// From its submission until its completion was noticed.
    pub span: Range<Timestamp>,
}

/// A group that is being laid out.
pub(super) struct Repacking {
    group: Entity,
    extent: Extent,
    slot: Slot,
    read: ReadId,
}

impl Reader<'_, '_, '_> {
    /// Gives the slots of the arrivals to their segments.
    pub(super) fn receive(&mut self) -> Result {
        // The list never has to grow, even if the threads are never idle.
        while self.queue.landed.len() + self.queue.arrivals.len() > self.queue.landed.capacity()
            && self.lay_out_oldest()?
        {}
        let mut arrivals = mem::take(&mut self.queue.arrivals);
        // A write changes the stamp first, so any that these reads saw has changed it by now.
        let stamps = self.queue.in_place.as_ref().map(|map| map.stamps().iter().copied().map(Some));
        let is_unchanged = stamps.map(|stamps| self.queue.flash.stamps().eq(stamps));
        for mut arrival in arrivals.drain(..) {
            match is_unchanged {
                Some(false) => {
                    arrival.result = Err(Error::Changed { file: self.queue.file.clone() });
                }
                None if arrival.result.is_ok() => {
                    arrival.result =
                        self.check(arrival.group, arrival.slot.bytes(), arrival.generation)?;
                }
                _ => {}
            }
            self.store(arrival)?;
        }
        self.queue.arrivals = arrivals;
        Ok(())
    }

    /// Makes the first of `groups` that have landed ready, and no more than `most` of them.
    pub fn lay_out(&mut self, groups: &[Entity], most: usize) -> Result {
        if self.queue.in_place.is_some() {
            let (mut groups, most) = (groups.iter(), most.min(self.queue.laying.capacity()));
            while let Some(&group) = groups.next().filter(|_| self.queue.laying.len() < most) {
                self.begin_laying(group)?;
            }
        }
        self.finish_laying().map(drop)
    }

    /// Rearranges the oldest few landed groups into panels, and returns whether there were any.
    pub fn lay_out_oldest(&mut self) -> Result<bool> {
        let most = (2 * self.compute.pool.threads()).min(self.queue.laying.capacity());
        while self.queue.laying.len() < most
            && let Some(group) = self.queue.landed.pop_front()
        {
            self.begin_laying(group)?;
        }
        self.finish_laying()
    }

    fn begin_laying(&mut self, group: Entity) -> Result {
        let (extent, weights) = (self.extent(group)?.extent, self.weights(group)?);
        match mem::take(weights) {
            Weights::Landed(slot, read) => {
                self.queue.laying.push(Repacking { group, extent, slot, read });
            }
            other => *weights = other,
        }
        Ok(())
    }

    /// Makes panels on all the threads, and says whether there were any to make.
    fn finish_laying(&mut self) -> Result<bool> {
        let IoQueue { in_place: Some(map), laying, flash, recorder, .. } = &mut *self.queue else {
            return Ok(false);
        };
        let (compute, any) = (self.compute, !laying.is_empty());
        compute.pool.for_each(laying.iter_mut(), |Repacking { extent, slot, .. }| {
            let _span = span!(recorder, "lay out", bytes = extent.len as usize);
            let (memory, scratch) =
                (slot.rewrite(extent.len as usize), &mut compute.workspace().floats);
            map.lay_out(*extent, memory, scratch, |offset| flash.lead(offset));
        });
        while let Some(Repacking { group, slot, read, .. }) = self.queue.laying.pop() {
            *self.weights(group)? = Weights::Ready(slot, read);
        }
        // Groups that were rearranged on demand have left stale entries.
        while let Some(&group) = self.queue.landed.front()
            && !matches!(self.weights(group)?, Weights::Landed(..))
        {
            self.queue.landed.pop_front();
        }
        Ok(any)
    }

    /// Compares the `bytes` of a read that was submitted in this `generation` with their checksum,
    /// unless an earlier check still holds.
    fn check(&mut self, group: Entity, bytes: &[u8], generation: u64) -> Result<Result<(), Error>> {
        let Extent { offset, len } = self.extent(group)?.extent;
        let (verify, flash) = (self.queue.verify, &mut self.queue.flash);
        let before = flash.generation();
        let is_unchanged =
            verify == Verify::FirstRead && flash.check_unchanged(offset, len) == Some(generation);
        if flash.generation() != before {
            self.groups.iter_mut().for_each(|(_, mut place, _)| place.verified = false);
        }
        let (_, mut place, cluster) = self.groups.get_mut(group)?;
        let is_trusted =
            place.verified && is_unchanged || verify == Verify::Never && cluster.is_some();
        let is_intact = is_trusted || {
            let checksum = self.compute.checksum(bytes);
            *place.checksum.get_or_insert(checksum) == checksum
        };
        // A read that began before the file changed may have returned the old bytes, so it does not verify later reads.
        place.verified = is_unchanged;
        Ok(is_intact.then_some(()).ok_or_else(|| self.queue.damage_at(offset)))
    }

    fn store(&mut self, arrival: Arrival) -> Result {
        let Arrival { group, extent, slot, result, is_stale, span, .. } = arrival;
        let is_demand = matches!(self.weights(group)?, Weights::Reading(Urgency::Demand));
        let (recorder, (_, mut place, cluster)) =
            (&self.queue.recorder, self.groups.get_mut(group)?);
        let (name, bytes) =
            (if is_demand { "read" } else { "prefetch" }, ("bytes", extent.len as usize));
        let id = match cluster.map(|it| [("layer", it.layer()), ("expert", it.expert()), bytes]) {
            Some(args) => recorder.flash_span(name, span.start, span.end, args),
            None => recorder.flash_span(name, span.start, span.end, [bytes]),
        };
        place.verified &= result.is_ok();
        *self.weights(group)? = match (&result, &self.queue.in_place) {
            (Err(_), _) => Weights::Failed(slot),
            (_, None) => Weights::Ready(slot, id),
            _ => {
                self.queue.landed.push_back(group);
                Weights::Landed(slot, id)
            }
        };
        let failure = result.err().filter(|_| is_demand && !is_stale);
        self.queue.failures.extend(failure.map(|error| (group, error)));
        Ok(())
    }
}
