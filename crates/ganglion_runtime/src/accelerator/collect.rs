//! Collect: taking the accelerator's outputs in, and learning from how long each lane took.

use std::{
    mem,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bevy_ecs::prelude::*;
use ganglion_npu::Error;
use ganglion_trace::stall;

use super::{Accelerator, Lane, Timing, balance::Balance, rates::QueueRates, shipment::Cargo};
use crate::{
    Counters,
    world::{Awaited, BAND_ROWS, Batch, Compute, Dense, Sums, XpuQueue},
};

/// Waits for the accelerator once the CPU has nothing left to do, and adds its outputs to the sums.
/// If it has failed, the step is abandoned.
pub(super) fn collect(
    compute: Res<Compute>,
    sums: Res<Sums>,
    mut dense: Single<&mut XpuQueue, With<Dense>>,
    mut accelerator: ResMut<Accelerator>,
    mut balance: ResMut<Balance>,
    mut awaited: ResMut<Awaited>,
    mut batch: ResMut<Batch>,
) -> Result {
    let cpu = balance.launched.take().map(|launched| launched.elapsed()).unwrap_or_default();
    let hits = dense.busy.as_mut().map(mem::take).unwrap_or_default();
    balance.times = [hits, cpu.saturating_sub(hits), Duration::ZERO, Duration::ZERO];
    let (Some(driver), None) = (&accelerator.driver, &accelerator.shipment) else { return Ok(()) };

    let returned = driver.poll().or_else(|| {
        let _stall = stall!(compute.recorder, "accelerator");
        compute.pool.stall(|| driver.wait())
    });
    let (mut shipment, outcome) = returned.ok_or("the accelerator's thread has ended")?;
    awaited.is_lending = false;
    shipment.cargo.parts.clear();
    balance.times[Lane::Resident as usize..].copy_from_slice(&mem::take(&mut shipment.times));
    if let Err(cause) = outcome.and_then(|()| add(&shipment.cargo, &compute, &sums)) {
        accelerator.status().fail(&cause);
        batch.runs.clear();
    }
    accelerator.shipment = Some(shipment);
    Ok(())
}

fn add(cargo: &Cargo, compute: &Compute, sums: &Sums) -> Result<(), String> {
    let (outputs, is_finite) =
        (cargo.outputs.rows(cargo.rows, cargo.hidden), AtomicBool::new(true));
    let bands = (0..).step_by(BAND_ROWS).zip(outputs.chunks(BAND_ROWS * cargo.hidden));
    compute.pool.for_each(bands, |(first, band)| {
        for (row, terms) in (first..).zip(band.chunks(cargo.hidden)) {
            is_finite.fetch_and(sums.add(compute.kernels, row, terms, 1.0), Relaxed);
        }
    });
    if is_finite.into_inner() { Ok(()) } else { Err(Error::NotFinite.to_string()) }
}

/// Brings each lane's rate up to date.
pub(super) fn learn(
    batch: Res<Batch>,
    accelerator: Res<Accelerator>,
    balance: Res<Balance>,
    mut queues: QueueRates,
    mut counters: Query<&mut Counters>,
) -> Result {
    let &Balance { rows, work, times, relieved, .. } = &*balance;
    if batch.runs.is_empty() {
        return Ok(());
    }
    let left = work[Lane::Dense as usize] + work[Lane::Sparse as usize];
    accelerator.status().count(relieved, left + relieved);
    counters.get_mut(batch.model)?.neurons_accelerated += relieved;

    for (lane, rate) in Lane::ALL.into_iter().zip(queues.rates(rows)) {
        let timing = Timing { lane, rows, work: work[lane as usize], time: times[lane as usize] };
        // Hits whose slots reads were waiting for are computed as arrivals.
        let was_idle = timing.work == 0 || lane == Lane::Dense && timing.time.is_zero();
        if rows > 0 && !was_idle {
            let clock = accelerator.options.clock.as_ref();
            rate.record(timing.work, clock.map_or(timing.time, |clock| clock(timing)));
        }
    }
    Ok(())
}
