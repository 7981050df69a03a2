//! From a request to a sequence that waits its turn.

use std::{sync::Weak, time::Instant};

use bevy_ecs::prelude::*;
use ganglion_plan::Plan;
use ganglion_text::Pooling;

use super::{
    BestOf, Forks, Generator, Rank, Reply, Sequence, Ticket,
    draft::Drafting,
    scoring::{Continuation, PooledStates, ScoreByToken},
};
use crate::{
    error::Error,
    request::{Draft, FinishReason, Owner, Request, Task, Update},
    step::CurrentPlan,
    usage::{Counters, Usage},
    weights::{Model, Models},
};

/// Spawns the sequence for `request`, unless it can be answered at once. Any further candidates
/// will have the tickets after that of `rank`.
pub(crate) fn spawn_request(world: &mut World, request: Request, rank: Rank, arrived: Instant) {
    let Request { prompt, task, updates, cancel, owner, client, .. } = request;
    let (CurrentPlan(plan), ids) = (world.resource(), world.resource::<Models>());
    let entity = world.entity(ids.main);
    let (model, &lifetime) = entity.components::<(&Model, &Counters)>();
    let usage = Usage { prompt_tokens: prompt.len(), lifetime, ..Usage::default() };
    let mut reply = Reply {
        updates,
        usage,
        first_output: 0,
        is_by_token: false,
        clock: arrived,
        decode_from: None,
        last_tokens: None,
    };
    if let Err(error) = check(&prompt, &task, model, plan, ids) {
        reply.send(Update::Failed(error));
        return;
    }
    let ends = [
        (matches!(&task, Task::Generate(it) if it.max_tokens == Some(0)), FinishReason::Length),
        (cancel.is_cancelled(), FinishReason::Cancelled),
    ];
    if let Some((_, reason)) = ends.into_iter().find(|&(reached, _)| reached) {
        let (text, extras) = Default::default();
        reply.send(Update::Finished { text, extras, reason, usage: Box::new(usage) });
        return;
    }

    let (mut generator, mut drafting, mut best_of) = (None, None, None);
    let (mut continuation, mut pooled) = (None, None);
    match task {
        Task::Score { from } | Task::ScoreByToken { from } => {
            reply.first_output = from.min(prompt.len());
            reply.is_by_token = matches!(task, Task::ScoreByToken { .. })
                || world.contains_resource::<ScoreByToken>();
        }
        Task::Likelihood { tokens } => {
            reply.first_output = prompt.len().saturating_sub(tokens.len());
            continuation = Some(Continuation { tokens, log_probabilities: Vec::new() });
        }
        Task::Embed(pooling) => {
            reply.first_output = if pooling == Pooling::Mean { 0 } else { prompt.len() - 1 };
            pooled = Some(PooledStates::default());
        }
        Task::Generate(generation) => {
            reply.first_output = prompt.len() - 1;
            // An assistant is given as a draft model, and drafts as a head.
            let is_head = |source| source == Draft::Model && ids.head == ids.draft;
            let source = generation.draft.map(|it| if is_head(it) { Draft::Head } else { it });
            drafting = source.map(|source| Drafting::new(source, model, plan));
            best_of =
                generation.best_of.map(|_| (generation.candidates(), generation.sampling.seed));
            generator = Some(Generator::new(generation, prompt.len()));
        }
    }
    let owner = owner.as_ref().map_or_else(Weak::new, Owner::downgrade);
    let sequence = Sequence::new(ids.main, prompt);
    let id = world.spawn(sequence).id();
    if let Some((count, seed)) = best_of {
        let (updates, owner) = (reply.updates, owner.clone());
        let mut best_of = BestOf { updates, owner, count, contenders: Vec::new() };
        reply.updates = best_of.enter(id, seed);
        let best_of = world.spawn((best_of, cancel.clone())).id();
        world.entity_mut(id).insert(Forks { best_of });
    }
    let mut entity = world.entity_mut(id);
    entity.insert((Ticket::new(rank, client, owner), cancel, reply));
    insert_some(&mut entity, generator);
    insert_some(&mut entity, drafting);
    insert_some(&mut entity, continuation);
    insert_some(&mut entity, pooled);
}

fn insert_some(entity: &mut EntityWorldMut, component: Option<impl Component>) {
    if let Some(component) = component {
        entity.insert(component);
    }
}

fn check(
    prompt: &[u32],
    task: &Task,
    model: &Model,
    plan: &Plan,
    ids: &Models,
) -> Result<(), Error> {
    let (vocab, context) = (model.architecture.vocab, plan.context);
    let mut needed = prompt.len();
    if let Task::Generate(generation) = task {
        generation.validate()?;
        needed += 1;
        if generation.draft == Some(Draft::Model) && ids.draft.is_none()
            || generation.draft == Some(Draft::Head) && ids.head.is_none()
        {
            return Err(Error::NoDraft);
        }
    }
    let scored = if let Task::Likelihood { tokens } = task { &tokens[..] } else { &[] };
    if prompt.is_empty() {
        Err(Error::EmptyPrompt)
    } else if needed > context {
        Err(Error::PromptTooLong { tokens: prompt.len(), context })
    } else if let Some(&token) = prompt.iter().chain(scored).find(|&&token| token as usize >= vocab)
    {
        Err(Error::UnknownToken { token, vocab })
    } else {
        Ok(())
    }
}
