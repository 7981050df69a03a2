//! The fixed segment: the weights that every token needs.
//!
//! It is the last segment to shrink. What it cannot keep, it streams: the same share of every
//! [stage](ganglion_plan::Slices) stays pinned, and the rest goes through a window that starts at the current
//! stage and has room for two. The order of use is known, so no policy is involved.

use std::ops::Range;

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::Lease;
use ganglion_plan::{Footprint, Plan, tie_break};

use super::{
    Io, Model, Models, Reader, Segment, Split, Transfer, Transfers, Urgency, Weights, fill::Filling,
};
use crate::{
    error::Error,
    notices::Notices,
    step::{Batch, CurrentPlan, Fault, Throttle},
};

/// The index of a model's fixed segment.
#[derive(Component)]
pub(crate) struct Fixed {
    /// The slices of the stages in order of use, and then the groups that are only worth having while
    /// all of those are pinned: an embedding table's slices, and a draft model's clusters.
    members: Vec<Member>,
    pub stages: Vec<Range<usize>>,
    /// The weights of the members that have been waited for. Kernels read them here, and so can run
    /// while reads write to the slots.
    pub leases: Vec<Option<Lease>>,
    /// Whether every slice of every stage is pinned and leased.
    pub is_whole: bool,
    /// Whether all of a draft model's members are pinned and leased.
    is_settled: bool,
    pinned_bytes: u64,
    window_bytes: u64,
    /// Scratch for the members that have left the window.
    spent: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub group: Entity,
    bytes: u64,
    /// The member is pinned while at least this many bytes are pinned in total.
    threshold: u64,
    /// Whether it has a slot, or a transfer that gives it one.
    pub is_held: bool,
}

impl Fixed {
    /// A segment that holds none of its `groups`, each of which comes with the size of its slot.
    pub fn new(groups: impl Iterator<Item = (Entity, usize)>, stages: Vec<Range<usize>>) -> Self {
        let member =
            |(group, bytes)| Member { group, bytes: bytes as u64, threshold: 0, is_held: false };
        let mut members: Vec<_> = groups.map(member).collect();
        let mut order: Vec<_> = (0..members.len()).map(|index| (f64::INFINITY, index)).collect();
        for (number, stage) in stages.iter().enumerate() {
            for index in stage.clone() {
                order[index].0 = tie_break(number, index - stage.start, stage.len());
            }
        }
        order.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut total = 0;
        for (_, index) in order {
            total += members[index].bytes;
            members[index].threshold = total;
        }
        Self {
            leases: vec![None; members.len()],
            spent: Vec::with_capacity(members.len()),
            members,
            stages,
            is_whole: false,
            is_settled: false,
            pinned_bytes: 0,
            window_bytes: 0,
        }
    }

    /// Pins what fits in `capacity` bytes, and gives up the slots of all else.
    pub fn resize(&mut self, capacity: usize, model: &Footprint, transfers: &mut Transfers) {
        self.pinned_bytes = model.pinned(capacity) as u64;
        self.window_bytes = capacity.min(2 * model.least_fixed) as u64;
        (self.is_whole, self.is_settled) = (false, false);
        for index in 0..self.members.len() {
            if self.members[index].is_held && !self.is_pinned(index) {
                transfers.push_back(Transfer::release(self.evict(index)));
            }
        }
    }

    /// Marks the pinned members as held, for a caller that is about to read them: `all`, or only those in stages.
    pub(super) fn hold_pinned(&mut self, all: bool) -> &[Member] {
        let count = if all { self.members.len() } else { self.staged() };
        (0..count).for_each(|index| self.members[index].is_held = self.is_pinned(index));
        &self.members
    }

    /// Marks the next pinned member outside the stages as held, and returns it.
    pub(super) fn hold_next(&mut self) -> Option<Entity> {
        let mut others = self.staged()..self.members.len();
        let index = others.find(|&index| self.is_pinned(index) && !self.members[index].is_held)?;
        self.members[index].is_held = true;
        Some(self.group(index))
    }

