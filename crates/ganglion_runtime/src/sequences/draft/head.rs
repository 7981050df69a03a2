//! Drafting with an MTP (multi-token prediction) head, which takes its own steps between the model's. Each
//! step has a row for every reply that wants another draft token, and reads that reply's KV cache without
//! adding to it.

use std::{fmt, sync::Arc};

use bevy_ecs::prelude::*;
use ganglion_plan::Shape;
use ganglion_trace::recording::Row;

use super::Drafting;
use crate::{
    kv::KvCache,
    request::Draft,
    sequences::{Admitted, Generator, MemoryPool, Sequence, SharedSampler, Ticket},
    step::{Batch, Fault, FinalState, Logits, Run, Throttle},
};

/// A head's progress in drafting for a reply's next pass.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum HeadTurn {
    Due,
    /// With the chance that all its draft tokens so far are right.
    Drafting(f32),
    Over,
}

/// A callback that is given a reply's tokens and the head's logits for the next position. While it is set,
/// the head always drafts its maximum length, so that it can be compared with another engine's.
#[derive(Clone, Resource)]
pub struct HeadWatcher(Arc<Watch>);

type Watch = dyn Fn(&[u32], &[f32]) + Send + Sync;

impl HeadWatcher {
    /// Wraps `watch`, which is called on the engine's thread.
    pub fn new(watch: impl Fn(&[u32], &[f32]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(watch))
    }
}

impl fmt::Debug for HeadWatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HeadWatcher").finish_non_exhaustive()
    }
}

impl Drafting {
    /// Whether a head is to make a draft token for it in the next step.
    pub(in crate::sequences) fn awaits_head(&self) -> bool {
        matches!(self.head, HeadTurn::Drafting(_))
    }

    /// Continues drafting if another token is worthwhile or `forced`. `chance` is that of all drafts so far
    /// being accepted.
    fn go_on(&mut self, chance: f32, forced: bool, sequence: &Sequence, limit: usize) {
        let next = if forced { f32::INFINITY } else { chance * self.pace.blind_chance() };
        let is_wanted = self.wants(next, sequence, limit);
        self.head = if is_wanted { HeadTurn::Drafting(chance) } else { HeadTurn::Over };
    }
}

/// Starts the head for each reply that has a new token, and for which lookup found no draft.
pub(crate) fn start_heads(
    pool: MemoryPool,
    watcher: Option<Res<HeadWatcher>>,
    mut replies: Query<
        (&Sequence, &KvCache, &Generator, &mut Drafting, &mut FinalState),
        With<Admitted>,
    >,
) {
    for (sequence, kv, generator, mut drafting, state) in &mut replies {
        if drafting.source != Draft::Head
            || drafting.company.is_none()
            || drafting.head != HeadTurn::Due
        {
            continue;
        }
        let FinalState { len, values, drafted } = state.into_inner();
        drafting.head = HeadTurn::Over;
        if sequence.drafted == 0 && *len == kv.len() {
            drafted.clone_from(values);
            drafting.go_on(
                1.0,
                watcher.is_some(),
                sequence,
                generator.limit.min(pool.plan.0.context),
            );
        }
    }
}

/// Gives a row to each reply that awaits the head, as far as this step and the model's next have room.
pub(crate) fn choose_head_rows(
    pool: MemoryPool,
    throttle: Res<Throttle>,
    admitted: Query<&Sequence, With<Admitted>>,
    mut replies: Query<(Entity, &Sequence, &KvCache, &Ticket, &mut Drafting), With<Admitted>>,
    mut batch: ResMut<Batch>,
) -> Result {
    let Some(head) = pool.ids.head.filter(|_| !throttle.is_held()) else { return Ok(()) };
    let (footprint, own) =
        (&pool.model()?.footprint, pool.models.get(head)?.architecture.head_layer());
    let taken: usize = admitted.iter().map(|sequence| 1 + sequence.drafted).sum();
    let spare = pool.most_outputs()?.saturating_sub(taken);
    let free = pool.free().saturating_sub(footprint.least_cache());
    for (entity, sequence, kv, ticket, mut drafting) in
        replies.iter_mut().filter(|it| it.4.awaits_head())
    {
        let (row, last) = (batch.rows(), sequence.tokens.len() - 1);
        // An assistant writes no keys, and stays at the position of its first token.
        let (position, bytes) = match own {
            Some(_) => (last, kv.bytes_short(last + 1 - kv.len(), footprint)),
            None => (kv.len(), 0),
        };
        let activations = pool.plan.0.step_bytes(Shape { rows: row + 1, outputs: row + 1 });
        if row >= spare
            || !sequence.is_decoding(kv)
            || batch.new_kv_bytes + bytes + activations > free
        {
            drafting.head = HeadTurn::Over;
            continue;
        }
        (batch.model, batch.layer, batch.is_head) = (head, own.unwrap_or(0), true);
        batch.new_kv_bytes += bytes;
        batch.runs.push(Run {
            sequence: entity,
            position,
            rows: row..row + 1,
            outputs: row..row + 1,
            settled: 0,
            earlier: sequence.earlier(last),
        });
        batch.outputs.push(row as u32);
        batch.final_rows.push(row as u32);
        let (sequence, token) = (ticket.rank().number() as u32, Some(sequence.tokens[last]));
        batch.rows.push(Row { sequence, position: position as u32, token });
    }
    Ok(())
}

/// Samples each reply's draft token, and empties the step so that later systems skip it. Drafts are optional,
/// so a fault only ends the drafting.
pub(crate) fn extend_head_drafts(
    pool: MemoryPool,
    logits: Res<Logits>,
    watcher: Option<Res<HeadWatcher>>,
    (mut batch, mut fault): (ResMut<Batch>, ResMut<Fault>),
    mut sampler: ResMut<SharedSampler>,
    mut replies: Query<(&mut Sequence, &mut Generator, &mut Drafting)>,
) -> Result {
    let (vocab, has_failed) =
        (pool.models.get(batch.model)?.architecture.vocab, fault.take().is_some());
    let shared = vocab.min(pool.model()?.architecture.vocab).min(pool.ids.text.vocab_len());
    batch.outputs.clear();
    for run in batch.runs.drain(..) {
        // It may have been cancelled during the step.
        let Ok((mut sequence, mut generator, mut drafting)) = replies.get_mut(run.sequence) else {
            continue;
        };
        let HeadTurn::Drafting(chance) = std::mem::replace(&mut drafting.head, HeadTurn::Over)
        else {
            continue;
        };
        if has_failed {
            continue;
        }
        let row = &logits.0.row(run.outputs.start, vocab)[..shared];
        watcher.iter().for_each(|watcher| watcher.0(&sequence.tokens, row));
        let reply = (&mut *sequence, &mut *generator);
        if let Some((_, own)) = drafting.sample((&mut sampler, &pool.ids.text), reply, row) {
            let limit = generator.limit.min(pool.plan.0.context);
            drafting.go_on(chance * own, watcher.is_some(), &sequence, limit);
        }
    }
    Ok(())
}
