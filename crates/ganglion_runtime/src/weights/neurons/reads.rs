//! Reading single neurons: which bytes go together, and where they end up.
//!
//! Direct I/O reads whole blocks, and bundles are packed without padding. So a read goes into a staging slot,
//! and the wanted rows are copied to the neuron's place in the cold segment.

use std::{collections::VecDeque, ops::Range};

use bevy_ecs::prelude::*;
use ganglion_flash::{ALIGN, Arena, Slot};
use ganglion_model::{Bundle, BundleRow, Extent};
use ganglion_plan::{Bytes, NeuronFootprint, STAGING_SLOTS};

use super::{ColdSlots, Located, Neuron, ReadTimes, Reading};
use crate::{
    compute::Allocator,
    error::Error,
    executor::Pool,
    weights::{
        Reader,
        io::{NeuronRows, Target},
    },
};

const ROWS: [BundleRow; 3] = [BundleRow::Gate, BundleRow::Up, BundleRow::Down];

/// The most neurons in one read.
const MAX_MERGED: usize = 16;

pub(crate) struct Miss {
    pub neuron: Neuron,
    /// Its slot in the cold segment, or else a place in transit once its read has started.
    pub at: Located,
    /// Where its bundle starts in the pack.
    pub offset: u64,
    /// How many of its rows have landed.
    rows: u8,
}

/// A miss's state after a read has completed. The discriminant is the number of rows to verify.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    /// Other reads of it are under way.
    Partial = 0,
    /// Its gate row has been read. The rest is read only if the gate is nonzero.
    Gate = 1,
    Whole = 3,
}

/// What one read has brought of one miss.
pub(crate) struct Piece {
    pub miss: usize,
    pub progress: Progress,
    /// Whether it has been unpacked, and has matched its checksums.
    pub is_intact: bool,
    place: u32,
    /// A staging slot, and an offset in that.
    source: (usize, usize),
    /// Its part of the bundle.
    bytes: Range<usize>,
}

/// The current layer's neurons that are read one by one, in the order of the pack.
#[derive(Component)]
pub(crate) struct NeuronReads {
    pub misses: Vec<Miss>,
    /// How many have had their first read.
    started: usize,
    /// Later reads of those, which go first.
    follow_ups: VecDeque<NeuronRows>,
    /// What has landed. It lies in idle staging slots, so no read may start until this is empty.
    pub pieces: Vec<Piece>,
    /// Those that have landed whole, and have yet to be computed.
    pub ready: Vec<Located>,
    /// How many have been computed, or skipped because their gate was zero.
    finished: usize,
    free_transit: Vec<u32>,
    /// The slots that no read is using.
    staging: Vec<Slot>,
    /// The most bytes in one read.
    longest: usize,
}

impl NeuronReads {
    pub(super) fn declare(
        alloc: &mut Allocator,
        arena: &Arena,
        footprint: NeuronFootprint,
        longest: Bytes,
    ) -> Self {
        let slot = |alloc: &mut Allocator| alloc.slot(arena, footprint.staging_slot());
        Self {
            misses: alloc.list(footprint.widest_layer),
            started: 0,
            follow_ups: alloc.list(2 * STAGING_SLOTS).into(),
            pieces: alloc.list(MAX_MERGED * STAGING_SLOTS),
            ready: alloc.list(footprint.widest_layer),
            finished: 0,
            free_transit: alloc.list(ColdSlots::TRANSIT.len()),
            staging: alloc.repeat(STAGING_SLOTS, slot).into_iter().flatten().collect(),
            longest: longest.to_usize().min(footprint.staging_slot() - 2 * ALIGN),
        }
    }

    pub fn restart(&mut self) {
        self.misses.clear();
        self.follow_ups.clear();
        self.ready.clear();
        self.free_transit.clear();
        self.free_transit.extend(ColdSlots::TRANSIT);
        (self.started, self.finished) = (0, 0);
    }

    /// Adds a `neuron` whose bundle is at `offset` in the pack.
    pub fn push(&mut self, neuron: Neuron, offset: u64) {
        self.misses.push(Miss { neuron, at: neuron.at, offset, rows: 0 });
    }

    pub fn is_done(&self) -> bool {
        self.finished == self.misses.len()
    }

    pub fn is_reading(&self) -> bool {
        self.staging.len() < STAGING_SLOTS
    }

    /// Submits as many reads as there are staging slots and places in the device's queue for.
    pub fn start(
        &mut self,
        reader: &mut Reader,
        times: &ReadTimes,
        bundle: Bundle,
        layer: usize,
    ) -> Result {
        let mut gap = None;
        while !reader.queue.idle.is_empty() && !self.staging.is_empty() {
            let gap = *gap.get_or_insert_with(|| times.widest_gap(bundle.bytes(), self.longest));
            let Some((rows, slot)) =
                self.next(bundle, gap).and_then(|it| Some((it, self.staging.pop()?)))
            else {
                break;
            };
            let [first, last] =
                [rows.neurons.start, rows.neurons.end - 1].map(|it| self.misses[it].offset);
            let part = bytes_of(&rows.rows, bundle);
            let extent =
                Extent { offset: first + part.start as u64, len: last - first + part.len() as u64 };
            reader.submit(Target::Neurons { rows, layer }, extent, slot)?;
        }
        reader.queue.flash.flush();
        Ok(())
    }