    /// Leases the members outside the stages whose reads have completed. A slice that cannot be read stays on flash.
    pub(super) fn lease_landed(&mut self, reader: &mut Reader) -> Result {
        for index in self.staged()..self.members.len() {
            if self.members[index].is_held
                && self.leases[index].is_none()
                && !reader.transfers.awaits_slot_of(self.group(index))
                && let Weights::Ready(slot, _) = reader.weights(self.group(index))?
            {
                self.leases[index] = Some(slot.lease());
            }
        }
        Ok(())
    }

    pub fn group(&self, index: usize) -> Entity {
        self.members[index].group
    }

    /// Waits for a `stage`, with the reads of what follows it under way. The inner error is a read's.
    pub fn await_stage(&mut self, stage: usize, reader: &mut Reader) -> Result<Result<(), Error>> {
        let slices = self.stages[stage].clone();
        if self.is_whole || slices.is_empty() {
            return Ok(Ok(()));
        }
        self.move_window(slices.start, reader.transfers);
        reader.start(&[])?;
        self.lease(slices, stage.saturating_sub(1), reader)
    }

    /// Queues the reads for a window that begins with member `start`, into the slots of those that
    /// have left it.
    fn move_window(&mut self, start: usize, transfers: &mut Transfers) {
        let staged = self.staged();
        let in_turn = |turn: usize| (start + turn) % staged;
        let (mut left, mut turns) = (self.window_bytes, 0..staged);
        let end = turns.find(|&turn| {
            let index = in_turn(turn);
            let is_resident = self.is_pinned(index) && self.leases[index].is_some();
            let bytes = if is_resident { 0 } else { self.members[index].bytes };
            left.checked_sub(bytes).map(|rest| left = rest).is_none()
        });
        let end = end.unwrap_or(staged);

        self.spent.clear();
        for index in (end..staged).map(in_turn) {
            if self.members[index].is_held && !self.is_pinned(index) {
                self.spent.push(index);
            }
        }
        let first_read = transfers.len();
        for index in (0..end).map(in_turn) {
            let Member { group, bytes, is_held: false, .. } = self.members[index] else { continue };
            let donor = self.spent.iter().position(|&spent| self.members[spent].bytes == bytes);
            let donor = donor.map(|at| self.spent.swap_remove(at)).map(|spent| self.evict(spent));
            transfers.push_back(Transfer::read(donor, group, Urgency::Prefetch));
            self.members[index].is_held = true;
        }
        // New slots take the memory of those that fit no member, so these go first.
        while let Some(spent) = self.spent.pop() {
            transfers.insert(first_read, Transfer::release(self.evict(spent)));
        }
    }

    fn lease(
        &mut self,
        members: Range<usize>,
        layer: usize,
        reader: &mut Reader,
    ) -> Result<Result<(), Error>> {
        for (member, lease) in self.members[members.clone()].iter().zip(&mut self.leases[members]) {
            if lease.is_none() && member.is_held {
                match reader.wait_for(member.group, layer)? {
                    Ok(landed) => *lease = Some(landed),
                    Err(error) => return Ok(Err(error)),
                }
            }
        }
        Ok(Ok(()))
    }

    /// Leases the members that are held, and waits for any that are still being read.
    pub(super) fn lease_held(&mut self, reader: &mut Reader) -> Result<Result<(), Error>> {
        self.lease(0..self.members.len(), 0, reader)
    }

    /// Reads every member that is pinned and not yet in memory, and waits for them.
    fn read_pinned(&mut self, reader: &mut Reader) -> Result<Result<(), Error>> {
        for index in 0..self.members.len() {
            if self.is_pinned(index) && !std::mem::replace(&mut self.members[index].is_held, true) {
                reader.transfers.push_back(Transfer::read(
                    None,
                    self.group(index),
                    Urgency::Prefetch,
                ));
            }
        }
        let outcome = self.lease_held(reader)?;
        self.is_settled = outcome.is_ok();
        Ok(outcome)
    }

    fn evict(&mut self, index: usize) -> Entity {
        (self.members[index].is_held, self.leases[index]) = (false, None);
        self.group(index)
    }

    fn is_pinned(&self, index: usize) -> bool {
        self.members[index].threshold <= self.pinned_bytes
    }

