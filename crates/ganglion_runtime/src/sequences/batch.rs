//! Batch: choosing a step's rows.
//!
//! A step reads each weight from flash once, however many rows it has. So replies are batched together, and a
//! prompt is prefilled in chunks as large as the budget has activation memory for.

use bevy_ecs::prelude::*;
use ganglion_plan::Shape;
use ganglion_trace::recording::Row;

use super::{
    Admitted, Drafter, MemoryPool, MemoryPressure, Rank, Reply, Sequence, Ticket, draft::Drafting,
    scoring::PooledStates,
};
use crate::{
    kv::KvCache,
    step::{Batch, Fault, Run, Throttle},
};

/// The maximum number of prefill rows in a step while any reply is being decoded. When streaming from flash,
/// that many rows compute in about the time that the step's reads take.
const SHARED_CHUNK: usize = 64;
/// Those below the highest priority take part in one step of this many.
const LOW_PRIORITY_STRIDE: usize = 4;

/// Whether the step has rows, and nothing has gone wrong with it.
pub(crate) fn is_viable(batch: Res<Batch>, fault: Res<Fault>) -> bool {
    !batch.runs.is_empty() && !fault.is_raised()
}

/// What a sequence has yet to compute.
pub(crate) struct Pending {
    sequence: Entity,
    rank: Rank,
    /// Whether it is more than a reply's next token and the draft tokens after it.
    is_prompt: bool,
    first_output: usize,
    /// Whether its outputs are pooled, and so need no logits.
    is_pooled: bool,
    /// A position that its rows must not run past.
    stop: Option<usize>,
    /// How many tokens are left, if it is a client's prompt.
    client_backlog: Option<usize>,
}

/// The sequences that compete for this step's rows.
#[derive(Default, Resource)]
pub(crate) struct Contention {
    /// In the order in which they get rows.
    pending: Vec<Pending>,
    /// The most rows that prompts may take.
    prompt_rows: usize,
    /// The best-ranked sequence that was left out for lack of memory.
    pub starved: Option<Rank>,
    /// Whether KV caches have been dropped since the last step that ran.
    pub crowded: bool,
}

/// Lists the draft model's sequences while it is drafting, and otherwise the requests that are due. A
/// head that is drafting has the step to itself.
pub(crate) fn choose_sequences(
    pool: MemoryPool,
    drafters: Query<(Entity, &Sequence, &KvCache, &Drafter)>,
    requests: Query<(Entity, &Sequence, &KvCache, &Reply, &Ticket, &Admitted)>,
    pooled: Query<(), With<PooledStates>>,
    drafting: Query<&Drafting, With<Admitted>>,
    mut throttle: ResMut<Throttle>,
    mut batch: ResMut<Batch>,
    contention: ResMut<Contention>,
    mut turn: Local<usize>,
) {
    let Contention { pending, prompt_rows, starved, .. } = contention.into_inner();
    let max_rows =
        pool.plan.0.tuning.prefill_chunk.min(throttle.most_rows.unwrap_or(usize::MAX)).max(1);
    batch.restart(pool.ids.main);
    pending.clear();
    (*prompt_rows, *starved, throttle.wake) = (max_rows, None, None);
    if throttle.is_held() || drafting.iter().any(Drafting::awaits_head) {
        return;
    }
    for (entity, sequence, kv, _) in drafters.iter().filter(|(.., own)| own.chance.is_some()) {
        let first_output = sequence.tokens.len() - 1;
        let is_prompt = kv.len() < first_output;
        let (rank, stop) = (Rank::LAST, None);
        pending.push(Pending {
            sequence: entity,
            rank,
            is_prompt,
            first_output,
            is_pooled: false,
            stop,
            client_backlog: None,
        });
        batch.model = sequence.model;
    }
    if !pending.is_empty() {
        return;
    }

    let is_recurrent = pool.model().is_ok_and(|model| model.footprint.state > 0);
    let first = requests.iter().filter_map(|(_, _, _, reply, ..)| reply.due(&throttle)).min();
    let horizon = throttle.horizon(batch.started, first);
    for (entity, sequence, kv, reply, ticket, admitted) in
        requests.iter().filter(|(.., own)| !own.follows)
    {
        let is_prompt = match reply.is_by_token {
            true => kv.len() <= reply.first_output,
            false => !sequence.is_decoding(kv) || reply.usage.generated_tokens == 0,
        };
        if !is_prompt {
            *prompt_rows = max_rows.min(SHARED_CHUNK);
        }
        if let Some(due) = reply.due(&throttle).filter(|&due| !is_prompt && due > horizon) {
            throttle.wake = Some(throttle.wake.map_or(due, |wake| wake.min(due)));
        } else {
            let (rank, first_output) = (ticket.rank(), reply.first_output);
            // A preempted reply that is being recomputed passes its prompt's end, where a snapshot is due.
            let is_again = reply.usage.generated_tokens > 0 && kv.len() < sequence.prompt;
            // A window's snapshot can be taken once a chunk has passed its place, but not a state's.
            let divergence = admitted.divergence.filter(|_| is_recurrent);
            let stop = divergence.or(is_again.then_some(sequence.prompt));
            let next = (kv.len().max(first_output) + 1).min(sequence.tokens.len());
            let stop = stop.into_iter().chain(reply.is_by_token.then_some(next)).min();
            let left = sequence.tokens.len() - kv.len();
            let client_backlog = (is_prompt && ticket.client.is_some()).then_some(left);
            pending.push(Pending {
                sequence: entity,
                rank,
                is_prompt,
                first_output,
                is_pooled: pooled.contains(entity),
                stop,
                client_backlog,
            });
        }
    }
    *turn += usize::from(!pending.is_empty());
    if !turn.is_multiple_of(LOW_PRIORITY_STRIDE) {
        let highest = pending.iter().map(|pending| pending.rank.priority()).max();
        pending.retain(|pending| Some(pending.rank.priority()) == highest);
    }
    // In every other step the shortest of the clients' prompts goes first, so that a long one holds
    // up no short one, and is itself never starved.
    let is_shortest_first = !turn.is_multiple_of(2);
    pending.sort_unstable_by_key(|it| {
        (it.is_prompt, it.client_backlog.filter(|_| is_shortest_first), it.rank)
    });
}

