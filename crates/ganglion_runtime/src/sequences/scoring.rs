//! Requests that generate no text, and return the model's outputs for their prompts: logits, the likelihood
//! of a continuation, or an embedding.

use std::mem;

use bevy_ecs::prelude::*;
use ganglion_text::token_log_probability;

use super::{Generator, Reply, Sequence};
use crate::{
    compute::Compute,
    error::Error,
    kv::KvCache,
    request::{FinishReason, Update},
    step::{Logits, Residual},
    usage::Counters,
    weights::Step,
};

/// While this resource exists, texts are scored one token at a time. A replacement predictor may depend on
/// the cache or on the step's rows, so a batch would hide its effect on decoding.
#[derive(Resource)]
pub(crate) struct ScoreByToken;

/// On a sequence whose outputs are reduced to the log-probabilities of some tokens.
#[derive(Component)]
pub(crate) struct Continuation {
    /// The token that follows each of the sequence's last positions.
    pub tokens: Vec<u32>,
    pub log_probabilities: Vec<f32>,
}

/// On a sequence that is being embedded: the sum of its final states so far, taken in order of
/// position so that no chunking changes a bit.
#[derive(Component, Default)]
pub(crate) struct PooledStates(Vec<f64>);

/// Reports the logits of the sequences that are being scored, or what they want of them.
pub(crate) fn send_scores(
    mut commands: Commands,
    step: Step,
    logits: Res<Logits>,
    counters: Query<&Counters>,
    mut sequences: Query<
        (&Sequence, &KvCache, &mut Reply, Option<&mut Continuation>),
        (Without<Generator>, Without<PooledStates>),
    >,
) -> Result {
    let (vocab, &counters) = (step.model()?.architecture.vocab, counters.get(step.batch.model)?);
    for run in &step.batch.runs {
        let Ok((sequence, kv, mut reply, continuation)) = sequences.get_mut(run.sequence) else {
            continue;
        };
        let rows = logits.0.rows(run.outputs.end, vocab).chunks(vocab).skip(run.outputs.start);
        if rows.clone().flatten().any(|logit| !logit.is_finite()) {
            reply.fail(commands.entity(run.sequence), Error::NotFinite);
            continue;
        }
        let is_done = kv.len() == sequence.tokens.len();
        let heard = match continuation.map(Mut::into_inner) {
            Some(Continuation { tokens, log_probabilities: known }) => {
                let next = rows.zip(&tokens[known.len()..]);
                known.extend(next.map(|(row, &token)| token_log_probability(row, token)));
                !is_done || reply.send(Update::Vector(mem::take(known)))
            }
            None => (run.first_output()..).zip(rows).all(|(position, row)| {
                reply.send(Update::Logits { position, logits: row.to_vec() })
            }),
        };
        if reply.is_by_token && !run.outputs.is_empty() {
            reply.lap(counters);
        }
        if !heard || is_done {
            finish(&mut reply, commands.entity(run.sequence), heard, counters);
        }
    }
    Ok(())
}

/// Adds the step's final states to the sequences that are being embedded, and reports each
/// embedding that is complete, at unit length.
pub(crate) fn pool_states(
    mut commands: Commands,
    step: Step,
    compute: Res<Compute>,
    residual: Res<Residual>,
    counters: Query<&Counters>,
    mut sequences: Query<(&Sequence, &KvCache, &mut Reply, &mut PooledStates)>,
) -> Result {
    let (model, &counters) = (step.model()?, counters.get(step.batch.model)?);
    let (hidden, epsilon) = (model.architecture.hidden, model.architecture.norm_eps);
    for run in &step.batch.runs {
        let Ok((sequence, kv, mut reply, mut sum)) = sequences.get_mut(run.sequence) else {
            continue;
        };
        let mut state = vec![0.0; hidden];
        sum.0.resize(hidden, 0.0);
        for row in run.rows.clone().skip(reply.first_output.saturating_sub(run.position)) {
            state.copy_from_slice(residual.0.row(row, hidden));
            compute.renormalize(&mut state, &model.final_norm, epsilon);
            sum.0.iter_mut().zip(&state).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        if kv.len() < sequence.tokens.len() {
            continue;
        }
        let length = sum.0.iter().map(|value| value * value).sum::<f64>().sqrt();
        if !length.is_finite() {
            reply.fail(commands.entity(run.sequence), Error::NotFinite);
            continue;
        }
        let unit = sum.0.iter().map(|value| (value / length.max(f64::MIN_POSITIVE)) as f32);
        let heard = reply.send(Update::Vector(unit.collect()));
        finish(&mut reply, commands.entity(run.sequence), heard, counters);
    }
    Ok(())
}

fn finish(reply: &mut Reply, entity: EntityCommands, was_heard: bool, counters: Counters) {
    reply.lap(counters);
    let reason = if was_heard { FinishReason::Stop } else { FinishReason::Cancelled };
    reply.finish(entity, None, reason, counters);
}
