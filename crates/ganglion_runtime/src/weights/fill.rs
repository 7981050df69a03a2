//! Filling the cache in the background.
//!
//! The index starts full, and the slots do not. So the first token waits only for the weights that it
//! needs, and yet hits and misses owe nothing to timing. The rest is read a little at a time, when the
//! device has nothing else to do: between the steps of a reply, and while there is no request.

use bevy_ecs::prelude::*;

use super::{Fixed, Io, Model, Models, Reader, Urgency, Weights};

/// Whether anything may be left to read.
#[derive(Resource)]
pub(crate) struct Filling(pub bool);

/// How much the fill may hold the engine up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Its reads should be over by the time that the next step's start.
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
        while let Some(&group) = self.queue.unread.last() {
            if matches!(self.weights(group)?, Weights::Unread) {
                return Ok(Some(group));
            }
            self.queue.unread.pop();
        }
        Ok(None)
    }
}
