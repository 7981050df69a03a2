//! Speculative decoding: drafting the next tokens, so that one pass over the weights can yield several.
//!
//! Draft tokens go on the end of the sequence, where the next step takes them like any other tokens.

pub(crate) mod head;
pub(super) mod lookup;
pub(super) mod model;
mod pace;

use std::mem;

use bevy_ecs::prelude::*;
use ganglion_plan::{MAX_DRAFT, Plan};
use ganglion_text::{TextModel, token_probability};
use head::HeadTurn;
pub(super) use pace::PassTime;
use pace::{ConfidenceBucket, Costs, Pace};

use super::{Generator, Reply, Sequence, SharedSampler};
use crate::{kv::KvCache, request::Draft, step::FinalState, weights::Model};

/// After this many passes without a draft token a draft model or a head makes one anyway, since only that
/// shows whether things have changed.
const RETRY_AFTER: usize = 16;

/// On a live sequence whose tokens are drafted.
#[derive(Clone, Component)]
#[require(FinalState)]
pub(crate) struct Drafting {
    source: Draft,
    /// The maximum number of draft tokens per pass.
    most: usize,
    pace: Pace,
    /// The drafts for the coming pass.
    grades: Vec<ConfidenceBucket>,
    /// The token that would have been drafted after those. It costs nothing to learn if it was right.
    declined: Option<(u32, ConfidenceBucket)>,
    /// Once drafting has begun for that pass, how many replies share it.
    company: Option<usize>,
    passes_without: usize,
    head: HeadTurn,
}

impl Drafting {
    pub fn new(source: Draft, model: &Model, plan: &Plan) -> Self {
        Self {
            source,
            pace: Pace::new(Costs::new(source, new_expert_share(model), !plan.holds_model)),
            most: plan.tuning.draft_length.min(MAX_DRAFT),
            grades: Vec::with_capacity(MAX_DRAFT),
            declined: None,
            company: None,
            passes_without: 0,
            head: HeadTurn::Due,
        }
    }

    /// Learns from a pass that `accepted` some draft tokens, and then chose the token `next`. `time` is
    /// `None` if the pass also had prefill rows.
    pub fn learn(&mut self, accepted: usize, next: Option<u32>, time: Option<PassTime>) {
        let drafted = self.grades.len();
        for (index, grade) in self.grades.drain(..).enumerate().take(accepted + 1) {
            self.pace.record(grade, index < accepted);
        }
        if let Some((token, grade)) = self.declined.take().filter(|_| accepted == drafted) {
            self.pace.record(grade, Some(token) == next);
        }
        time.into_iter().for_each(|time| self.pace.time(drafted, accepted, time));
        self.passes_without = if drafted == 0 { self.passes_without + 1 } else { 0 };
        (self.company, self.head) = (None, HeadTurn::Due);
    }

    /// Takes back the draft tokens for the coming pass, and says whether there were any.
    pub fn withdraw(&mut self, sequence: &mut Sequence) -> bool {
        self.grades.clear();
        // Trying again at once would only meet the same lack of memory.
        (self.declined, self.passes_without, self.head) = (None, 0, HeadTurn::Over);
        sequence.tokens.truncate(sequence.tokens.len() - sequence.drafted);
        mem::take(&mut sequence.drafted) > 0
    }

    /// Begins to draft for a pass that `company` replies share, if the sequence has a new token.
    fn open(&mut self, sequence: &Sequence, kv: &KvCache, reply: &Reply, company: usize) -> bool {
        reply.decode_from.is_some()
            && sequence.is_decoding(kv)
            && self.company.replace(company).is_none()
    }

    /// Whether to add a draft token that has this `chance`, to a sequence that ends at `limit`.
    fn wants(&self, chance: f32, sequence: &Sequence, limit: usize) -> bool {
        let is_due = self.source != Draft::Lookup && self.passes_without >= RETRY_AFTER;
        sequence.drafted < self.most
            && sequence.tokens.len() + 1 < limit
            && (is_due && sequence.drafted == 0
                || self.pace.is_worth(chance, self.company.unwrap_or(1)))
    }

    /// Samples a draft token from some `logits` as the main model will, and adds it if it is allowed.
    /// Returns it with its chance of being right.
    fn sample(
        &mut self,
        (sampler, text): (&mut SharedSampler, &TextModel),
        (sequence, generator): (&mut Sequence, &mut Generator),
        logits: &[f32],
    ) -> Option<(u32, f32)> {
        let sampler = sampler.0.with(generator.sampling);
        let token = sampler.sample(generator.adjustments(text), logits, &sequence.tokens).ok();
        let token = token.filter(|&it| generator.may_draft(text, sequence.drafts(), it))?;
        let grade = ConfidenceBucket::new(token_probability(logits, token));
        self.push(sequence, token, grade);
        Some((token, self.pace.chance(grade)))
    }

    fn push(&mut self, sequence: &mut Sequence, token: u32, grade: ConfidenceBucket) {
        self.grades.push(grade);
        sequence.tokens.push(token);
        sequence.drafted += 1;
    }
}

/// The share of a token's weights that a second row in its pass has to read for itself: those of the
/// experts that the first did not choose. A dense model has none.
fn new_expert_share(Model { layers, footprint, .. }: &Model) -> Option<f32> {
    let routing = layers.iter().find_map(|layer| layer.spec.ffn.routing)?;
    let experts = footprint.token as f32 / (footprint.token + footprint.fixed) as f32;
    Some(experts * (1.0 - routing.active as f32 / routing.experts as f32))
}
