//! A recorder's storage, and how its capacity is divided.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use crate::buffer::Buffer;
use crate::grid::Grid;
use crate::lanes::{OverlapLanes, Threads};
use crate::record::{Event, MAX_INDICES, ReadId, Record};
use crate::sites::{Kind, Site, Sites};
use crate::summary::{OpenStep, Phase, Steps, Summary, Token};

pub(crate) struct Log {
    epoch: Instant,
    buffer: Buffer,
    pub sites: Sites,
    pub threads: Threads,
    pub queues: OverlapLanes,
    pub flash: OverlapLanes,
    /// The number of records dropped because the table of threads or of sites was full.
    dropped_table_full: AtomicU64,
    is_prefill: AtomicBool,
    /// `None` inside if there was no room for it.
    grid: OnceLock<Option<Grid>>,
    grid_bytes: usize,
    /// Left unallocated, for an export to work in.
    pub export_bytes: usize,
    /// Locked once per step or token, never for a span.
    summary: Mutex<Summary>,
}

impl Log {
    pub fn new(capacity: usize) -> Self {
        // The handle's two reference counts are padded to this type's alignment.
        let room = &mut capacity.saturating_sub(size_of::<Self>() + align_of::<Self>());
        let (whole, table) = (*room, *room / 16);
        let mut share = |part: usize, most: usize| {
            *room -= (whole / part).min(most);
            (whole / part).min(most)
        };
        let summary = Summary::new(share(8, 1 << 20), share(32, 16 << 10)).into();
        let (grid_bytes, export_bytes) = (share(8, 1 << 19), share(8, 1 << 20));
        Self {
            sites: Sites::new(room, table),
            threads: Threads::new(room, table),
            queues: OverlapLanes::new(room, table / 4, 64),
            flash: OverlapLanes::new(room, table, MAX_INDICES),
            buffer: Buffer::new(*room),
            dropped_table_full: 0.into(),
            is_prefill: false.into(),
            grid: OnceLock::new(),
            grid_bytes,
            export_bytes,
            summary,
            epoch: Instant::now(),
        }
    }

    pub fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    pub fn phase(&self) -> Phase {
        if self.is_prefill.load(Relaxed) { Phase::Prefill } else { Phase::Decode }
    }

    pub fn set_grid(&self, layers: usize, clusters: usize) {
        self.grid.get_or_init(|| Grid::new(layers, clusters, self.grid_bytes));
    }

    #[inline]
    pub fn grid(&self) -> Option<&Grid> {
        self.grid.get()?.as_ref()
    }

    /// How often clusters were needed in `phase`, in the order of [`ClusterUse`](crate::ClusterUse).
    pub fn cluster_uses(&self, phase: Phase) -> [u64; 3] {
        self.grid().map_or([0; 3], |grid| grid.total(0..grid.layers, phase))
    }

    /// Gives `record` a lane and a cell, which is returned, or counts it as dropped.
    pub fn push(&self, site: &Site, record: Record) -> Option<usize> {
        self.push_interned(self.sites.intern(site), record)
    }

    pub fn push_interned(&self, site: Option<usize>, record: Record) -> Option<usize> {
        let Record { start, end, .. } = record;
        let site = site.and_then(|index| Some((index, self.sites.get(index)?.kind)));
        if let Some((index, Kind::Stall)) = site {
            self.sites.add_stall(index, self.phase(), end - start);
        }
        let (Some((index, kind)), Some((thread, writer))) = (site, self.threads.current()) else {
            self.dropped_table_full.fetch_add(1, Relaxed);
            return None;
        };
        if matches!(kind, Kind::Work | Kind::Stall | Kind::Queue(_)) {
            writer.latest.store(end, Relaxed);
        }
        let lane = match kind {
            Kind::Queue(queue) => self.queues.place(queue, start, end),
            Kind::Flash => self.flash.place("flash", start, end),
            _ => Some(thread),
        };
        let cell = lane.and_then(|lane| self.buffer.push(writer, index, Record { lane, ..record }));
        if cell.is_none() {
            writer.dropped.fetch_add(1, Relaxed);
        }
        cell
    }

