//! Speculative decoding: drafting the next tokens, so that one pass over the weights can yield several.
//!
//! Draft tokens go on the end of the sequence, where the next step takes them like any other tokens.
//! A draft model makes them in steps of its own, through the same schedule.

mod lookup;
mod pace;

use std::time::Duration;

use bevy_ecs::prelude::*;
use ganglion_plan::MAX_DRAFT;
use ganglion_text::token_probability;
use pace::{Grade, Pace};

use super::{Admitted, Drafter, Generator, Reply, Sequence, SharedSampler, Ticket};
use crate::{
    kv::KvCache,
    request::Draft,
    step::{CurrentPlan, Logits},
    weights::{Model, Models, Step},
};

/// After this many passes without a draft token one is made anyway, to see if things have changed.
const RETRY_AFTER: usize = 16;

/// On a live sequence whose tokens are drafted.
#[derive(Clone, Component)]
pub(crate) struct Drafting {
    source: Draft,
    /// The most drafts for one pass.
    most: usize,
    pace: Pace,
    /// The drafts for the coming pass.
    grades: Vec<Grade>,
    /// Whether drafting has begun for that pass.
    opened: bool,
    passes_without: usize,
}

impl Drafting {
    pub fn new(source: Draft, streaming: bool, most: usize) -> Self {
        Self {
            source,
            pace: Pace::new(streaming),
            most: most.min(MAX_DRAFT),
            grades: Vec::with_capacity(MAX_DRAFT),
            opened: false,
            passes_without: 0,
        }
    }

    /// Takes in a pass, which spent `checking` of its `elapsed` time in the main model.
    pub fn learn(&mut self, accepted: usize, checking: Duration, elapsed: Duration) {
        self.pace.learn(&self.grades, accepted, checking, elapsed);
        self.passes_without = if self.grades.is_empty() { self.passes_without + 1 } else { 0 };
        self.grades.clear();
        self.opened = false;
    }

    /// Takes back the draft tokens for the coming pass, and says whether there were any.
    pub fn withdraw(&mut self, sequence: &mut Sequence) -> bool {
        self.grades.clear();
        // Trying again at once would only meet the same lack of memory.
        self.passes_without = 0;
        sequence.tokens.truncate(sequence.tokens.len() - sequence.drafted);
        std::mem::take(&mut sequence.drafted) > 0
    }

    /// Whether to add a draft token that has this `chance`, to a sequence that ends at `limit`.
    fn wants(&self, chance: f32, sequence: &Sequence, limit: usize) -> bool {
        let retry = sequence.drafted == 0 && self.passes_without >= RETRY_AFTER;
        sequence.drafted < self.most
            && sequence.tokens.len() + 1 < limit
            && (retry || self.pace.is_worth(chance))
    }

    fn push(&mut self, sequence: &mut Sequence, token: u32, grade: Grade) {
        self.grades.push(grade);
        sequence.tokens.push(token);
        sequence.drafted += 1;
    }
}

