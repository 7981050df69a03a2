//! Reading single neurons: which bytes go together, and where they end up.
//!
//! A direct read takes whole blocks, and bundles lie back to back. So a read lands in a staging
//! slot, and the rows that were wanted are copied to the neuron's home in the cold segment.

use std::{collections::VecDeque, io, ops::Range};

use bevy_ecs::prelude::*;
use ganglion_flash::{ALIGN, Arena, Slot};
use ganglion_model::{Bundle, BundleRow};
use ganglion_plan::{Bytes, NeuronFootprint, STAGING_SLOTS, TRANSIT_SLOTS};

use super::{Cold, Located};
use crate::Reading;

const ROWS: [BundleRow; 3] = [BundleRow::Gate, BundleRow::Up, BundleRow::Down];

/// One read: the same rows of some neighbouring misses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    misses: Range<usize>,
    /// Indices of [`ROWS`]. The header goes with the gate.
    rows: Range<usize>,
}

/// The slots that pass between the reader and the cold segment. Neurons' reads land in them.
#[derive(Default, Resource)]
pub(crate) struct Staging {
    pub free: Vec<Slot>,
    pub landed: VecDeque<(Span, Slot, io::Result<()>)>,
    pub in_flight: usize,
    /// The slots that clusters have given up in this step with their weights intact, if there is a
    /// cold segment to want them.
    pub given_up: Option<Vec<(Entity, Slot)>>,
}

impl Staging {
    pub fn new(arena: &Arena, footprint: NeuronFootprint) -> io::Result<Self> {
        let slots = (0..STAGING_SLOTS).map(|_| arena.slot(footprint.staging_slot()));
        let free = slots.collect::<Option<_>>().ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self {
            free,
            landed: VecDeque::with_capacity(STAGING_SLOTS),
            in_flight: 0,
            given_up: Some(Vec::new()),
        })
    }
}

pub(super) struct Miss {
    /// Its place is its home: a slot of the cold segment's, or else one in transit once it is read.
    pub at: Located,
    /// Where its bundle starts in the pack.
    pub offset: u64,
    reading: Reading,
    /// How many of its rows have landed.
    rows: u8,
}

impl Miss {
    pub fn is_kept(&self) -> bool {
        self.at.place as usize >= TRANSIT_SLOTS
    }
}

/// What has become of a miss, now that a read has landed.
pub(super) enum Progress {
    /// Other reads of it are under way.
    Partial,
    /// It has its gate, and no more is read unless that is open.
    Gate,
    Whole,
}

/// The current layer's missing neurons, in the order of the pack.
#[derive(Resource)]
pub(super) struct NeuronReads {
    pub misses: Vec<Miss>,
    /// How many neurons were not in memory, with those whose clusters are read whole.
    pub missed: u64,
    /// How many have had their first read.
    started: usize,
    /// Later reads of those, which go first.
    sequels: VecDeque<Span>,
    /// Those that have landed whole, and have yet to be computed.
    pub ready: Vec<Located>,
    /// How many have been computed, or shut out by their gate.
    finished: usize,
    free_transit: Vec<u32>,
    /// The most bytes in one read.
    longest: usize,
}

impl NeuronReads {
    pub fn new(footprint: NeuronFootprint, longest: Bytes) -> Self {
        Self {
            misses: Vec::with_capacity(footprint.widest_layer),
            missed: 0,
            started: 0,
            sequels: VecDeque::with_capacity(2 * STAGING_SLOTS),
            ready: Vec::with_capacity(footprint.widest_layer),
            finished: 0,
            free_transit: Vec::with_capacity(TRANSIT_SLOTS),
            longest: longest.to_usize().min(footprint.staging_slot() - 2 * ALIGN),
        }
    }

    pub fn restart(&mut self) {
        self.misses.clear();
        self.sequels.clear();
        self.ready.clear();
        self.free_transit.clear();
        self.free_transit.extend(0..TRANSIT_SLOTS as u32);
        (self.missed, self.started, self.finished) = (0, 0, 0);
    }

    pub fn push(&mut self, at: Located, offset: u64, reading: Reading) {
        self.misses.push(Miss { at, offset, reading, rows: 0 });
    }

