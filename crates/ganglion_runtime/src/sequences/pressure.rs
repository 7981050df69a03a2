//! Memory pressure: an automatic budget shrinks when the machine runs short.
//!
//! Only weights are evicted, since they can be read again: the cache first, and then the fixed segment. The
//! context and the KV caches are kept, so no reply changes.

use std::time::{Duration, Instant};

use bevy_ecs::prelude::*;
use ganglion_plan::Bytes;

use super::MemoryPool;
use crate::weights::IoQueue;

/// How often a busy engine checks free memory.
const INTERVAL: Duration = Duration::from_millis(50);

/// A function that returns the free memory of the machine or the cgroup.
pub type FreeMemory = fn() -> Option<Bytes>;

#[derive(Resource)]
pub(crate) struct MemoryPressure {
    /// `None` unless the budget is automatic.
    free_memory: Option<FreeMemory>,
    last_asked: Option<Instant>,
    /// The maximum memory for the main model's weights.
    pub weight_limit: usize,
}

impl MemoryPressure {
    pub fn new(free_memory: Option<FreeMemory>) -> Self {
        Self { free_memory, last_asked: None, weight_limit: usize::MAX }
    }
}

/// Keeps to the rule by which the budget was chosen: the engine holds at most three quarters of
/// the memory that would be free without it.
pub(crate) fn watch_memory(
    pool: MemoryPool,
    queues: Query<&IoQueue>,
    mut pressure: ResMut<MemoryPressure>,
) -> Result {
    let is_due = pressure.last_asked.is_none_or(|asked| asked.elapsed() >= INTERVAL);
    let Some(free_memory) = pressure.free_memory.filter(|_| is_due) else { return Ok(()) };
    pressure.last_asked = Some(Instant::now());
    let Some(free) = free_memory() else { return Ok(()) };

    let own = queues.get(pool.ids.main)?.arena.live_bytes();
    let weights: usize = queues.iter().map(|queue| queue.arena.live_bytes()).sum();
    let held = weights + pool.kv_bytes();
    let available = free.to_usize().saturating_add(held);
    let limit = (available / 4 * 3).saturating_sub(held - own);
    // Each change evicts or reads weights, so small changes in free memory are ignored.
    if limit.abs_diff(pressure.weight_limit) > available / 16 {
        pressure.weight_limit = limit;
    }
    Ok(())
}