    /// A step is recorded when the next begins, after all its spans. So any step in the buffer is complete.
    pub fn step(&self, phase: Phase, rows: usize) {
        let mut summary = self.summary();
        if let Some(step) = summary.step {
            let Event { site, record } = self.closed(step);
            self.push(site, record);
            summary.steps[step.phase as usize].add(step, record.end);
        }
        // Reserve room for the first decoded tokens, however long the first prompt is.
        if !summary.has_decoded {
            summary.has_decoded = phase == Phase::Decode;
            match phase {
                Phase::Prefill => self.buffer.hold_back(),
                Phase::Decode => summary.prefill_cut = self.buffer.release(),
            }
        }
        self.is_prefill.store(phase == Phase::Prefill, Relaxed);
        summary.step = Some(OpenStep { phase, rows, start: self.now() });
    }

    /// A step ends with its last span, since the engine may then sit idle.
    fn closed(&self, OpenStep { phase, rows, start }: OpenStep) -> Event<'static> {
        const fn site(phase: Phase) -> Site {
            Site { kind: Kind::Step(phase), name: phase.name(), keys: ["rows", "", ""] }
        }
        static SITES: [Site; 2] = [site(Phase::Prefill), site(Phase::Decode)];
        let end = self.threads.writers().map(|it| it.latest.load(Relaxed)).fold(start, u64::max);
        let values = [rows.try_into().unwrap_or(u32::MAX), 0, 0];
        Event {
            site: &SITES[phase as usize],
            record: Record { start, end, values, ..Record::default() },
        }
    }

    pub fn summary(&self) -> MutexGuard<'_, Summary> {
        self.summary.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Every event that was kept, in no particular order.
    pub fn events(&self) -> impl Iterator<Item = Event<'_>> {
        let open = self.summary().step.filter(|_| self.buffer.full_since().is_none());
        let cells = (0..self.buffer.claimed()).filter_map(|cell| self.event(cell));
        cells.chain(open.map(|step| self.closed(step)))
    }

    pub fn read(&self, id: ReadId) -> Option<Event<'_>> {
        self.event(id.cell()?).filter(|event| event.site.kind == Kind::Flash)
    }

    fn event(&self, cell: usize) -> Option<Event<'_>> {
        let (record, site) = self.buffer.get(cell)?;
        Some(Event { site: self.sites.get(site)?, record })
    }

    pub fn steps(&self, phase: Phase) -> Steps {
        let summary = self.summary();
        let mut steps = summary.steps[phase as usize];
        if let Some(step) = summary.step.filter(|step| step.phase == phase) {
            steps.add(step, self.closed(step).record.end);
        }
        steps
    }

    /// The lock is taken for each token, so that a slow export does not hold the engine up.
    pub fn tokens(&self) -> impl Iterator<Item = (Token, String)> {
        let len = self.summary().tokens.len();
        (0..len).map(|index| {
            let summary = self.summary();
            (summary.tokens[index], summary.text(index).into())
        })
    }

    pub fn dropped(&self) -> u64 {
        let dropped = self.threads.writers().map(|writer| writer.dropped.load(Relaxed));
        dropped.sum::<u64>() + self.dropped_table_full.load(Relaxed)
    }

    /// A message for each kind of data that was dropped, with the time at which dropping began.
    pub fn losses(&self) -> Vec<(u64, String)> {
        let (summary, dropped, full) = (self.summary(), self.dropped(), self.buffer.full_since());
        let last_token = summary.tokens.last().map_or(0, |token| token.at);
        let late_tokens = summary.dropped_tokens;
        let losses = [
            summary.prefill_cut.map(|at| (at, "the rest of the first prefill is dropped".into())),
            (dropped > 0).then(|| {
                let at = full.or(summary.prefill_cut).unwrap_or(0);
                (at, format!("trace buffer full: {dropped} records dropped"))
            }),
            (late_tokens > 0)
                .then(|| (last_token, format!("the last {late_tokens} tokens are dropped"))),
            summary.is_text_cut.then(|| (last_token, "the end of the text is dropped".into())),
        ];
        losses.into_iter().flatten().collect()
    }
}
