//! Dividing a layer's work so that the CPU and the accelerator finish together.

use std::time::{Duration, Instant};

use bevy_ecs::{prelude::*, system::SystemParam};

use super::{Accelerator, WorkKind};
use crate::{
    compute::BAND_ROWS,
    queues::{
        XpuQueue,
        rates::{BySize, Lead, Rate},
    },
    step::Batch,
};

const DENSE: usize = WorkKind::Dense as usize;
const SPARSE: usize = WorkKind::Sparse as usize;

/// The current layer's work, in pairs of a row and a neuron.
#[derive(Default, Component)]
pub(super) struct Balance {
    /// How many rows go through the layer. It is zero if the accelerator has no part in it.
    pub rows: usize,
    /// What each kind of work has.
    pub work: [u64; 4],
    /// How much of what is needed has left the CPU.
    pub relieved: u64,
    pub offers: Vec<Offer>,
    /// The file offsets of the needed clusters that a policy has placed on the sparse queue.
    pub barred: Vec<u64>,
    /// When the layer's work was launched.
    pub launched: Option<Instant>,
    /// What each kind of work took.
    pub times: [Duration; 4],
    /// The accelerator's actual share of the resident work, minus the share that the plan expected.
    pub leads: BySize<Lead>,
}

/// The rates of both processors.
#[derive(SystemParam)]
pub(super) struct QueueRates<'w, 's> {
    cpu: Single<'w, 's, &'static mut XpuQueue, Without<Accelerator>>,
    npu: Single<'w, 's, &'static mut XpuQueue, With<Accelerator>>,
}

impl QueueRates<'_, '_> {
    /// Counts some `time` as the accelerator's work.
    pub fn add_busy(&self, time: Duration) {
        self.npu.add_busy(time);
    }

    /// That of each [`WorkKind`], for a batch of this many `rows`.
    pub fn rates(&mut self, rows: usize) -> [&mut Rate; 4] {
        let ([dense, sparse], [resident, streamed]) = (&mut self.cpu.rates, &mut self.npu.rates);
        [dense, sparse, resident, streamed].map(|rates| rates.of(rows))
    }
}

/// Work that the accelerator could take, as a whole.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offer {
    /// The caller's name for it.
    pub index: usize,
    /// Its amount of work on the CPU's dense queue, and on its sparse queue.
    pub cpu: [u64; 2],
    /// Its amount of work on the accelerator.
    pub own: u64,
    pub taken: bool,
}

impl Offer {
    pub fn needed(&self) -> u64 {
        self.cpu[DENSE] + self.cpu[SPARSE]
    }
}

#[derive(Clone, Copy)]
pub(super) enum Rule {
    /// This share of the offers, and nothing else.
    Fixed(f32),
    /// By the rates, or this share until they are known.
    Measured { start: f32 },
}

impl Balance {
    /// Whether clusters may be streamed to the accelerator, which is only worthwhile with many rows.
    pub fn may_stream(&self, batch: &Batch) -> bool {
        !batch.is_decode && self.rows > BAND_ROWS
    }

    /// Gives some of the offers to the accelerator's `kind`. Returns false if that is not how the
    /// rule would have it, since some kind of work is being probed.
    pub fn settle(&mut self, kind: WorkKind, rule: Rule, mut rates: [&mut Rate; 4]) -> bool {
        let costs = rates.each_ref().map(|rate| rate.cost);
        let is_known = |of: usize| costs[of].is_some() || self.work[of] == 0 && of != kind as usize;
        match rule {
            Rule::Measured { .. } if (0..4).all(is_known) => {
                self.take_by_time(kind, costs.map(Option::unwrap_or_default));
            }
            Rule::Fixed(share) | Rule::Measured { start: share } => self.take_share(kind, share),
        }
        matches!(rule, Rule::Fixed(_)) || !self.probe(kind, &mut rates)
    }

    fn take_share(&mut self, kind: WorkKind, share: f32) {
        let all: u64 = self.offers.iter().map(Offer::needed).sum();
        let mut left = all as f64 * f64::from(share);
        for index in 0..self.offers.len() {
            let needed = self.offers[index].needed() as f64;
            if needed / 2.0 <= left {
                left -= needed;
                self.flip(index, kind);
            }
        }
    }

    /// Accepts each offer that makes the layer finish sooner, most profitable first.
    fn take_by_time(&mut self, kind: WorkKind, mut costs: [f64; 4]) {
        // The sparse queue only seems the quicker when its time was hidden behind the dense one's.
        costs[SPARSE] = costs[SPARSE].max(costs[DENSE]);
        // A cluster that can be streamed has landed, so taking it spares the CPU no wait.
        let spared = match kind {
            WorkKind::Streamed if costs[DENSE] > 0.0 => [costs[DENSE]; 2],
            _ => [costs[DENSE], costs[SPARSE]],
        };
        let saving = |offer: &Offer| [DENSE, SPARSE].map(|of| offer.cpu[of] as f64 * spared[of]);
        let saving = |offer: &Offer| saving(offer).iter().sum::<f64>();
        let bargain = |offer: &Offer| saving(offer) / offer.own as f64;
        self.offers
            .sort_unstable_by(|a, b| bargain(b).total_cmp(&bargain(a)).then(a.index.cmp(&b.index)));

        let time = |kind: WorkKind| self.work[kind as usize] as f64 * costs[kind as usize];
        let mut cpu = time(WorkKind::Dense) + time(WorkKind::Sparse);
        let mut npu = time(WorkKind::Resident) + time(WorkKind::Streamed);
        for index in 0..self.offers.len() {
            let offer = self.offers[index];
            let later = npu + offer.own as f64 * costs[kind as usize];
            if later < cpu {
                (cpu, npu) = (cpu - saving(&offer), later);
                self.flip(index, kind);
            }
        }
    }

    /// Moves one offer to a kind of work whose rate has not been measured for too long. Returns whether it did.
    fn probe(&mut self, kind: WorkKind, rates: &mut [&mut Rate; 4]) -> bool {
        let (work, mut probed) = (self.work, false);
        // The CPU is never left idle for the sake of streaming.
        let cpu = [DENSE, SPARSE].into_iter().filter(|_| kind == WorkKind::Resident);
        for of in cpu.chain([kind as usize]) {
            let candidate = match of {
                DENSE | SPARSE => self.offers.iter().rposition(|it| it.taken && it.cpu[of] > 0),
                _ => self.offers.iter().position(|it| !it.taken),
            };
            if work[of] > 0 {
                rates[of].win();
            } else if let Some(index) = candidate.filter(|_| !probed && rates[of].lose()) {
                self.flip(index, kind);
                probed = true;
            }
        }
        probed
    }

    /// Moves an offer from the CPU to `kind`, or back.
    fn flip(&mut self, index: usize, kind: WorkKind) {
        let offer = &mut self.offers[index];
        offer.taken = !offer.taken;
        let sign = if offer.taken { 1 } else { -1 };
        let shift = |total: &mut u64, by: u64, sign: i64| {
            *total = total.saturating_add_signed(sign * by as i64);
        };
        shift(&mut self.work[DENSE], offer.cpu[DENSE], -sign);
        shift(&mut self.work[SPARSE], offer.cpu[SPARSE], -sign);
        shift(&mut self.work[kind as usize], offer.own, sign);
        shift(&mut self.relieved, offer.needed(), sign);
    }
}
