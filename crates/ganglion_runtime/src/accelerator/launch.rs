//! Launch: setting the accelerator off, before the CPU's queues start.

use std::{iter, time::Instant};

use bevy_ecs::prelude::*;
use ganglion_model::Cluster;
use ganglion_plan::JOB_ROWS;

use super::{
    Accelerator, Lane,
    balance::{Balance, Offer, Rule},
    divide::work_of,
    rates::{Npu, QueueRates},
    shipment::{Part, TaskWeights},
};
use crate::{
    cache::Transfers,
    neurons::Masks,
    world::{
        Awaited, Batch, Dense, FlashExtent, Normed, Reader, Routes, Step, Weights, Work, XpuQueue,
    },
};

/// Takes in the reads that landed during attention, so that they can be streamed.
pub(super) fn take_in(batch: Res<Batch>, balance: Res<Balance>, mut reader: Reader) -> Result {
    if balance.may_stream(&batch) { reader.poll().map(drop) } else { Ok(()) }
}

/// In a prefill, offers the accelerator the clusters that have reached memory: the hits, and those
/// that were read ahead. What is still on its way stays the CPU's, which has time to spare whenever
/// flash is the slower.
pub(super) fn lend_streamed(
    step: Step,
    (routes, masks): (Res<Routes>, Res<Masks>),
    (accelerator, transfers): (Res<Accelerator>, Res<Transfers>),
    mut clusters: Query<(&FlashExtent, &mut Weights)>,
    mut dense: Single<&mut XpuQueue, (With<Dense>, Without<Npu>)>,
    mut npu: Single<&mut XpuQueue, With<Npu>>,
    mut awaited: ResMut<Awaited>,
    mut queues: QueueRates,
    mut balance: ResMut<Balance>,
) -> Result {
    if !balance.may_stream(&step.batch) {
        return Ok(());
    }
    let (hits, Balance { offers, barred, .. }) = (dense.pending.len(), &mut *balance);
    let offer = |index, cluster: &Cluster| {
        let work = work_of(cluster, &routes, &masks);
        let cpu = if index < hits { [work, 0] } else { [0, work] };
        // Most of a job's time goes on its weights, however few its rows.
        let rows = routes.of(cluster.expert).len().next_multiple_of(JOB_ROWS);
        let own = (rows * cluster.neurons) as u64;
        let may_leave = work > 0 && !barred.contains(&cluster.extent.offset);
        may_leave.then_some(Offer { index, cpu, own, taken: false })
    };
    offers.clear();
    offers.extend((0..).zip(&dense.pending).filter_map(|(at, it)| offer(at, &it.shape)));
    for (index, &cluster) in (hits..).zip(&awaited.clusters) {
        if let (extent, Weights::Ready(..)) = clusters.get(cluster)?
            && !transfers.awaits_slot_of(cluster)
        {
            offers.extend(offer(index, &extent.shape));
        }
    }
    let rule = accelerator.options.share.map_or(Rule::Measured { start: 0.0 }, Rule::Fixed);
    let rates = queues.rates(balance.rows);
    balance.settle(Lane::Streamed, rule, rates);

    balance.offers.sort_unstable_by_key(|offer| offer.index);
    for offer in balance.offers.iter().rev().filter(|offer| offer.taken) {
        let Some(index) = offer.index.checked_sub(hits) else {
            npu.pending.push(dense.pending.remove(offer.index));
            continue;
        };
        let (extent, weights) = clusters.get_mut(awaited.clusters.remove(index))?;
        if let Weights::Ready(slot, read) = weights.into_inner() {
            npu.push(extent.shape, slot, read);
            awaited.is_lending = true;
        }
    }
    Ok(())
}

/// Copies what the accelerator's work needs of the world, and hands it to the driver.
pub(super) fn launch(
    step: Step,
    (normed, routes, masks): (Res<Normed>, Res<Routes>, Res<Masks>),
    mut npu: Single<&mut XpuQueue, With<Npu>>,
    mut accelerator: ResMut<Accelerator>,
    mut balance: ResMut<Balance>,
) -> Result {
    let Accelerator { driver, shipment, .. } = &mut *accelerator;
    let is_wanted = |tasks: usize| tasks + npu.pending.len() > 0;
    if let Some(driver) = driver
        && let Some(mut shipment) = shipment.take_if(|shipment| is_wanted(shipment.tasks.len()))
    {
        for Work { weights, shape, read } in npu.pending.drain(..) {
            let (neurons, routes) = (shape.neuron_range(), routes.of(shape.expert));
            let parts = iter::once(Part { column: 0, neurons, routes });
            shipment.add(TaskWeights::Streamed(shape, weights, read), shape.neurons, parts);
        }
        let (layer, cargo) = (step.layer()?, &mut shipment.cargo);
        let (rows, hidden) = (step.batch.rows(), step.model()?.architecture.hidden);
        (cargo.rows, cargo.hidden) = (rows, hidden);
        cargo.inputs.rows_mut(rows, hidden).copy_from_slice(normed.0.values.rows(rows, hidden));
        cargo.route_rows.clone_from(&routes.rows);
        cargo.route_weights.clone_from(&routes.weights);
        cargo.masks.clear();
        if layer.bundles.as_ref().is_some_and(|bundles| bundles.predictor.is_some()) {
            for [predicted, _] in (0..routes.rows.len()).map(|route| masks.of_route(route)) {
                cargo.masks.extend(predicted);
            }
        }
        (shipment.layer, shipment.activation) =
            (step.layer_id().0, Some(layer.spec.ffn.activation));
        driver.send(shipment);
    }
    balance.launched = Some(Instant::now());
    Ok(())
}