    /// The next read, if there is one and it has somewhere to go. Neighbours join it while they are
    /// no more than `gap` bytes apart.
    fn next(&mut self, bundle: Bundle, gap: usize) -> Option<NeuronRows> {
        if let Some(rows) = self.follow_ups.pop_front() {
            return Some(rows);
        }
        let first = self.started;
        let &Miss { offset: start, neuron: Neuron { reading, .. }, .. } = self.misses.get(first)?;
        let mut end = start;
        for miss in self.misses[first..].iter_mut().take(MAX_MERGED) {
            let joins = reading == Reading::Bundles
                && miss.neuron.reading == reading
                && miss.offset - end <= gap as u64
                && (miss.offset - start) as usize + bundle.bytes() <= self.longest;
            if self.started > first && !joins {
                break;
            }
            if miss.neuron.slot().is_none() {
                let Some(place) = self.free_transit.pop() else { break };
                miss.at.place = place;
            }
            (end, self.started) = (miss.offset + bundle.bytes() as u64, self.started + 1);
        }
        let neurons = Some(first..self.started).filter(|neurons| !neurons.is_empty())?;
        let of = |rows| NeuronRows { neurons: neurons.clone(), rows };
        if reading == Reading::Rows {
            self.follow_ups.extend([of(1..2), of(2..3)]);
        }
        Some(of(if matches!(reading, Reading::GateFirst | Reading::Rows) { 0..1 } else { 0..3 }))
    }

    /// Takes the `slot` of a read that is over, and lists a piece for each of its neurons, unless
    /// the read has failed or the neuron has no memory. `fail` is told of those.
    pub fn land(
        &mut self,
        (NeuronRows { neurons, rows }, slot, outcome): (NeuronRows, Slot, Result<(), Error>),
        bundle: Bundle,
        slots: &mut ColdSlots,
        fail: impl Fn(Located, Error),
    ) {
        let start = self.misses[neurons.start].offset;
        for (index, miss) in neurons.clone().zip(&mut self.misses[neurons]) {
            if let Err(error) = outcome.clone().and_then(|()| slots.bundle_mut(miss.at.place)) {
                fail(miss.at, error);
                continue;
            }
            miss.rows += rows.len() as u8;
            self.pieces.push(Piece {
                miss: index,
                progress: match (miss.rows, miss.neuron.reading) {
                    (3, _) => Progress::Whole,
                    (_, Reading::GateFirst) => Progress::Gate,
                    _ => Progress::Partial,
                },
                is_intact: false,
                place: miss.at.place,
                source: (self.staging.len(), (miss.offset - start) as usize),
                bytes: bytes_of(&rows, bundle),
            });
        }
        self.staging.push(slot);
    }

    /// Copies the [`pieces`](Self::pieces) to their places and checks them, on all threads.
    pub fn unpack(&mut self, bundle: Bundle, slots: &mut ColdSlots, pool: &Pool) {
        // The piece that completes a bundle checks it, and so comes after the others.
        self.pieces.sort_unstable_by_key(|piece| (piece.place, piece.progress));
        let unpack = |piece: &mut Piece, to: &mut [u8]| {
            let from = &self.staging[piece.source.0].bytes()[piece.source.1..];
            to[piece.bytes.clone()].copy_from_slice(&from[..piece.bytes.len()]);
            piece.is_intact = is_intact(bundle, to, piece.progress as usize);
        };
        slots.write_each(pool, &mut self.pieces, |piece| piece.place, unpack);
    }

    /// Asks for the up and down rows of a miss whose gate is open.
    pub fn read_rest(&mut self, miss: usize) {
        self.follow_ups.push_back(NeuronRows { neurons: miss..miss + 1, rows: 1..3 });
    }

    /// Records that the layer has no more use for the miss `at` this place.
    pub fn finish(&mut self, at: Located) {
        self.finished += 1;
        self.free_transit.extend(Some(at.place).filter(|place| ColdSlots::TRANSIT.contains(place)));
    }
}

/// The part of a bundle that holds these of its [`ROWS`].
fn bytes_of(rows: &Range<usize>, bundle: Bundle) -> Range<usize> {
    let start = if rows.start == 0 { 0 } else { bundle.range(ROWS[rows.start]).start };
    start..bundle.range(ROWS[rows.end - 1]).end
}

/// Whether the first `rows` rows of a bundle match their checksums.
pub(crate) fn is_intact(bundle: Bundle, bytes: &[u8], rows: usize) -> bool {
    ROWS[..rows].iter().all(|&row| bundle.is_intact(bytes, row))
}
