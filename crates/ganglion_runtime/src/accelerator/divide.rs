//! Divide: which of a layer's resident blocks the accelerator computes.

use bevy_ecs::prelude::*;
use ganglion_model::{Cluster, ClusterLayout};
use ganglion_trace::ClusterUse;

use super::{
    Accelerator, Lane,
    balance::{Balance, Offer, Rule},
    rates::QueueRates,
    sessions::{Member, Sessions},
    shipment::{Part, TaskWeights},
};
use crate::{
    Counters, Placement, Split,
    cache::{ClusterMap, Place, Residency},
    executor::Streaming,
    neurons::Masks,
    world::{Batch, FlashExtent, Routes, Settings, Step, Tracer},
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
    settings: Res<Settings>,
    (streaming, tracer): (Res<Streaming>, Res<Tracer>),
    (sessions, masks): (Res<Sessions>, Res<Masks>),
    mut models: Query<(&ClusterMap, &mut Counters)>,
    mut clusters: Query<(&FlashExtent, &Placement, &mut Residency)>,
    mut routes: ResMut<Routes>,
    mut queues: QueueRates,
    mut accelerator: ResMut<Accelerator>,
    mut balance: ResMut<Balance>,
    mut shares: Local<Vec<([u64; 2], bool)>>,
) -> Result {
    let (layer, balance) = (step.layer_id().0, &mut *balance);
    (balance.rows, balance.work, balance.relieved) = (0, [0; 4], 0);
    if step.batch.model != settings.model {
        return Ok(());
    }

    // For each cluster: its work on each of the CPU's queues, and whether it may leave them.
    let (map, mut counters) = models.get_mut(settings.model)?;
    shares.clear();
    balance.barred.clear();
    for &cluster in map.0[layer].experts.iter().flatten() {
        let (extent, &placement, residency) = clusters.get(cluster)?;
        let (work, may_leave) =
            (work_of(&extent.shape, &routes, &masks), placement == Placement::Dense);
        let is_hit = !streaming.0 || may_leave && residency.place == Place::Hot;
        balance.work[if is_hit { Lane::Dense } else { Lane::Sparse } as usize] += work;
        balance.barred.extend((!may_leave && work > 0).then_some(extent.shape.extent.offset));
        shares.push((if is_hit { [work, 0] } else { [0, work] }, may_leave && work > 0));
    }
    if accelerator.driver().is_none() || !sessions.is_working() {
        return Ok(());
    }

    let (rows, blocks) = (step.live_rows(step.layer_id())?.count(), sessions.of(layer));
    let is_offered = |member: &&Member| shares[member.index].1;
    balance.rows = rows;
    balance.offers.clear();
    for (index, block) in blocks.iter().enumerate() {
        let members = block.members.iter().filter(is_offered);
        let cpu = [0, 1].map(|queue| members.clone().map(|it| shares[it.index].0[queue]).sum());
        let offer = Offer { index, cpu, own: (rows * block.neurons) as u64, taken: false };
        balance.offers.extend(Some(offer).filter(|offer| offer.needed() > 0));
    }
    let start = settings.plan.tactics.split(step.batch.rows()).dense;
    let rule = accelerator.options.share.map_or(Rule::Measured { start }, Rule::Fixed);
    let is_settled = balance.settle(Lane::Resident, rule, queues.rates(rows));
    if let offered @ 1.. = balance.offers.iter().map(Offer::needed).sum::<u64>() {
        queues.lead(rows).record(balance.relieved as f32 / offered as f32 - start);
    }

    let shipment = accelerator.shipment.as_mut().ok_or("a shipment was never collected")?;
    routes.accelerated.resize(shares.len(), false);
    for &Offer { index, taken, .. } in &balance.offers {
        let block = &blocks[index];
        // A probe is no reason to evict a cluster, or to read it ahead.
        for member in block.members.iter().filter(|_| is_settled) {
            let (_, &placement, mut residency) = clusters.get_mut(member.entity)?;
            residency.lent = taken && placement == Placement::Dense;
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
        shipment.add(TaskWeights::Resident(block.graph), block.neurons, parts);
        for &Member { index, shape, .. } in members {
            routes.accelerated[index] = true;
            (counters.lookups, counters.hits) = (counters.lookups + 1, counters.hits + 1);
            counters.weight_bytes +=
                if shape.layout == ClusterLayout::Panels { shape.extent.len } else { 0 };
            tracer.0.cluster_use(layer, index, ClusterUse::Hit);
        }
    }
    Ok(())
}

/// Tells the policy that sizes the segments how the accelerator has been doing at this batch size.
pub(super) fn lean(
    batch: Res<Batch>,
    sessions: Res<Sessions>,
    mut queues: QueueRates,
    mut split: ResMut<Split>,
) {
    split.dense_lead = if sessions.is_working() { queues.lead(batch.rows()).held } else { 0.0 };
}
