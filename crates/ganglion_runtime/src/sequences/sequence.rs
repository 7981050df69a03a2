//! Sequences, and those of a draft model that run ahead of them.

use std::sync::Arc;

use bevy_ecs::prelude::*;

use crate::kv::KvCache;

/// Tokens for one model. Those past its [`KvCache`] have yet to be computed.
///
/// One that has been answered stays, [`Idle`](super::Idle), for later requests to start from.
#[derive(Component, Debug)]
#[require(KvCache)]
pub(crate) struct Sequence {
    pub model: Entity,
    pub tokens: Vec<u32>,
    /// How many of the last tokens are drafted.
    pub drafted: usize,
    /// How many of the first tokens it was given to start from.
    pub prompt: usize,
}

impl Sequence {
    pub fn new(model: Entity, prompt: Vec<u32>) -> Self {
        Self { model, prompt: prompt.len(), tokens: prompt, drafted: 0 }
    }

    /// How far a step that starts at `position` should fold a recurrent state, if it has the choice:
    /// not into its own rows, nor a draft token, nor the end of a prompt, which the next may rewrite.
    pub fn settled(&self, position: usize) -> usize {
        if position < self.prompt { 0 } else { position.min(self.tokens.len() - self.drafted) }
    }

    /// The tokens before a `position`, for [`Run::earlier`](crate::step::Run::earlier).
    pub fn earlier<const N: usize>(&self, position: usize) -> [u32; N] {
        std::array::from_fn(|back| position.checked_sub(back + 1).map_or(0, |at| self.tokens[at]))
    }

    /// The draft tokens at its end.
    pub fn drafts(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.drafted..]
    }

    /// The length of the prefix that it shares with `tokens`.
    pub fn shared(&self, tokens: &[u32]) -> usize {
        self.tokens.iter().zip(tokens).take_while(|(own, other)| own == other).count()
    }

    /// Whether only its last real token, and any draft tokens, have yet to be computed.
    pub fn is_decoding(&self, kv: &KvCache) -> bool {
        kv.len() + 1 + self.drafted == self.tokens.len()
    }
}

/// On a sequence of the draft model, which runs ahead of the one that it drafts for.
#[derive(Component, Debug)]
pub(crate) struct Drafter {
    /// The sequence that it drafts for, or last did.
    pub target: Entity,
    /// The client of that sequence.
    pub client: Option<Arc<str>>,
    /// The chance that all its draft tokens so far are right, while it is making them.
    pub chance: Option<f32>,
}
