//! Launch: starting the accelerator's work, before the CPU's queues start.

use std::{iter, time::Instant};

use bevy_ecs::prelude::*;
use ganglion_model::Cluster;
use ganglion_plan::JOB_ROWS;

use super::{
    Accelerator, WorkKind,
    balance::{Balance, Offer, QueueRates, Rule},
    divide::work_of,
    submission::{Part, TaskWeights},
};
use crate::{
    executor::spin_lock,
    queues::{Awaited, DenseWork, Work},
    step::{Batch, Mask, Masks, Normed, Routes},
    weights::{ClusterTensors, Io, Step, Weights},
};

/// In a prefill, offers the accelerator the clusters that are in memory: hits and completed prefetches.
/// Clusters that are still being read go to the CPU, which has spare time whenever flash is the bottleneck.
pub(super) fn offer_streamed(
    batch: Res<Batch>,
    (routes, masks): (Res<Routes>, Res<Masks>),
    clusters: Query<&ClusterTensors>,
    cpu: Single<(&mut DenseWork, &mut Awaited)>,
    npu: Single<(&mut Accelerator, &mut Balance)>,
    mut queues: QueueRates,
    mut io: Io,
) -> Result {
    let ((dense, mut awaited), (mut accelerator, mut balance)) =
        (cpu.into_inner(), npu.into_inner());
    if !balance.may_stream(&batch) {
        return Ok(());
    }
    let (mut reader, dense) = (io.of(batch.model)?, &mut dense.into_inner().work.clusters);
    reader.poll()?;
    let (hits, Balance { offers, barred, .. }) = (dense.len(), &mut *balance);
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
    offers.extend((0..).zip(&*dense).filter_map(|(at, it)| offer(at, &it.shape)));
    for (index, &cluster) in (hits..).zip(&awaited.clusters) {
        if matches!(reader.weights(cluster)?, Weights::Ready(..))
            && !reader.transfers.awaits_slot_of(cluster)
        {
            offers.extend(offer(index, &clusters.get(cluster)?.0));
        }
    }
    let rule = accelerator.options.share.map_or(Rule::Measured { start: 0.0 }, Rule::Fixed);
    let rates = queues.rates(balance.rows);
    balance.settle(WorkKind::Streamed, rule, rates);

    balance.offers.sort_unstable_by_key(|offer| offer.index);
    let submission = accelerator.submission.as_mut().ok_or("a submission was never collected")?;
    for offer in balance.offers.iter().rev().filter(|offer| offer.taken) {
        let work = match offer.index.checked_sub(hits).map(|index| awaited.clusters.remove(index)) {
            Some(cluster) => Work::new(clusters.get(cluster)?.0, reader.weights(cluster)?),
            None => Some(dense.remove(offer.index)),
        };
        let work @ Work { shape, .. } = work.ok_or("an offered cluster has not landed")?;
        let part =
            Part { column: 0, neurons: shape.neuron_range(), routes: routes.of(shape.expert) };
        submission.add(TaskWeights::Streamed(work), shape.neurons, iter::once(part));
    }
    Ok(())
}

/// Copies what the accelerator's work needs of the world, and hands it to the driver.
pub(super) fn launch(
    step: Step,
    (normed, routes, masks): (Res<Normed>, Res<Routes>, Res<Masks>),
    mut accelerator: Single<&mut Accelerator>,
    mut balance: Single<&mut Balance>,
) -> Result {
    let Accelerator { driver, submission, pending, recorder, .. } = &mut **accelerator;
    if let Some(driver) = driver
        && let Some(mut submission) =
            submission.take_if(|submission| !spin_lock(&submission.tasks).is_empty())
    {
        let (layer, payload) = (step.layer()?, &mut submission.payload);
        let (rows, hidden) = (step.batch.rows(), step.model()?.architecture.hidden);
        (payload.rows, payload.hidden) = (rows, hidden);
        payload.inputs.rows_mut(rows, hidden).copy_from_slice(normed.0.values.rows(rows, hidden));
        payload.route_rows.clone_from(&routes.rows);
        payload.route_weights.clone_from(&routes.weights);
        payload.masks.clear();
        if layer.predictor.is_some() {
            payload.masks.extend(masks.words(Mask::Predicted, 0..routes.rows.len()));
        }
        (submission.layer, submission.activation) =
            (step.batch.layer, Some(layer.spec.ffn.activation));
        let (tasks, recorder) = (submission.tasks.clone(), recorder.clone());
        // Streamed weights' graphs are compiled when they are first met.
        let streams =
            spin_lock(&tasks).iter().any(|it| matches!(it.weights, TaskWeights::Streamed(_)));
        let call = driver.start(move |backend| {
            let outcome = submission.compute(backend, &recorder);
            (submission, outcome)
        });
        *pending = Some((call, tasks, if streams { super::driver::COMPILING } else { 1 }));
    }
    balance.launched = Some(Instant::now());
    Ok(())
}