    /// Gives the misses slots in the cold segment, as far as it has them.
    pub fn find_homes(&mut self, cold: &mut Cold) -> io::Result<()> {
        for miss in &mut self.misses {
            let Some(slot) = cold.claim()? else { break };
            miss.at.place = slot as u32;
        }
        Ok(())
    }

    pub fn longest(&self) -> usize {
        self.longest
    }

    pub fn is_done(&self) -> bool {
        self.finished == self.misses.len()
    }

    /// The next read, if there is one and it has somewhere to go. Neighbours join it while they are
    /// no more than `gap` bytes apart.
    pub fn next(&mut self, bundle: Bundle, gap: usize) -> Option<Span> {
        if let Some(span) = self.sequels.pop_front() {
            return Some(span);
        }
        let first = self.started;
        let &Miss { offset: start, reading, .. } = self.misses.get(first)?;
        let mut end = start;
        for miss in &mut self.misses[first..] {
            let joins = reading == Reading::Bundles
                && miss.reading == reading
                && miss.offset - end <= gap as u64
                && (miss.offset - start) as usize + bundle.bytes() <= self.longest;
            if self.started > first && !joins {
                break;
            }
            if !miss.is_kept() {
                let Some(slot) = self.free_transit.pop() else { break };
                miss.at.place = slot;
            }
            (end, self.started) = (miss.offset + bundle.bytes() as u64, self.started + 1);
        }
        let misses = Some(first..self.started).filter(|misses| !misses.is_empty())?;
        let of = |rows| Span { misses: misses.clone(), rows };
        if reading == Reading::Rows {
            self.sequels.extend([of(1..2), of(2..3)]);
        }
        Some(of(if matches!(reading, Reading::GateFirst | Reading::Rows) { 0..1 } else { 0..3 }))
    }

    /// The offset and the length of a read in the pack.
    pub fn extent(&self, Span { misses, rows }: &Span, bundle: Bundle) -> (u64, usize) {
        let (first, last) = (self.misses[misses.start].offset, self.misses[misses.end - 1].offset);
        let bytes = bytes_of(rows, bundle);
        (first + bytes.start as u64, (last - first) as usize + bytes.len())
    }

    /// The expert of a read's first neuron.
    pub fn expert_of(&self, span: &Span) -> usize {
        self.misses[span.misses.start].at.expert as usize
    }

    /// Copies what a read brought for each of its misses to its home, and tells `landed` of each.
    pub fn unpack<E>(
        &mut self,
        Span { misses, rows }: Span,
        (bytes, bundle): (&[u8], Bundle),
        cold: &mut Cold,
        mut landed: impl FnMut(&mut Self, &mut Cold, usize, Progress) -> Result<(), E>,
    ) -> Result<(), E> {
        let (start, part) = (self.misses[misses.start].offset, bytes_of(&rows, bundle));
        for index in misses {
            let miss = &mut self.misses[index];
            let from = &bytes[(miss.offset - start) as usize..][..part.len()];
            cold.bundle_mut(miss.at.place as usize)[part.clone()].copy_from_slice(from);
            miss.rows += rows.len() as u8;
            let progress = match (usize::from(miss.rows), miss.reading) {
                (3, _) => Progress::Whole,
                (_, Reading::GateFirst) => Progress::Gate,
                _ => Progress::Partial,
            };
            landed(self, cold, index, progress)?;
        }
        Ok(())
    }

    /// Asks for the up and down rows of a miss whose gate is open.
    pub fn read_rest(&mut self, miss: usize) {
        self.sequels.push_back(Span { misses: miss..miss + 1, rows: 1..3 });
    }

    /// Records that the layer has no more use for the miss `at` this place.
    pub fn finish(&mut self, at: Located) {
        self.finished += 1;
        self.free_transit.extend(Some(at.place).filter(|&slot| (slot as usize) < TRANSIT_SLOTS));
    }
}

/// The part of a bundle that holds these of its [`ROWS`].
fn bytes_of(rows: &Range<usize>, bundle: Bundle) -> Range<usize> {
    let start = if rows.start == 0 { 0 } else { bundle.range(ROWS[rows.start]).start };
    start..bundle.range(ROWS[rows.end - 1]).end
}

/// Whether the first `rows` rows of a bundle match their checksums.
pub(super) fn is_intact(bundle: Bundle, bytes: &[u8], rows: usize) -> bool {
    ROWS[..rows].iter().all(|&row| bundle.is_intact(bytes, row))
}
