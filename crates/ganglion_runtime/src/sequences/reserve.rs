//! Reserve: keeping to the budget.
//!
//! The KV cache, the activations and the weights share one pool. The weights get whatever the other two
//! leave, and are evicted before those allocate.

use std::{convert::identity, sync::Arc};

use bevy_ecs::prelude::*;
use ganglion_plan::{Shape, WeightShares};

use super::{Admitted, MemoryPool, MemoryPressure, draft::Drafting};
use crate::{
    compute::{Allocator, Compute, populate},
    error::Error,
    kv::KvCache,
    step::{
        Batch, CurrentPlan, Fault, Reserved, Throttle, Tracer, declare_activations,
        free_activations,
    },
    weights::{Model, Split},
};

/// Chooses the size of the activations, and leaves the weights the rest of the pool.
pub(crate) fn size_step(
    batch: Res<Batch>,
    pool: MemoryPool,
    throttle: Res<Throttle>,
    pressure: Res<MemoryPressure>,
    tracer: Res<Tracer>,
    admitted: Query<Has<Drafting>, With<Admitted>>,
    mut reserved: ResMut<Reserved>,
    mut split: ResMut<Split>,
) -> Result {
    // The activations stay as they are if they may soon be wanted again.
    let (now, needed) = (reserved.now, batch.shape().union(pool.plan.0.decode));
    let least = pool.plan.0.step_bytes(now) + pool.model()?.footprint.least_cache();
    let wanted = if batch.is_decode {
        now.rows == needed.rows
            && (now.outputs <= admitted.count() || admitted.iter().any(identity))
    } else {
        needed.rows > pool.plan.0.decode.rows
    };
    let keep = wanted && now.holds(needed) && least + batch.new_kv_bytes <= pool.free();
    reserved.next = match (throttle.suspended, keep) {
        (true, _) => Shape::default(),
        (_, true) => now,
        _ => needed,
    };

    let (footprint, activations) =
        (&pool.model()?.footprint, pool.plan.0.step_bytes(reserved.next));
    let left = pool.free().saturating_sub(batch.new_kv_bytes + activations);
    let (plan, limit) = (&pool.plan.0, pressure.weight_limit);
    let shares = if throttle.suspended {
        WeightShares::default()
    } else {
        plan.weight_shares(footprint, left, limit)
    };
    // By requests and not rows, so that neither a prompt nor a draft moves the segments.
    split.restart(shares.cache as u64, plan.tuning.split(admitted.count()).cold);
    split.fixed = shares.fixed;
    tracer.0.counter("cache bytes", shares.cache as f64);
    tracer.0.counter("KV cache bytes", (pool.kv_bytes() + batch.new_kv_bytes) as f64);
    tracer.0.counter("activation bytes", activations as f64);
    Ok(())
}

/// Allocates the activations that the weights have made room for, once the old ones are freed.
pub(crate) fn allocate_activations(world: &mut World) {
    let &Reserved { now, next } = world.resource();
    if now == next {
        return;
    }
    free_activations(world);
    let widths = &world.resource::<CurrentPlan>().0.widths;
    let allocator = Allocator::populating(Arc::clone(&world.resource::<Compute>().pool));
    let allocated = allocator.build(|alloc| declare_activations(alloc, widths, next));
    world.resource_mut::<Reserved>().now = if allocated.is_ok() { next } else { Shape::default() };
    match allocated {
        Ok(insert) => insert(world),
        Err(cause) => world.resource::<Fault>().raise(Error::memory(cause)),
    }
}

/// Gives each of the step's rows a place in its KV cache.
pub(crate) fn allocate_kv(
    batch: Res<Batch>,
    fault: Res<Fault>,
    compute: Res<Compute>,
    models: Query<&Model>,
    mut caches: Query<&mut KvCache>,
) -> Result {
    let model = models.get(batch.model)?;
    for run in batch.runs.iter().filter(|_| !model.architecture.is_assistant()) {
        let mut kv = caches.get_mut(run.sequence)?;
        let rows = run.positions().end - kv.len();
        kv.reserve(rows, &model.kv).unwrap_or_else(|error| fault.raise(error));
        if batch.new_kv_bytes > 0 {
            populate(&compute.pool, kv.next_memory(rows));
        }
    }
    Ok(())
}
