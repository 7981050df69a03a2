//! Admit: requests come in, and cancelled ones go out.

use std::time::Instant;

use bevy_ecs::prelude::*;

use super::draft::Drafting;
use crate::{
    Cancel, Counters, Draft, Error, FinishReason, Request, Task, Update, Usage,
    world::{Drafter, Inbox, KvCache, Model, Reply, Sequence, Settings, Writer},
};

pub(crate) fn end_cancelled(
    mut commands: Commands,
    mut replies: Query<(Entity, &Sequence, &Cancel, &Reply, Option<&mut Writer>)>,
    counters: Query<&Counters>,
) -> Result {
    for (entity, sequence, cancel, reply, mut writer) in &mut replies {
        if cancel.is_cancelled() {
            let counters = *counters.get(sequence.model)?;
            reply.finish(
                commands.entity(entity),
                writer.as_deref_mut(),
                FinishReason::Cancelled,
                counters,
            );
        }
    }
    Ok(())
}

/// Spawns a sequence for each request, sharing the longest prefix that is already computed.
pub(crate) fn admit(
    mut commands: Commands,
    mut inbox: ResMut<Inbox>,
    settings: Res<Settings>,
    models: Query<(&Model, &Counters)>,
    sequences: Query<(Entity, &Sequence, &KvCache, Has<Reply>), Without<Drafter>>,
) -> Result {
    let (model, &counters) = models.get(settings.model)?;
    let mut admitted = false;
    for Request { prompt, task, updates, cancel } in inbox.0.drain(..) {
        if let Err(error) = check(&prompt, &task, model, &settings) {
            _ = updates.send(Update::Failed(error));
            continue;
        }
        admitted = true;
        let first_output = match task {
            Task::Generate(_) => prompt.len() - 1,
            Task::Score { from } => from.min(prompt.len()),
        };
        let prefixes = sequences
            .iter()
            .map(|(_, sequence, kv, _)| (sequence.reusable(kv, &prompt).min(first_output), kv));
        let kv = prefixes
            .max_by_key(|(len, _)| *len)
            .map_or_else(KvCache::default, |(len, kv)| kv.prefix(len));

        let usage =
            Usage { prompt_tokens: prompt.len(), reused_tokens: kv.len(), ..Usage::default() };
        let reply =
            Reply { updates, usage, first_output, clock: Instant::now(), decode_from: None };
        let room = settings.plan.context - prompt.len();
        let mut entity = commands.spawn((
            Sequence { model: settings.model, tokens: prompt, drafted: 0 },
            kv,
            cancel,
        ));
        if let Task::Generate(generation) = task {
            let tokens = generation.max_tokens.map_or(room, |most| most.min(room));
            if tokens == 0 {
                reply.finish(entity, None, FinishReason::Length, counters);
                continue;
            }
            if let Some(source) = generation.draft {
                // More rows make a mixture read more experts, so only a dense model's reads are saved.
                let dense = model.layers.iter().all(|layer| layer.router.is_none());
                entity.insert(Drafting::new(source, dense && !settings.plan.holds_model));
            }
            entity.insert(Writer::new(generation, usage.prompt_tokens + tokens));
        }
        entity.insert(reply);
    }

    for (entity, ..) in sequences.iter().filter(|&(.., live)| admitted && !live) {
        commands.entity(entity).despawn();
    }
    Ok(())
}

fn check(prompt: &[u32], task: &Task, model: &Model, settings: &Settings) -> Result<(), Error> {
    let (vocab, context) = (model.architecture.vocab, settings.plan.context);
    let mut needed = prompt.len();
    if let Task::Generate(generation) = task {
        generation.sampling.validate()?;
        needed += 1;
        let possible = settings.plan.decode.outputs > 1
            && (generation.draft != Some(Draft::Model) || settings.draft.is_some());
        if generation.draft.is_some() && !possible {
            return Err(Error::NoDraft);
        }
    }
    if prompt.is_empty() {
        Err(Error::EmptyPrompt)
    } else if needed > context {
        Err(Error::PromptTooLong { tokens: prompt.len(), context })
    } else if let Some(&token) = prompt.iter().find(|&&token| token as usize >= vocab) {
        Err(Error::UnknownToken { token, vocab })
    } else {
        Ok(())
    }
}
