//! What is left of the plan's pool.

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_plan::Shape;

use super::{Grammars, Model, Settings};

#[derive(SystemParam)]
pub(crate) struct Ledger<'w, 's> {
    pub settings: Res<'w, Settings>,
    pub models: Query<'w, 's, &'static Model>,
    pub grammars: Res<'w, Grammars>,
}

impl Ledger<'_, '_> {
    /// The model that answers.
    pub fn model(&self) -> Result<&Model> {
        Ok(self.models.get(self.settings.model)?)
    }

    /// The pool, less the KV caches and the grammars.
    pub fn free(&self) -> usize {
        self.settings.plan.pool.saturating_sub(self.kv_bytes() + self.grammars.bytes)
    }

    /// The most that the KV caches can take, and leave enough to decode with.
    pub fn kv_room(&self) -> Result<usize> {
        Ok(self.spare()?.saturating_sub(self.grammars.bytes))
    }

    /// The same for the KV caches and the grammars together.
    pub fn spare(&self) -> Result<usize> {
        let least = self.model()?.footprint.least_cache() + self.step_bytes(Shape::default());
        Ok(self.settings.plan.pool.saturating_sub(least))
    }

    /// Whether the KV caches take more than that, as they can once the budget has been lowered.
    pub fn is_overdrawn(&self) -> Result<bool> {
        Ok(self.kv_bytes() > self.kv_room()?)
    }

    /// The size of the activations for a step of this `shape`.
    pub fn step_bytes(&self, shape: Shape) -> usize {
        let plan = &self.settings.plan;
        plan.widths.step_bytes(shape.union(plan.decode))
    }

    pub fn kv_bytes(&self) -> usize {
        self.models.iter().map(Model::kv_bytes).sum()
    }
}
