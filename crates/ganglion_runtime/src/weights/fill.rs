//! Filling the cache in the background.
//!
//! The index starts full, but the slots start unread. So the first token waits only for the weights that it
//! needs, and hits and misses still do not depend on timing. The rest is read a little at a time while the
//! device is idle: between the steps of a reply, and while there is no request.
//!
//! Faulting in new memory can take longer than the read that fills it. So a step that produces logits takes a
//! limited amount of new memory, and then reuses the slots of clusters that it has already computed.

use std::collections::VecDeque;

use bevy_ecs::prelude::*;
use ganglion_flash::Slot;

use super::{Fixed, Io, Model, Models, Reader, Urgency, Weights};

/// The part of a model's cache that has no slots yet.
#[derive(Default)]
pub(super) struct Unfilled {
    /// The groups that have been [`Weights::Unread`], with the most wanted last.
    groups: Vec<Entity>,
    /// How much new memory a step that gives logits may take.
    most_new_bytes: usize,
    /// How much more new memory this step may take.
    allowance: usize,
    /// The groups that have been given some in this step, oldest first, with the size of each slot.
    given: VecDeque<(Entity, usize)>,
}

impl Unfilled {
    /// The most that its lists take for each cluster.
    pub const CLUSTER_BYTES: usize = size_of::<([Entity; 2], (Entity, usize))>();

    /// For `groups`, of which the most wanted is first.
    pub fn new(mut groups: Vec<Entity>, most_new_bytes: usize) -> Self {
        groups.reverse();
        Self { given: VecDeque::with_capacity(groups.len()), groups, most_new_bytes, allowance: 0 }
    }

    /// Starts a step. One without `logits` is followed by another chunk of its prompt, which would
    /// have to read again whatever was not kept.
    pub fn begin_step(&mut self, logits: bool) {
        self.allowance = if logits { self.most_new_bytes } else { usize::MAX };
        self.given.clear();
    }
}

/// Whether anything may be left to read.
#[derive(Resource)]
pub(crate) struct Filling(pub bool);

/// How much the background fill may delay the engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Its reads should complete before the next step's reads start.
    BetweenSteps,
    /// It keeps the device busy, and waits for a read.
    Idle,
}

/// Starts reading the next few clusters, and after those the next slices of a table that is held.
pub(crate) fn fill(
    In(pace): In<Pace>,
    ids: Res<Models>,
    models: Query<&Model>,
    mut segments: Query<&mut Fixed>,
    mut filling: ResMut<Filling>,
    mut io: Io,
) -> Result {
    let (mut reader, depth) = (io.of(ids.main)?, if pace == Pace::Idle { 8 } else { 2 });
    let mut fixed = segments.get_mut(models.get(ids.main)?.fixed)?;
    reader.poll()?;
    reader.start(&[])?;
    while reader.transfers.is_empty()
        && reader.queue.flash.in_flight() < depth.min(reader.queue.flash.depth())
    {
        let Some(group) = reader.next_unread()?.or_else(|| fixed.hold_next()) else { break };
        reader.read(group, None, Urgency::Prefetch)?;
    }
    reader.start(&[])?;
    let is_reading = reader.queue.flash.in_flight() > 0 || reader.next_unread()?.is_some();
    // Between steps, what has landed may be a prefetch that no token will need.
    if pace == Pace::Idle || !is_reading {
        while reader.lay_out_oldest()? {}
    }
    if pace == Pace::Idle {
        reader.wait()?;
    }
    fixed.lease_landed(&mut reader)?;
    filling.0 = is_reading;
    Ok(())
}

impl Reader<'_, '_, '_> {
    /// The most wanted of the groups that have never been read.
    pub(super) fn next_unread(&mut self) -> Result<Option<Entity>> {
        while let Some(&group) = self.queue.unfilled.groups.last() {
            if matches!(self.weights(group)?, Weights::Unread) {
                return Ok(Some(group));
            }
            self.queue.unfilled.groups.pop();
        }
        Ok(None)
    }

    /// A used slot for `group`, once the step has exhausted its allowance of new memory. The cluster that
    /// loses the slot stays in the index as unread, and is read again later.
    pub(super) fn recycle(&mut self, group: Entity, awaited: &[Entity]) -> Result<Option<Slot>> {
        let (bytes, unfilled) = (self.groups.get(group)?.0.slot_bytes, &mut self.queue.unfilled);
        unfilled.allowance = unfilled.allowance.saturating_sub(bytes);
        let mut slot = None;
        if unfilled.allowance == 0
            && let Some(oldest) = unfilled.given.iter().position(|&(_, size)| size == bytes)
            && let Some((donor, _)) = unfilled.given.remove(oldest)
            && !awaited.contains(&donor)
            && matches!(self.weights(donor)?, Weights::Ready(slot, _) if !slot.is_leased())
        {
            slot = self.take_slot(donor)?;
            *self.weights(donor)? = Weights::Unread;
            self.queue.unfilled.groups.push(donor);
        }
        self.queue.unfilled.given.push_back((group, bytes));
        Ok(slot)
    }
}
