//! Sequences, and the guesses that are made about how they go on.

use bevy_ecs::prelude::*;

use super::KvCache;

/// Tokens for one model. Those past its [`KvCache`] have yet to be computed.
///
/// One that has been answered stays, without its [`Reply`](super::Reply), until the next request
/// has taken whatever prefix they share.
#[derive(Component, Debug)]
#[require(KvCache)]
pub(crate) struct Sequence {
    pub model: Entity,
    pub tokens: Vec<u32>,
    /// How many of the last tokens are guesses.
    pub drafted: usize,
}

impl Sequence {
    /// How much of its KV cache would also be right for `tokens`, short of their last.
    pub fn reusable(&self, kv: &KvCache, tokens: &[u32]) -> usize {
        let shared = self.tokens.iter().zip(tokens).take_while(|(own, other)| own == other).count();
        shared.min(kv.len()).min(tokens.len().saturating_sub(1))
    }
}

/// On a sequence of the draft model, which runs ahead of the one that it guesses for.
#[derive(Component, Debug)]
pub(crate) struct Drafter {
    /// The sequence that it guesses for, or last did.
    pub target: Entity,
    /// The chance that all its guesses so far are right, while it is making them.
    pub chance: Option<f32>,
}
