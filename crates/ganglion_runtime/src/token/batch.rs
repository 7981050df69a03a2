//! Batch: choosing a step's rows.
//!
//! A step over weights that are on flash reads them once however many rows it has, so a prompt
//! goes in chunks as large as the budget can spare activations for.

use std::time::Instant;

use bevy_ecs::prelude::*;
use ganglion_plan::Shape;

use crate::world::{Batch, Drafter, Fault, KvCache, Model, Reply, Run, Sequence, Settings};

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
    settings: Res<Settings>,
    models: Query<&Model>,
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

    let Batch { model, runs, tokens, outputs, started } = &mut *batch;
    (*model, *started) =
        (settings.draft.filter(|_| drafting).unwrap_or(settings.model), Instant::now());
    runs.clear();
    tokens.clear();
    outputs.clear();
    let allowance = allowance(&settings, &models, models.get(*model)?, &pending)?;
    for &Pending { sequence, position, end, first_output } in &*pending {
        let shape = |rows: usize| Shape {
            rows: tokens.len() + rows,
            outputs: outputs.len() + (position + rows).saturating_sub(first_output.max(position)),
        };
        let fits = |rows: &usize| {
            let shape = shape(*rows);
            shape.rows <= settings.max_rows
                && settings.plan.widths.step_bytes(shape.union(settings.plan.decode)) <= allowance
        };
        let most = (1..=(end - position).min(settings.max_rows)).take_while(fits).count();
        let drafted = sequences.get(sequence)?.1.drafted > 0;
        let rows = match most {
            // Guesses are checked all at once.
            _ if drafted && runs.is_empty() => end - position,
            most if most == 0 || (drafted && most < end - position) => continue,
            most => (end - position).div_ceil((end - position).div_ceil(most)),
        };
        let shape = shape(rows);
        runs.push(Run {
            sequence,
            position,
            rows: tokens.len()..shape.rows,
            outputs: outputs.len()..shape.outputs,
        });
        outputs.extend((shape.rows - (shape.outputs - outputs.len())) as u32..shape.rows as u32);
        tokens.extend(&sequences.get(sequence)?.1.tokens[position..][..rows]);
    }
    Ok(())
}

/// How much the step's activations may take: what nothing else wants, or else a third of the cache.
fn allowance(
    settings: &Settings,
    models: &Query<&Model>,
    running: &Model,
    pending: &[Pending],
) -> Result<usize> {
    let footprint = &models.get(settings.model)?.footprint;
    let growth = pending.iter().map(|pending| {
        running.footprint.kv_cache(pending.end - pending.position) + running.footprint.kv_page
    });
    let free =
        settings.plan.pool.saturating_sub(models.iter().map(Model::kv_bytes).chain(growth).sum());
    let spare = free
        .saturating_sub(footprint.whole_cache())
        .max(free.saturating_sub(footprint.least_cache()) / 3);
    Ok(spare.max(settings.plan.widths.step_bytes(settings.plan.decode)))
}
