//! Drafting with a smaller model, which takes steps of its own through the same schedule.

use bevy_ecs::prelude::*;

use super::Drafting;
use crate::{
    kv::KvCache,
    request::Draft,
    sequences::{Admitted, Drafter, Generator, Reply, Sequence, SharedSampler, Ticket},
    step::{CurrentPlan, Logits},
    weights::{Model, Models, Step},
};

/// Sets the draft model to work for each sequence that has a new token.
pub(crate) fn start_drafters(
    mut commands: Commands,
    (plan, ids): (Res<CurrentPlan>, Res<Models>),
    models: Query<&Model>,
    mut targets: Query<
        (Entity, &Sequence, &KvCache, &mut Drafting, &Reply, &Generator, &Ticket),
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
    let (Some(model), company) = (ids.draft, targets.count()) else { return Ok(()) };
    for (target, sequence, kv, mut drafting, reply, generator, ticket) in &mut targets {
        if drafting.source != Draft::Model || !drafting.open(sequence, kv, reply, company) {
            continue;
        }
        let limit = generator.limit.min(plan.0.context);
        let architecture = &models.get(model)?.architecture;
        let known = sequence.tokens.iter().all(|&token| (token as usize) < architecture.vocab);
        if !known
            || !drafting.wants(
                drafting.pace.blind_chance(),
                sequence,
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
            // A client's timing must not reveal more about an earlier request than its reported usage does.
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

/// Samples the draft model's next token as the main model will, and decides whether to go on.
pub(crate) fn extend_drafts(
    step: Step,
    (plan, ids): (Res<CurrentPlan>, Res<Models>),
    logits: Res<Logits>,
    models: Query<&Model>,
    mut sampler: ResMut<SharedSampler>,
    mut targets: Query<(&mut Sequence, &mut Drafting, &mut Generator), Without<Drafter>>,
    mut drafters: Query<(&mut Sequence, &mut Drafter)>,
) -> Result {
    let architecture = &step.model()?.architecture;
    let shared =
        architecture.vocab.min(models.get(ids.main)?.architecture.vocab).min(ids.text.vocab_len());
    for run in step.batch.runs.iter().filter(|run| !run.outputs.is_empty()) {
        let Ok((mut own, mut drafter)) = drafters.get_mut(run.sequence) else { continue };
        // Its target may have been cancelled during the step.
        let (Some(chance), Ok((mut sequence, mut drafting, mut generator))) =
            (drafter.chance.take(), targets.get_mut(drafter.target))
        else {
            continue;
        };
        let row = &logits.0.rows(run.outputs.end, architecture.vocab)
            [run.outputs.start * architecture.vocab..][..shared];
        let reply = (&mut *sequence, &mut *generator);
        let Some((token, chance)) = drafting
            .sample((&mut sampler, &ids.text), reply, row)
            .map(|(it, own)| (it, chance * own))
        else {
            continue;
        };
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
