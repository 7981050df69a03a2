//! The rows of one run's timeline, and which spans go in each.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::figure::window;
use crate::log::Log;
use crate::record::Event;
use crate::sites::Kind;

const ROW: f64 = 20.0;
const GAP: f64 = 4.0;
/// However many reads are in flight at once, they share this height.
const MAX_FLASH_HEIGHT: f64 = 96.0;

/// In order from the top.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Row {
    Steps,
    Queue(&'static str),
    Thread(u16),
    Flash,
}

pub(crate) struct Run<'a> {
    pub(super) title: &'a str,
    pub(super) log: &'a Log,
    pub(super) bounds: Range<u64>,
    /// Outer spans come before those that they hold, which are drawn over them.
    pub(super) spans: Vec<Event<'a>>,
    /// From the top of the first row.
    pub(super) rows: BTreeMap<Row, Range<f64>>,
    /// The flash lanes that are in use here, in order.
    flash_lanes: Vec<u16>,
}

impl<'a> Run<'a> {
    pub fn new(title: &'a str, log: &'a Log, bounds: Range<u64>) -> Self {
        let mut spans = Vec::with_capacity(window::spans(log, &bounds).count());
        spans.extend(window::spans(log, &bounds));
        spans.sort_unstable_by_key(|it| (it.record.start, Reverse(it.record.end)));
        let reads = spans.iter().filter(|span| span.site.kind == Kind::Flash);
        let mut flash_lanes: Vec<_> = reads.map(|read| read.record.lane).collect();
        flash_lanes.sort_unstable();
        flash_lanes.dedup();

        let mut rows = BTreeMap::from([(Row::Flash, 0.0..0.0)]);
        rows.extend(spans.iter().map(|span| (row(span), 0.0..0.0)));
        let flash = (10.0 * flash_lanes.len() as f64).clamp(ROW, MAX_FLASH_HEIGHT);
        let mut top = 0.0;
        for (&row, place) in &mut rows {
            // Arrows need room to be seen.
            let (above, height) = if row == Row::Flash { (10.0, flash) } else { (0.0, ROW) };
            *place = top + above..top + above + height;
            top = place.end + GAP;
        }
        Self { title, log, bounds, spans, rows, flash_lanes }
    }

    pub(super) fn height(&self) -> f64 {
        self.rows[&Row::Flash].end
    }

    pub(super) fn length(&self) -> u64 {
        self.bounds.end - self.bounds.start
    }

    /// The top and bottom of a span, or `None` for a read on a lane that is not shown.
    pub(super) fn place(&self, span: &Event) -> Option<Range<f64>> {
        let place = self.rows.get(&row(span))?.clone();
        if span.site.kind != Kind::Flash {
            return Some(place);
        }
        let lane = self.flash_lanes.binary_search(&span.record.lane).ok()?;
        let height = (place.end - place.start) / self.flash_lanes.len().max(2) as f64;
        let top = place.start + lane as f64 * height;
        Some(top..top + height * 0.88)
    }

    pub(super) fn label(&self, row: Row) -> String {
        match row {
            Row::Steps => "step".into(),
            Row::Queue(queue) => format!("queue: {queue}"),
            Row::Thread(lane) => self.log.threads.names().nth(lane.into()).unwrap_or_default(),
            Row::Flash => "flash".into(),
        }
    }
}

fn row(span: &Event) -> Row {
    match span.site.kind {
        Kind::Step(_) | Kind::Counter => Row::Steps,
        Kind::Queue(queue) => Row::Queue(queue),
        Kind::Work | Kind::Stall => Row::Thread(span.record.lane),
        Kind::Flash => Row::Flash,
    }
}
