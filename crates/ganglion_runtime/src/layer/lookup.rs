//! Lookup: sorting the needed clusters by where they are.

use bevy_ecs::prelude::*;

use crate::Counters;
use crate::world::{
    Awaited, Dense, NeuronCluster, Residency, Routes, Sparse, Standing, Step, XpuQueue,
};

/// Puts hot clusters on the dense queue and streamed ones on the sparse queue, and awaits the rest.
pub(crate) fn look_up(
    step: Step,
    routes: Res<Routes>,
    mut clusters: Query<(&NeuronCluster, &mut Residency)>,
    mut counters: Query<&mut Counters>,
    mut dense: Single<&mut XpuQueue, With<Dense>>,
    mut sparse: Single<&mut XpuQueue, (With<Sparse>, Without<Dense>)>,
    mut awaited: ResMut<Awaited>,
) -> Result {
    awaited.0.clear();
    let counters = &mut *counters.get_mut(step.batch.model)?;
    for (expert, members) in step.layer()?.experts.iter().enumerate() {
        for &cluster in members.iter().filter(|_| !routes.of(expert).is_empty()) {
            let (&NeuronCluster { shape, .. }, mut residency) = clusters.get_mut(cluster)?;
            let guessed =
                residency.standing_mut().is_some_and(|standing| *standing == Standing::Ahead);
            let hit = residency.slot().is_some() && !guessed;
            match &*residency {
                Residency::Hot(slot) => dense.push(shape, slot),
                Residency::Streamed(slot, _) if hit => sparse.push(shape, slot),
                _ => awaited.0.push(cluster),
            }
            if let Some(standing) = residency.standing_mut() {
                *standing = if hit { Standing::Used } else { Standing::Awaited };
            }
            counters.lookups += 1;
            counters.hits += u64::from(hit);
            counters.useful_prefetches += u64::from(guessed);
            counters.weight_bytes += shape.extent.len;
        }
    }
    Ok(())
}
