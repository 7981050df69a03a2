//! How a step's memory for weights is divided among the segments.

use bevy_ecs::prelude::*;

/// How a step's cache is divided between whole clusters and single neurons, in bytes. Unless a
/// policy proposes otherwise, it is all for clusters.
#[derive(Debug, Resource)]
pub struct Split {
    /// For the fixed segment, which is not the policy's to divide.
    pub(crate) fixed: usize,
    pub(crate) cache: u64,
    /// What the hot segment needs in any case.
    pub(crate) least: u64,
    pub(crate) whole: u64,
    pub(crate) token: u64,
    pub(crate) planned: Option<f32>,
    pub(crate) dense_lead: f32,
    pub(crate) proposal: Option<Shares>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shares {
    pub hot: u64,
    pub cold: u64,
}

impl Split {
    /// For a model whose clusters have these sizes: a slot of each size, all, and one token's.
    pub(crate) fn new(least: u64, whole: u64, token: u64) -> Self {
        Self {
            fixed: 0,
            cache: 0,
            least,
            whole,
            token,
            planned: None,
            dense_lead: 0.0,
            proposal: None,
        }
    }

    /// Starts a step with a `cache` of this size, of which the plan gives single neurons a share.
    pub(crate) fn restart(&mut self, cache: u64, planned: Option<f32>) {
        *self = Self { cache, planned, ..Self::new(self.least, self.whole, self.token) };
    }

    /// What there is to divide.
    pub fn cache_bytes(&self) -> u64 {
        self.cache
    }

    /// The size of all the clusters, which the cache never exceeds.
    pub fn whole_bytes(&self) -> u64 {
        self.whole
    }

    /// The size of the clusters of the experts that one token goes through.
    pub fn token_bytes(&self) -> u64 {
        self.token
    }

    /// What the plan gives the cold segment in a step of this size, if it says.
    pub fn planned_cold_bytes(&self) -> Option<u64> {
        self.planned.map(|share| (self.cache as f64 * f64::from(share)) as u64)
    }

    /// How much more of its resident work an accelerator has been winning than the plan gave it, at
    /// this step's batch size, from -1 to 1. It is 0 without one.
    pub fn dense_lead(&self) -> f32 {
        self.dense_lead
    }

    /// Asks for these sizes. The hot segment keeps a slot in any case, and gives way after that.
    pub fn propose(&mut self, hot: u64, cold: u64) {
        self.proposal = Some(Shares { hot, cold });
    }

    pub(crate) fn granted(&self) -> Shares {
        let Shares { hot, cold } = self.proposal.unwrap_or(Shares { hot: self.cache, cold: 0 });
        let least = self.least.min(self.cache);
        let cold = cold.min(self.cache - least);
        Shares { hot: hot.clamp(least, self.cache - cold), cold }
    }
}
