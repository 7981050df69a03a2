//! What is left of the plan's pool.

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_plan::Shape;

use super::Grammars;
use crate::{
    step::CurrentPlan,
    weights::{Model, Models},
};

/// What the pool has lent between two steps: to a grammar's compiler, or for a KV cache to be restored.
#[derive(Default, Resource)]
pub(crate) struct Loan(pub usize);

#[derive(SystemParam)]
pub(crate) struct MemoryPool<'w, 's> {
    pub plan: Res<'w, CurrentPlan>,
    pub ids: Res<'w, Models>,
    pub models: Query<'w, 's, &'static Model>,
    pub(super) grammars: Res<'w, Grammars>,
    loan: Res<'w, Loan>,
}

impl MemoryPool<'_, '_> {
    /// The main model.
    pub fn model(&self) -> Result<&Model> {
        Ok(self.models.get(self.ids.main)?)
    }

    /// The pool, less the KV caches and the grammars.
    pub fn free(&self) -> usize {
        self.plan.0.pool.saturating_sub(self.loan.0 + self.kv_bytes() + self.grammars.bytes)
    }

    /// The maximum memory for KV caches that still leaves enough to decode with.
    pub fn kv_room(&self) -> Result<usize> {
        Ok(self.spare()?.saturating_sub(self.grammars.bytes))
    }

    /// The same for the KV caches and the grammars together.
    pub fn spare(&self) -> Result<usize> {
        let least =
            self.model()?.footprint.least_cache() + self.plan.0.step_bytes(Shape::default());
        Ok(self.plan.0.pool.saturating_sub(self.loan.0 + least))
    }

    /// How much of the `spare` bytes may go to optional uses that only improve speed.
    pub fn allowance(&self, spare: usize) -> usize {
        self.model().map_or(0, |model| self.plan.0.allowance(&model.footprint, spare))
    }

    /// How many rows of a decoding step can have logits. Those beyond the plan's only save time.
    pub fn most_outputs(&self) -> Result<usize> {
        let (plan, least) = (&self.plan.0, self.model()?.footprint.least_cache());
        let spare = self.free().saturating_sub(least + plan.step_bytes(plan.decode));
        let more = self.allowance(spare) / (plan.widths.vocab * size_of::<f32>());
        Ok(plan.decode.rows.min(plan.decode.outputs + more))
    }

    /// Whether the KV caches take more than their room, as they can once the budget has been lowered.
    pub fn is_overdrawn(&self) -> Result<bool> {
        Ok(self.kv_bytes() > self.kv_room()?)
    }

    pub fn kv_bytes(&self) -> usize {
        self.models.iter().map(|model| model.kv.in_use()).sum()
    }
}
