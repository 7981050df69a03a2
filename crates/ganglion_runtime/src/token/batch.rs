//! Batch: choosing a step's rows.
//!
//! A step over weights that are on flash reads them once however many rows it has, so a prompt
//! goes in chunks as large as the budget can spare activations for.

use std::time::Instant;

use bevy_ecs::prelude::*;
use ganglion_plan::Shape;

use crate::{
    Error,
    world::{Batch, Drafter, Fault, KvCache, Ledger, Reply, Run, Sequence},
};

/// Whether the step has rows, and nothing has gone wrong with it.
pub(crate) fn is_viable(batch: Res<Batch>, fault: Res<Fault>) -> bool {
    !batch.runs.is_empty() && !fault.is_raised()
}

/// What a sequence has yet to compute.
pub(crate) struct Pending {
    sequence: Entity,
    position: usize,
    end: usize,
    first_output: usize,
}

/// Fills the batch for the draft model while it is drafting, and otherwise for the main one.
pub(crate) fn choose_rows(
    ledger: Ledger,
    sequences: Query<(Entity, &Sequence, &KvCache, AnyOf<(&Reply, &Drafter)>)>,
    mut batch: ResMut<Batch>,
    mut pending: Local<Vec<Pending>>,
) -> Result {
    let drafting = sequences
        .iter()
        .any(|(.., (_, drafter))| drafter.is_some_and(|drafter| drafter.chance.is_some()));
    pending.clear();
    for (entity, sequence, kv, role) in &sequences {
        let first_output = match role {
            (Some(reply), _) if !drafting => reply.first_output,
            (_, Some(Drafter { chance: Some(_), .. })) => sequence.tokens.len() - 1,
            _ => continue,
        };
        pending.push(Pending {
            sequence: entity,
            position: kv.len(),
            end: sequence.tokens.len(),
            first_output,
        });
    }
    // Replies that are streaming come before prompts.
    pending.sort_unstable_by_key(|pending| (pending.end - pending.position, pending.sequence));

    let settings = &*ledger.settings;
    let Batch { model, runs, tokens, outputs, started } = &mut *batch;
    (*model, *started) =
        (settings.draft.filter(|_| drafting).unwrap_or(settings.model), Instant::now());
    runs.clear();
    tokens.clear();
    outputs.clear();
    let (footprint, kv_page) = (
        &ledger.models.get(settings.model)?.footprint,
        ledger.models.get(*model)?.footprint.kv_page,
    );
    let spare_cache = footprint.whole_cache() - footprint.least_cache();
    // What the step may take in all, by leaving the cache its least.
    let mut free = ledger.free().saturating_sub(footprint.least_cache());

    for &Pending { sequence, position, end, first_output } in &*pending {
        let (_, Sequence { tokens: all, drafted, .. }, kv, _) = sequences.get(sequence)?;
        let shape = |rows: usize| Shape {
            rows: tokens.len() + rows,
            outputs: outputs.len() + (position + rows).saturating_sub(first_output.max(position)),
        };
        // Activations may take what nothing else wants, or else a third of the cache.
        let fits = |&rows: &usize| {
            let (left, bytes) = (
                free.saturating_sub(kv.pages_short(rows) * kv_page),
                ledger.step_bytes(shape(rows)),
            );
            bytes <= left
                && (settings.plan.decode.holds(shape(rows))
                    || bytes <= (left / 3).max(left.saturating_sub(spare_cache)))
        };
        let wanted = end - position;
        let rows = if *drafted > 0 {
            // Guesses are checked all at once.
            Some(wanted).filter(fits)
        } else {
            let most = (1..=wanted.min(settings.max_rows.saturating_sub(tokens.len())))
                .take_while(fits)
                .last();
            most.map(|most| wanted.div_ceil(wanted.div_ceil(most)))
        };
        let Some(rows) = rows else { continue };

        let shape = shape(rows);
        free -= kv.pages_short(rows) * kv_page;
        runs.push(Run {
            sequence,
            position,
            rows: tokens.len()..shape.rows,
            outputs: outputs.len()..shape.outputs,
        });
        outputs.extend((shape.rows - (shape.outputs - outputs.len())) as u32..shape.rows as u32);
        tokens.extend(&all[position..][..rows]);
    }
    Ok(())
}

/// If no live sequence had room for a row, frees the KV caches that are only kept to save time.
/// Failing that, it ends the request that has the least to lose.
pub(crate) fn make_room(
    mut commands: Commands,
    batch: Res<Batch>,
    replies: Query<(Entity, &Reply)>,
    dispensable: Query<Entity, (With<Sequence>, Without<Reply>)>,
) {
    if !batch.runs.is_empty() {
        return;
    }
    let Some((youngest, reply)) =
        replies.iter().min_by_key(|(_, reply)| reply.usage.generated_tokens)
    else {
        return;
    };
    if dispensable.is_empty() {
        reply.fail(commands.entity(youngest), Error::NoRoom);
    }
    dispensable.iter().for_each(|sequence| commands.entity(sequence).despawn());
}