/// Looks up drafts for each sequence that has a new token, or sets the draft model to work.
pub(crate) fn open_drafts(
    mut commands: Commands,
    (plan, ids): (Res<CurrentPlan>, Res<Models>),
    models: Query<&Model>,
    mut targets: Query<
        (Entity, &mut Sequence, &KvCache, &mut Drafting, &Reply, &Generator, &Ticket),
        (With<Admitted>, Without<Drafter>),
    >,
    mut drafters: Query<(Entity, &mut Sequence, &mut KvCache, &mut Drafter)>,
) -> Result {
    // One whose reply is over is kept for the next, which may share its prefix.
    let mut idle = drafters.iter_mut().filter(|(.., drafter)| !targets.contains(drafter.target));
    if let Some((.., mut kept)) = idle.next() {
        (kept.target, kept.chance) = (Entity::PLACEHOLDER, None);
    }
    for (entity, .., mut surplus) in idle {
        surplus.target = entity;
        commands.entity(entity).despawn();
    }
    for (target, mut sequence, kv, mut drafting, reply, generator, ticket) in &mut targets {
        let decoding = reply.decode_from.is_some() && sequence.is_decoding(kv);
        if !decoding || std::mem::replace(&mut drafting.opened, true) {
            continue;
        }
        let limit = generator.limit.min(plan.0.context);
        let Some(model) = ids.draft.filter(|_| drafting.source == Draft::Model) else {
            look_up(&mut sequence, &mut drafting, limit);
            continue;
        };
        let architecture = &models.get(model)?.architecture;
        let known = sequence.tokens.iter().all(|&token| (token as usize) < architecture.vocab);
        if !known
            || !drafting.wants(
                drafting.pace.blind_chance(),
                &sequence,
                limit.min(architecture.context),
            )
        {
            continue;
        }

        // Its own drafter, or else one that an earlier reply has left.
        let usable = drafters
            .iter_mut()
            .filter(|(.., drafter)| [target, Entity::PLACEHOLDER].contains(&drafter.target));
        let drafter = Drafter { target, client: ticket.client_id().cloned(), chance: Some(1.0) };
        if let Some((_, mut own, mut kv, mut old)) =
            usable.max_by_key(|(.., drafter)| drafter.target == target)
        {
            // A client's timing must show no more of an earlier request than its usage does.
            let most = match ticket.client_id() {
                Some(id) if old.client.as_ref() != Some(id) => 0,
                Some(_) if old.target != target => reply.usage.reused_tokens,
                _ => usize::MAX,
            };
            kv.rewind(own.shared(&sequence.tokens).min(most).min(sequence.tokens.len() - 1));
            own.tokens.clone_from(&sequence.tokens);
            own.drafted = 0;
            if old.target != target {
                own.prompt = own.tokens.len();
            }
            *old = drafter;
        } else {
            commands.spawn((Sequence::new(model, sequence.tokens.clone()), drafter));
        }
    }
    Ok(())
}

fn look_up(sequence: &mut Sequence, drafting: &mut Drafting, limit: usize) {
    let mut chance = 1.0;
    while let Some((token, matched)) = lookup::continuation(&sequence.tokens) {
        let grade = Grade::new((matched - 1) as f32 / (lookup::SURE_MATCH - 1) as f32);
        chance *= drafting.pace.chance(grade);
        if !drafting.wants(chance, sequence, limit) {
            break;
        }
        drafting.push(sequence, token, grade);
    }
}

/// Samples the draft model's next token as the main model will, and decides whether to go on.
pub(crate) fn extend_drafts(
    step: Step,
    (plan, ids): (Res<CurrentPlan>, Res<Models>),
    logits: Res<Logits>,
    models: Query<&Model>,
    mut sampler: ResMut<SharedSampler>,
    mut targets: Query<(&mut Sequence, &mut Drafting, &Generator), Without<Drafter>>,
    mut drafters: Query<(&mut Sequence, &mut Drafter)>,
) -> Result {
    let architecture = &step.model()?.architecture;
    let shared =
        architecture.vocab.min(models.get(ids.main)?.architecture.vocab).min(ids.text.vocab_len());
    for run in step.batch.runs.iter().filter(|run| !run.outputs.is_empty()) {
        let Ok((mut own, mut drafter)) = drafters.get_mut(run.sequence) else { continue };
        // Its target may have been cancelled during the step.
        let (Some(chance), Ok((mut sequence, mut drafting, generator))) =
            (drafter.chance.take(), targets.get_mut(drafter.target))
        else {
            continue;
        };
        let row = &logits.0.rows(run.outputs.end, architecture.vocab)
            [run.outputs.start * architecture.vocab..][..shared];
        let (sampler, adjustments) =
            (sampler.0.with(generator.sampling), generator.adjustments(&ids.text));
        let Ok(token) = sampler.sample(adjustments, row, &own.tokens) else {
            continue;
        };

        let grade = Grade::new(token_probability(row, token));
        let chance = chance * drafting.pace.chance(grade);
        drafting.push(&mut sequence, token, grade);
        own.tokens.push(token);
        own.drafted += 1;
        let more = drafting.wants(
            chance * drafting.pace.blind_chance(),
            &sequence,
            generator.limit.min(plan.0.context).min(architecture.context),
        );
        drafter.chance = more.then_some(chance);
    }
    Ok(())
}