/// Gives each sequence as many rows as there is memory for.
pub(crate) fn choose_rows(
    pool: MemoryPool,
    contention: ResMut<Contention>,
    pressure: Res<MemoryPressure>,
    sequences: Query<(&Sequence, &KvCache)>,
    mut batch: ResMut<Batch>,
) -> Result {
    let (footprint, own) = (&pool.model()?.footprint, &pool.models.get(batch.model)?.footprint);
    // The memory that the step may use if the cache shrinks to its minimum.
    let free = pool.free().saturating_sub(footprint.least_cache());
    // Under pressure too, a prompt takes nothing from pinned weights.
    let pinned = if pool.plan.0.pins_fixed { footprint.fixed } else { 0 };
    let spare = pressure.weight_limit.saturating_sub(pinned);
    let &mut Contention { ref pending, mut prompt_rows, ref mut starved, .. } =
        contention.into_inner();
    // The pages that the step needs, and pushes out of a sliding window.
    let mut passing = 0;

    for &Pending { sequence, rank, is_prompt, first_output, is_pooled, stop, .. } in pending {
        let (state @ Sequence { tokens, .. }, kv) = sequences.get(sequence)?;
        let (position, wanted) = (kv.len(), stop.unwrap_or(tokens.len()) - kv.len());
        let finals = |rows: usize| (position + rows).saturating_sub(first_output.max(position));
        let outputs = |rows: usize| if is_pooled { 0 } else { finals(rows) };
        let shape = |rows: usize| Shape {
            rows: batch.rows() + rows,
            outputs: batch.outputs.len() + outputs(rows),
        };
        let left = |rows| free.saturating_sub(batch.new_kv_bytes + kv.bytes_short(rows, own));
        let passed = |rows| passing + own.window.map_or(0, |it| it.passed_bytes(position, rows));
        // A chunk's temporary memory may take whatever nothing else needs, or else a third of the cache.
        let fits = |rows: usize| {
            let (bytes, left, passed) =
                (pool.plan.0.step_bytes(shape(rows)), left(rows), passed(rows));
            bytes <= left
                && (!is_prompt
                    || shape(rows).rows <= pool.plan.0.decode.rows
                    || bytes + passed <= pool.allowance((left + passed).min(spare)))
        };
        let rows = if !is_prompt {
            // Draft tokens are checked all at once.
            if fits(wanted) { wanted } else { 0 }
        } else if prompt_rows == 0 {
            continue;
        } else {
            let most = largest(wanted.min(prompt_rows), fits);
            // Chunks of about the same size.
            if most == 0 { 0 } else { wanted.div_ceil(wanted.div_ceil(most)) }
        };
        if rows == 0 {
            // One that only lacks room for its activations gets it when others have finished.
            if batch.runs.is_empty() || left(1) < pool.plan.0.step_bytes(batch.shape()) {
                *starved = Some(starved.map_or(rank, |other| other.min(rank)));
            }
            continue;
        }
        prompt_rows -= if is_prompt { rows } else { 0 };
        passing = passed(rows);
        batch.is_decode &= !is_prompt;
        batch.new_kv_bytes += kv.bytes_short(rows, own);
        let (row, output) = (batch.rows(), batch.outputs.len());
        batch.runs.push(Run {
            sequence,
            position,
            settled: state.settled(position),
            earlier: state.earlier(position),
            rows: row..row + rows,
            outputs: output..output + outputs(rows),
        });
        let last = |count: usize| (row + rows - count) as u32..(row + rows) as u32;
        batch.outputs.extend(last(outputs(rows)));
        batch.final_rows.extend(last(finals(rows)));
        let row = |(position, &token)| Row {
            sequence: rank.number() as u32,
            position,
            token: Some(token),
        };
        batch.rows.extend((position as u32..).zip(&tokens[position..][..rows]).map(row));
    }
    Ok(())
}

/// The largest number up to `most` that `fits`, or zero. `fits` must be monotonic.
fn largest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut good, mut bad) = (0, most + 1);
    while good + 1 < bad {
        let middle = good.midpoint(bad);
        *(if fits(middle) { &mut good } else { &mut bad }) = middle;
    }
    good
}
