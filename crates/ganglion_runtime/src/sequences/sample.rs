//! Sample: turning a step's logits into tokens.
//!
//! A draft token is accepted only if it equals the sampled token, and sampling depends only on the logits,
//! the history and the seed. So speculative decoding cannot change the text.

use bevy_ecs::prelude::*;
use ganglion_text::{Logprobs, token_log_probability};
use ganglion_trace::span;

use super::{
    Generator, Grammars, Reply, Sequence, SharedSampler, Ticket,
    draft::{Drafting, PassTime},
};
use crate::{
    compute::Compute,
    kv::KvCache,
    request::{FinishReason, Update},
    stats::LiveStats,
    step::{Batch, CurrentPlan, Fault, Logits, Routes, Throttle},
    usage::Counters,
    weights::{Models, Step},
};

/// After a fault, fails the affected sequences and abandons the step. Otherwise, commits the batch's rows to
/// their KV caches.
pub(crate) fn settle(
    mut commands: Commands,
    mut batch: ResMut<Batch>,
    mut fault: ResMut<Fault>,
    routes: Res<Routes>,
    mut caches: Query<&mut KvCache>,
    replies: Query<&Reply>,
) -> Result {
    let Some((error, victims)) = fault.take() else {
        for run in &batch.runs {
            caches.get_mut(run.sequence)?.advance(run.rows.len());
        }
        return Ok(());
    };
    for run in batch.runs.drain(..).filter(|run| victims.include(run, &routes)) {
        match replies.get(run.sequence) {
            Ok(reply) => reply.fail(commands.entity(run.sequence), error.clone()),
            // A reply can do without its drafts.
            Err(_) => commands.entity(run.sequence).despawn(),
        }
    }
    Ok(())
}

/// Samples each sequence's next token, and one more for each accepted draft token.
pub(crate) fn sample(
    mut commands: Commands,
    step: Step,
    (plan, ids): (Res<CurrentPlan>, Res<Models>),
    compute: Res<Compute>,
    logits: Res<Logits>,
    counters: Query<&Counters>,
    mut sampler: ResMut<SharedSampler>,
    mut grammars: ResMut<Grammars>,
    (throttle, stats): (Res<Throttle>, Res<LiveStats>),
    mut sequences: Query<(
        &Ticket,
        &mut Sequence,
        &mut KvCache,
        &mut Reply,
        &mut Generator,
        Option<&mut Drafting>,
    )>,
) -> Result {
    let _span = span!(compute.recorder, "sample");
    let (vocab, &counters) = (step.model()?.architecture.vocab, counters.get(step.batch.model)?);
    if !step.batch.runs.is_empty() {
        compute.recorder.counter("cache hits", counters.hits as f64);
        compute.recorder.counter("cache misses", (counters.lookups - counters.hits) as f64);
    }
    for run in step.batch.runs.iter().filter(|run| !run.outputs.is_empty()) {
        let Ok((ticket, mut sequence, mut kv, mut reply, mut generator, drafting)) =
            sequences.get_mut(run.sequence)
        else {
            continue;
        };
        let (decoding, mut latency) = (reply.decode_from.is_some(), reply.lap(counters));
        let (lap, drafted) = (latency, std::mem::take(&mut sequence.drafted));
        let (mut accepted, mut outcome) = (0, Ok(None));

        for row in logits.0.rows(run.outputs.end, vocab).chunks(vocab).skip(run.outputs.start) {
            let position = run.first_output() + accepted + 1;
            let history = &sequence.tokens[..position];
            let choice = generator.choose(&mut sampler.0, &mut grammars, &ids.text, row, history);
            let (id, is_last) = match choice {
                Ok(choice) => choice,
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            };
            let (text, extras, stopped) = generator.write(&ids.text, id);
            compute.recorder.token(ticket.number as u32, &text, latency);
            let score = generator.is_scored.then(|| token_log_probability(row, id));
            let latency = std::mem::take(&mut latency);
            let known = ids.text.vocab_len();
            let logprobs = generator.logprobs.map(|top| Logprobs::of(row, known, id, top));
            let heard = reply.send(Update::Token { id, text, extras, latency, logprobs, score });
            reply.usage.generated_tokens += 1;
            stats.count_token();
            let end = [
                (is_last || stopped, FinishReason::Stop),
                (position + 1 >= generator.limit.min(plan.0.context), FinishReason::Length),
                (!heard, FinishReason::Cancelled),
            ];
            let end = end.into_iter().find_map(|(reached, reason)| reached.then_some(reason));
            if end.is_some() || sequence.tokens.get(position) != Some(&id) {
                sequence.tokens.truncate(position);
                sequence.tokens.push(id);
                kv.rewind(position);
                outcome = Ok(end);
                break;
            }
            accepted += 1;
        }

        let from = if decoding { step.batch.started } else { reply.clock };
        reply.last_tokens =
            Some((from.max(reply.due(&throttle).unwrap_or(from)), accepted as u32 + 1));
        reply.usage.drafted_tokens += drafted;
        reply.usage.accepted_tokens += accepted;
        if let Some(mut drafting) = drafting.filter(|_| decoding) {
            let time = PassTime { checking: step.batch.started.elapsed(), elapsed: lap };
            let next = sequence.tokens.last().copied();
            drafting.learn(accepted, next, step.batch.is_decode.then_some(time));
        }
        match outcome {
            Ok(None) => {}
            Ok(Some(reason)) => {
                reply.finish(commands.entity(run.sequence), Some(&mut generator), reason, counters);
            }
            Err(error) => reply.fail(commands.entity(run.sequence), error),
        }
    }
    Ok(())
}
