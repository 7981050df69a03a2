//! Landing: the one place where bytes are checked and, if their file needs it, put in panels.
//!
//! A pack's bytes are compared with their checksums. A GGUF file has none, so its bytes count only
//! while its stamps are those that it was opened with.

use std::{mem, ops::Range};

use bevy_ecs::prelude::*;
use ganglion_flash::Slot;
use ganglion_model::{Extent, FileMap};
use ganglion_trace::{Timestamp, span};

use super::{Reader, Urgency, Weights};
use crate::error::Error;

/// Which reads of a whole cluster are compared with its checksum, once the model has been loaded.
/// What is read in loading, and all but a whole cluster, is checked whatever this says. A GGUF file has
/// no checksums.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verify {
    /// Each cluster's first, and every one after the pack's file has been written to.
    #[default]
    FirstRead,
    /// All, for storage that may give other bytes the second time and report nothing.
    EveryRead,
    /// None, for measuring what the checks cost. A damaged pack then gives wrong text.
    Never,
}

/// A group's read that is over.
pub(super) struct Arrival {
    pub group: Entity,
    pub extent: Extent,
    pub slot: Slot,
    pub result: Result<(), Error>,
    /// The generation of the model's files at its submission.
    pub generation: u64,
    /// From then until it was found to be over.
    pub span: Range<Timestamp>,
}

impl Reader<'_, '_, '_> {
    /// Gives the slots of the arrivals to their segments.
    pub(super) fn receive(&mut self) -> Result {
        let mut arrivals = mem::take(&mut self.queue.arrivals);
        if let Some(map) = &self.queue.in_place {
            self.lay_out(map, &mut arrivals);
        }
        for mut arrival in arrivals.drain(..) {
            if self.queue.in_place.is_none() && arrival.result.is_ok() {
                arrival.result =
                    self.check(arrival.group, arrival.slot.bytes(), arrival.generation)?;
            }
            self.store(arrival)?;
        }
        self.queue.arrivals = arrivals;
        Ok(())
    }

    /// Makes panels of the rows of a GGUF file, on all the threads, unless it has changed.
    fn lay_out(&self, map: &FileMap, arrivals: &mut [Arrival]) {
        let (flash, compute) = (&self.queue.flash, self.compute);
        // A write changes the stamp first, so any that these reads saw has changed it by now.
        if !flash.stamps().eq(map.stamps().iter().copied().map(Some)) {
            let changed = Error::Changed { file: self.queue.file.clone() };
            arrivals.iter_mut().for_each(|arrival| arrival.result = Err(changed.clone()));
        }
        let recorder = &self.queue.recorder;
        compute.pool.for_each(arrivals.iter_mut(), |Arrival { extent, slot, result, .. }| {
            if result.is_ok() {
                let _span = span!(recorder, "lay out", bytes = extent.len as usize);
                let (memory, scratch) =
                    (slot.rewrite(extent.len as usize), &mut compute.workspace().floats);
                map.lay_out(*extent, memory, scratch, |offset| flash.lead(offset));
            }
        });
    }

    /// Compares the `bytes` of a read that was submitted in this `generation` with their checksum,
    /// unless an earlier check still holds.
    fn check(&mut self, group: Entity, bytes: &[u8], generation: u64) -> Result<Result<(), Error>> {
        let Extent { offset, len } = self.extent(group)?.extent;
        let (verify, flash) = (self.queue.verify, &mut self.queue.flash);
        let before = flash.generation();
        let is_unchanged =
            verify == Verify::FirstRead && flash.look_for_writes(offset, len) == Some(generation);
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
        // A read that began before a change may have brought the old bytes, and vouches for no others.
        place.verified = is_unchanged;
        Ok(is_intact.then_some(()).ok_or_else(|| self.queue.damage_at(offset)))
    }

    fn store(&mut self, Arrival { group, extent, slot, result, span, .. }: Arrival) -> Result {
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
        *self.weights(group)? =
            if result.is_ok() { Weights::Ready(slot, id) } else { Weights::Failed(slot) };
        self.queue.failures.extend(result.err().filter(|_| is_demand).map(|error| (group, error)));
        Ok(())
    }
}
