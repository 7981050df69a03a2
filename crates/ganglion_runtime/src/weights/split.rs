//! How a step's memory for weights is divided among the segments.

use bevy_ecs::prelude::*;

/// The division of a step's cache between whole clusters (the hot segment) and single neurons (the cold
/// segment), in bytes. Unless a policy proposes otherwise, all of it goes to clusters.
#[derive(Debug, Resource)]
pub struct Split {
    /// The fixed segment's share, which a policy cannot change.
    pub(crate) fixed: usize,
    pub(crate) cache: u64,
    /// The minimum size of the hot segment.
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
    /// `least` is the bytes of one slot of each size, `whole` of all clusters, and `token` of those that one
    /// token uses.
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

    /// The total size of the cache in this step.
    pub fn cache_bytes(&self) -> u64 {
        self.cache
    }

    /// The total size of the model's clusters, which the cache never exceeds.
    pub fn whole_bytes(&self) -> u64 {
        self.whole
    }

    /// The total size of the clusters in the experts that one token uses.
    pub fn token_bytes(&self) -> u64 {
        self.token
    }

    /// The size that the plan gives the cold segment for a step like this one, if it sets one.
    pub fn planned_cold_bytes(&self) -> Option<u64> {
        self.planned.map(|share| (self.cache as f64 * f64::from(share)) as u64)
    }

    /// The share of its resident work that an accelerator has actually been given at this batch size, minus
    /// the share that the plan expected. It is from -1 to 1, and 0 without an accelerator.
    pub fn dense_lead(&self) -> f32 {
        self.dense_lead
    }

    /// Requests these segment sizes. If they do not both fit, the hot segment shrinks first, down to its
    /// minimum of one slot of each size.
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
