//! Best-of-N: several replies to one prompt, of which the likeliest is kept.
//!
//! One sequence computes the prompt. The others are forked from it as its first logits come out,
//! and so share its KV pages and draw their first tokens from the same row. From there each is an
//! ordinary reply with a seed of its own, and leaves the batch when it ends.

use bevy_ecs::prelude::*;
use ganglion_kernels::PAGE_POSITIONS;
use ganglion_text::candidate_seed;

use super::draft::Drafting;
use crate::{
    Cancel, Update,
    world::{Admitted, Batch, Contest, Forks, KvCache, Reply, Run, Sequence, Ticket, Writer},
};

/// Makes the rest of a contest's candidates, once the first has logits to sample from.
///
/// They take no memory until they write. If the budget then has no room for all of them,
/// `make_room` sends the last back to wait.
pub(crate) fn fork(
    mut commands: Commands,
    mut batch: ResMut<Batch>,
    mut contests: Query<&mut Contest>,
    firsts: Query<(
        (Entity, &Forks, &Ticket, &Cancel),
        (&Sequence, &KvCache),
        (&Reply, &Writer, Option<&Drafting>),
    )>,
) -> Result {
    for ((first, forks, ticket, cancel), (sequence, kv), (reply, writer, drafting)) in &firsts {
        let has_logits = |run: &&Run| run.sequence == first && !run.outputs.is_empty();
        let Some(run) = batch.runs.iter().find(has_logits).cloned() else { continue };
        commands.entity(first).remove::<Forks>();
        let mut contest = contests.get_mut(forks.contest)?;
        for index in 1..contest.count {
            let mut writer = writer.clone();
            writer.sampling.seed = candidate_seed(writer.sampling.seed, index);
            let mut entity = commands.spawn_empty();
            let updates = contest.enter(entity.id(), writer.sampling.seed);
            entity.insert((
                Sequence { tokens: sequence.tokens.clone(), ..*sequence },
                kv.prefix(kv.len()),
                ticket.fork(index),
                Admitted::new(kv.len() / PAGE_POSITIONS),
                Reply { updates, ..*reply },
                cancel.clone(),
                writer,
            ));
            if let Some(drafting) = drafting {
                entity.insert(drafting.clone());
            }
            batch.runs.push(Run { sequence: entity.id(), ..run.clone() });
        }
    }
    Ok(())
}

/// Drops the candidates that have lost, and answers each request whose last has ended.
pub(crate) fn judge(
    mut commands: Commands,
    mut contests: Query<(Entity, &mut Contest, &Cancel)>,
    mut tickets: Query<&mut Ticket>,
) {
    for (entity, mut contest, cancel) in &mut contests {
        if contest.updates.is_closed() {
            cancel.cancel();
        }
        let leader = match contest.listen() {
            Ok(true) => contest.leader(),
            Ok(false) => None,
            // The best of the rest would be an answer that depends on what went wrong.
            Err(error) => {
                _ = contest.updates.send_blocking(Update::Failed(error));
                for entrant in &contest.entrants {
                    commands.entity(entrant.sequence).try_despawn();
                }
                commands.entity(entity).despawn();
                continue;
            }
        };
        let Some(leader) = leader else { continue };

        // Only the leader's KV cache can be of use to the next turn.
        for (index, entrant) in contest.entrants.iter().enumerate() {
            if index != leader && entrant.has_ended() {
                commands.entity(entrant.sequence).try_despawn();
            }
        }
        if let Ok(mut ticket) = tickets.get_mut(contest.entrants[leader].sequence) {
            ticket.owner.clone_from(&contest.owner);
        }
        if contest.entrants.iter().all(|entrant| entrant.has_ended()) {
            contest.announce(leader);
            commands.entity(entity).despawn();
        }
    }
}
