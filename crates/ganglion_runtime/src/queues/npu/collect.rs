//! Collect: adding the accelerator's outputs to the sums, and updating the measured rates.

use std::{mem, time::Duration};

use bevy_ecs::prelude::*;
use ganglion_npu::Error;
use ganglion_trace::stall;

use super::{
    Accelerator, Timing, WorkKind,
    balance::{Balance, QueueRates},
    submission::Payload,
};
use crate::{
    compute::Compute,
    executor::spin_lock,
    queues::BusyTime,
    step::{Batch, Sums},
    usage::Counters,
    weights::{ClusterMap, Io, Placement},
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
    (maps, mut io): (Query<&ClusterMap>, Io),
) -> Result {
    let cpu = balance.launched.take().map(|launched| launched.elapsed()).unwrap_or_default();
    let dense = busy.of(Placement::Dense);
    let hits = dense - mem::replace(&mut *busy_before, dense);
    balance.times = [hits, cpu.saturating_sub(hits), Duration::ZERO, Duration::ZERO];
    let Accelerator { driver: Some(driver), pending, submission, options, .. } = &mut **accelerator
    else {
        return Ok(());
    };
    let Some((call, tasks, patience)) = pending.take() else { return Ok(()) };

    let stall = (!call.is_over()).then(|| stall!(compute.recorder, "accelerator"));
    let returned = compute.pool.stall(|| driver.wait(call, patience));
    drop(stall);
    spin_lock(&tasks).clear();
    let outcome = returned.and_then(|(mut own, outcome)| {
        own.payload.parts.clear();
        balance.times[WorkKind::Resident as usize..].copy_from_slice(&mem::take(&mut own.times));
        let Payload { outputs, rows, hidden, .. } = &submission.insert(own).payload;
        let add = || {
            sums.add_rows(&compute, outputs.rows(*rows, *hidden), *hidden)
                .then_some(())
                .ok_or(Error::NotFinite)
        };
        outcome.and_then(|()| add()).map_err(|cause| cause.to_string())
    });
    if let Err(cause) = outcome {
        options.status.fail(&cause);
        batch.runs.clear();
    }
    if options.status.has_hung() {
        // A hung call may never release its lease on the cluster.
        let mut reader = io.of(batch.model)?;
        maps.get(batch.model)?.0[batch.layer]
            .clusters
            .iter()
            .try_for_each(|&it| reader.escape_leases(it))?;
    }
    Ok(())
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
