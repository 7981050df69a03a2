//! Collect: taking the accelerator's outputs in, and learning from how long each kind of work took.

use std::{
    mem,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bevy_ecs::prelude::*;
use ganglion_npu::Error;
use ganglion_trace::stall;

use super::{
    Accelerator, Timing, WorkKind,
    balance::{Balance, QueueRates},
    submission::Payload,
};
use crate::{
    compute::{BAND_ROWS, Compute},
    queues::BusyTime,
    step::{Batch, Sums},
    usage::Counters,
    weights::Placement,
};

/// Waits for the accelerator once the CPU has nothing left to do, and adds its outputs to the sums.
/// If it has failed, the step is abandoned.
pub(super) fn collect(
    compute: Res<Compute>,
    sums: Res<Sums>,
    busy: Res<BusyTime>,
    mut busy_before: Local<Duration>,
    mut accelerator: Single<&mut Accelerator>,
    mut balance: Single<&mut Balance>,
    mut batch: ResMut<Batch>,
) -> Result {
    let cpu = balance.launched.take().map(|launched| launched.elapsed()).unwrap_or_default();
    let dense = busy.of(Placement::Dense);
    let hits = dense - mem::replace(&mut *busy_before, dense);
    balance.times = [hits, cpu.saturating_sub(hits), Duration::ZERO, Duration::ZERO];
    let (Some(driver), None) = (&accelerator.driver, &accelerator.submission) else {
        return Ok(());
    };

    let returned = driver.poll().or_else(|| {
        let _stall = stall!(compute.recorder, "accelerator");
        compute.pool.stall(|| driver.wait())
    });
    let (mut submission, outcome) = returned.ok_or("the accelerator's thread has ended")?;
    submission.payload.parts.clear();
    balance.times[WorkKind::Resident as usize..].copy_from_slice(&mem::take(&mut submission.times));
    if let Err(cause) = outcome.and_then(|()| add(&submission.payload, &compute, &sums)) {
        accelerator.status().fail(&cause);
        batch.runs.clear();
    }
    accelerator.submission = Some(submission);
    Ok(())
}

fn add(payload: &Payload, compute: &Compute, sums: &Sums) -> Result<(), String> {
    let (outputs, is_finite) =
        (payload.outputs.rows(payload.rows, payload.hidden), AtomicBool::new(true));
    let bands = (0..).step_by(BAND_ROWS).zip(outputs.chunks(BAND_ROWS * payload.hidden));
    compute.pool.for_each(bands, |(first, band)| {
        for (row, terms) in (first..).zip(band.chunks(payload.hidden)) {
            is_finite
                .fetch_and(sums.add(compute.kernels, (row, terms.len()), 0, terms, 1.0), Relaxed);
        }
    });
    if is_finite.into_inner() { Ok(()) } else { Err(Error::NotFinite.to_string()) }
}

/// Brings each kind of work's rate up to date.
pub(super) fn learn(
    batch: Res<Batch>,
    accelerator: Single<&Accelerator>,
    balance: Single<&Balance>,
    mut queues: QueueRates,
    mut counters: Query<&mut Counters>,
) -> Result {
    let &Balance { rows, work, times, relieved, .. } = *balance;
    if batch.runs.is_empty() {
        return Ok(());
    }
    let left = work[WorkKind::Dense as usize] + work[WorkKind::Sparse as usize];
    accelerator.status().count(relieved, left + relieved);
    counters.get_mut(batch.model)?.neurons_accelerated += relieved;

    queues.add_busy(times[WorkKind::Resident as usize] + times[WorkKind::Streamed as usize]);
    for (kind, rate) in WorkKind::ALL.into_iter().zip(queues.rates(rows)) {
        let timing = Timing { kind, rows, work: work[kind as usize], time: times[kind as usize] };
        // Hits whose slots reads were waiting for are computed as arrivals.
        let was_idle = timing.work == 0 || kind == WorkKind::Dense && timing.time.is_zero();
        if rows > 0 && !was_idle {
            let clock = accelerator.options.clock.as_ref();
            rate.record(timing.work, clock.map_or(timing.time, |clock| clock(timing)));
        }
    }
    Ok(())
}
