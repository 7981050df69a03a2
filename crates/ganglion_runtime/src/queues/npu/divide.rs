//! Divide: which of a layer's resident blocks the accelerator computes.

use bevy_ecs::prelude::*;
use ganglion_model::{Cluster, ClusterLayout};
use ganglion_trace::ClusterUse;

use super::{
    Accelerator, WorkKind,
    balance::{Balance, Offer, QueueRates, Rule},
    sessions::{Member, Sessions},
    submission::{Part, TaskWeights},
};
use crate::{
    executor::Streaming,
    step::{Batch, Bypass, CurrentPlan, Masks, Routes, Tracer},
    usage::Counters,
    weights::{ClusterCache, ClusterMap, ClusterTensors, Place, Placement, Residency, Split, Step},
};

/// How many pairs of a row and one of a cluster's neurons the current layer needs.
pub(super) fn work_of(cluster: &Cluster, routes: &Routes, masks: &Masks) -> u64 {
    let routes = routes.of(cluster.expert);
    match cluster.layout {
        ClusterLayout::Panels => (routes.len() * cluster.neurons) as u64,
        _ => masks.pairs(routes, cluster.neuron_range()) as u64,
    }
}

/// Offers each block to the accelerator, and takes the clusters of those that it wins away from the
/// cache and the CPU's queues. One that a policy has placed on the sparse queue stays the CPU's.
pub(super) fn divide(
    step: Step,
    plan: Res<CurrentPlan>,
    (streaming, tracer): (Res<Streaming>, Res<Tracer>),
    (sessions, masks): (Single<&Sessions>, Res<Masks>),
    mut models: Query<(&ClusterMap, &mut Counters), With<ClusterCache>>,
    mut clusters: Query<(&ClusterTensors, &Placement, &mut Residency)>,
    mut routes: ResMut<Routes>,
    mut queues: QueueRates,
    mut accelerator: Single<&mut Accelerator>,
    mut balance: Single<&mut Balance>,
    mut shares: Local<Vec<([u64; 2], bool)>>,
) -> Result {
    let (layer, balance) = (step.batch.layer, &mut **balance);
    (balance.rows, balance.work, balance.relieved) = (0, [0; 4], 0);
    let Ok((map, mut counters)) = models.get_mut(step.batch.model) else { return Ok(()) };

    // For each cluster: its work on each of the CPU's queues, and whether it may leave them.
    shares.clear();
    balance.barred.clear();
    for &cluster in &map.0[layer].clusters {
        let (ClusterTensors(shape), &placement, residency) = clusters.get(cluster)?;
        let (work, may_leave) = (work_of(shape, &routes, &masks), placement == Placement::Dense);
        let is_hit = !streaming.0 || may_leave && residency.place == Place::Hot;
        balance.work[if is_hit { WorkKind::Dense } else { WorkKind::Sparse } as usize] += work;
        balance.barred.extend((!may_leave && work > 0).then_some(shape.extent.offset));
        shares.push((if is_hit { [work, 0] } else { [0, work] }, may_leave && work > 0));
    }
    if accelerator.driver().is_none() || !sessions.is_working() {
        return Ok(());
    }

    let (rows, blocks) = (step.live_rows(step.batch.layer)?.count(), sessions.of(layer));
    let is_offered = |member: &&Member| shares[member.index].1;
    balance.rows = rows;
    balance.offers.clear();
    for (index, block) in blocks.iter().enumerate() {
        let members = block.members.iter().filter(is_offered);
        let cpu = [0, 1].map(|queue| members.clone().map(|it| shares[it.index].0[queue]).sum());
        let offer = Offer { index, cpu, own: (rows * block.neurons) as u64, taken: false };
        balance.offers.extend(Some(offer).filter(|offer| offer.needed() > 0));
    }
    let start = plan.0.tuning.split(step.batch.rows()).dense;
    let rule = accelerator.options.share.map_or(Rule::Measured { start }, Rule::Fixed);
    let is_settled = balance.settle(WorkKind::Resident, rule, queues.rates(rows));
    if let offered @ 1.. = balance.offers.iter().map(Offer::needed).sum::<u64>() {
        balance.leads.of(rows).record(balance.relieved as f32 / offered as f32 - start);
    }

    let submission = accelerator.submission.as_mut().ok_or("a submission was never collected")?;
    for &Offer { index, taken, .. } in &balance.offers {
        let block = &blocks[index];
        // A probe is no reason to evict a cluster, or to read it ahead.
        for member in block.members.iter().filter(|_| is_settled) {
            let (_, &placement, mut residency) = clusters.get_mut(member.entity)?;
            residency.accelerated = taken && placement == Placement::Dense;
        }
        if !taken {
            continue;
        }
        let members = block.members.iter().filter(is_offered);
        let parts = members.clone().map(|&Member { shape, column, .. }| Part {
            column,
            neurons: shape.neuron_range(),
            routes: routes.of(shape.expert),
        });
        submission.add(TaskWeights::Resident(block.graph), block.neurons, parts);
        for &Member { index, shape, .. } in members {
            routes.set_bypass(index, Bypass::Accelerated);
            (counters.lookups, counters.hits) = (counters.lookups + 1, counters.hits + 1);
            counters.weight_bytes +=
                if shape.layout == ClusterLayout::Panels { shape.extent.len } else { 0 };
            tracer.0.cluster_use(layer, index, ClusterUse::Hit);
        }
    }
    Ok(())
}

/// Tells the policy that sizes the segments how the accelerator has been doing at this batch size.
pub(super) fn report_lead(
    batch: Res<Batch>,
    sessions: Single<&Sessions>,
    mut balance: Single<&mut Balance>,
    mut split: ResMut<Split>,
) {
    split.dense_lead =
        if sessions.is_working() { balance.leads.of(batch.rows()).held } else { 0.0 };
}