    /// How many members are in a stage.
    fn staged(&self) -> usize {
        self.stages.last().map_or(0, |stage| stage.end)
    }

    fn has_all_stages(&self) -> bool {
        (0..self.staged()).all(|index| self.is_pinned(index) && self.leases[index].is_some())
    }
}

/// The notice for a `plan` that cannot pin all the fixed weights.
pub(crate) fn streaming_notice(plan: &Plan) -> String {
    format!(
        "when memory runs short, some of the weights that every token needs are read from flash for each \
         token, which is slow: a budget of {} would keep them all in memory",
        plan.pinning_budget
    )
}

/// Gives the main model's fixed segment its share of this step, and a draft model's all that it wants.
pub(super) fn resize(
    split: Res<Split>,
    (plan, throttle, notices): (Res<CurrentPlan>, Res<Throttle>, Res<Notices>),
    ids: Res<Models>,
    mut models: Query<(Entity, &Model, &mut Transfers)>,
    mut segments: Query<(&mut Segment, &mut Fixed)>,
    mut filling: ResMut<Filling>,
) -> Result {
    for (entity, model, mut transfers) in &mut models {
        let capacity = match (throttle.suspended, entity == ids.main) {
            (true, _) => 0,
            (_, true) => split.fixed,
            _ => model.footprint.whole(),
        };
        let (mut segment, mut fixed) = segments.get_mut(model.fixed)?;
        if segment.capacity != capacity as u64 {
            fixed.resize(capacity, &model.footprint, &mut transfers);
            filling.0 |= capacity > model.footprint.fixed;
            (segment.capacity, segment.used) = (capacity as u64, capacity as u64);
            if (1..model.footprint.fixed).contains(&capacity) {
                notices.say(streaming_notice(&plan.0));
            }
        }
    }
    Ok(())
}

/// Notes when the stages are all in memory. A draft model is read at once, since it cannot stream.
pub(super) fn settle(
    batch: Res<Batch>,
    fault: Res<Fault>,
    ids: Res<Models>,
    models: Query<&Model>,
    mut segments: Query<&mut Fixed>,
    mut io: Io,
) -> Result {
    let (mut fixed, is_draft) =
        (segments.get_mut(models.get(batch.model)?.fixed)?, batch.model != ids.main);
    if is_draft && !fixed.is_settled && !batch.runs.is_empty() {
        let outcome = fixed.read_pinned(&mut io.of(batch.model)?)?;
        outcome.unwrap_or_else(|error| fault.raise(error));
    }
    fixed.is_whole = fixed.is_whole || fixed.has_all_stages();
    Ok(())
}

/// Waits for the first layer's fixed weights.
pub(crate) fn await_first_layer(batch: Res<Batch>, reads: FixedReads) -> Result {
    reads.await_layer(&batch, batch.layer)
}

/// Waits for the next layer's, so that a failed read ends the step before anything is computed from it.
pub(super) fn await_next_layer(batch: Res<Batch>, reads: FixedReads) -> Result {
    reads.await_layer(&batch, batch.layer + 1)
}

/// Brings the stages of the step's model into its fixed segment.
#[derive(SystemParam)]
pub(crate) struct FixedReads<'w, 's> {
    pub models: Query<'w, 's, &'static Model>,
    pub segments: Query<'w, 's, &'static mut Fixed>,
    pub io: Io<'w, 's>,
    pub fault: Res<'w, Fault>,
}

impl FixedReads<'_, '_> {
    /// Waits for a `stage` of `model`. Returns false if the step has failed, now or earlier.
    pub fn wait(&mut self, model: Entity, stage: usize) -> Result<bool> {
        let mut fixed = self.segments.get_mut(self.models.get(model)?.fixed)?;
        if !self.fault.is_raised()
            && let Err(error) = fixed.await_stage(stage, &mut self.io.of(model)?)?
        {
            self.fault.raise(error);
        }
        Ok(!self.fault.is_raised())
    }

    fn await_layer(mut self, batch: &Batch, layer: usize) -> Result {
        if layer < self.models.get(batch.model)?.layers.len() {
            self.wait(batch.model, 1 + layer)?;
        }
        Ok(())
    }
}
