//! What is left of the plan's pool.

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_plan::Shape;

use super::{Model, Settings, Writer};

#[derive(SystemParam)]
pub(crate) struct Ledger<'w, 's> {
    pub settings: Res<'w, Settings>,
    pub models: Query<'w, 's, &'static Model>,
    writers: Query<'w, 's, (), With<Writer>>,
}

impl Ledger<'_, '_> {
    /// The pool, less the KV caches, and the samplers beyond the one that the plan has paid for.
    pub fn free(&self) -> usize {
        let plan = &self.settings.plan;
        let samplers = self.writers.count().saturating_sub(1) * plan.widths.sampler_bytes();
        plan.pool.saturating_sub(self.models.iter().map(Model::kv_bytes).sum::<usize>() + samplers)
    }

    /// The size of the activations for a step of this `shape`.
    pub fn step_bytes(&self, shape: Shape) -> usize {
        let plan = &self.settings.plan;
        plan.widths.step_bytes(shape.union(plan.decode))
    }
}
