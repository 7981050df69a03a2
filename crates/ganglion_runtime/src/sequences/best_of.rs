//! Best-of-N: several replies to one prompt, of which the likeliest is kept.
//!
//! One sequence computes the prompt. The others are forked from it as its first logits come out,
//! and so share its KV pages and draw their first tokens from the same row. From there each is an
//! ordinary reply with a seed of its own, and leaves the batch when it ends.

use bevy_ecs::prelude::*;
use ganglion_kernels::PAGE_POSITIONS;
use ganglion_text::candidate_seed;

use super::{Admitted, BestOf, Forks, Generator, Reply, Sequence, Ticket, draft::Drafting};
use crate::{
    kv::KvCache,
    request::{Cancel, Update},
    step::{Batch, Run},
};

/// Makes the rest of a best-of request's candidates, once the first has logits to sample from.
///
/// They take no memory until they write. If the budget then has no room for all of them, `make_room` preempts the last.
pub(crate) fn fork(
    mut commands: Commands,
    mut batch: ResMut<Batch>,
    mut requests: Query<&mut BestOf>,
    firsts: Query<(
        (Entity, &Forks, &Ticket, &Cancel),
        (&Sequence, &KvCache),
        (&Reply, &Generator, Option<&Drafting>),
    )>,
) -> Result {
    for ((first, forks, ticket, cancel), (sequence, kv), (reply, generator, drafting)) in &firsts {
        let has_logits = |run: &&Run| run.sequence == first && !run.outputs.is_empty();
        let Some(run) = batch.runs.iter().find(has_logits).cloned() else { continue };
        commands.entity(first).remove::<Forks>();
        let mut best_of = requests.get_mut(forks.best_of)?;
        for index in 1..best_of.count {
            let mut generator = generator.clone();
            generator.sampling.seed = candidate_seed(generator.sampling.seed, index);
            let mut entity = commands.spawn_empty();
            let updates = best_of.enter(entity.id(), generator.sampling.seed);
            entity.insert((
                Sequence { tokens: sequence.tokens.clone(), ..*sequence },
                kv.prefix(kv.len()),
                ticket.fork(index),
                Admitted::new(kv.len() / PAGE_POSITIONS),
                Reply { updates, ..*reply },
                cancel.clone(),
                generator,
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
pub(crate) fn choose_best(
    mut commands: Commands,
    mut requests: Query<(Entity, &mut BestOf, &Cancel)>,
    mut tickets: Query<&mut Ticket>,
) {
    for (entity, mut best_of, cancel) in &mut requests {
        if best_of.updates.is_closed() {
            cancel.cancel();
        }
        let leader = match best_of.listen() {
            Ok(true) => best_of.leader(),
            Ok(false) => None,
            // Choosing among the other candidates would make the answer depend on the failure.
            Err(error) => {
                _ = best_of.updates.send_blocking(Update::Failed(error));
                for contender in &best_of.contenders {
                    commands.entity(contender.sequence).try_despawn();
                }
                commands.entity(entity).despawn();
                continue;
            }
        };
        let Some(leader) = leader else { continue };

        // Only the leader's KV cache can be of use to the next turn.
        for (index, contender) in best_of.contenders.iter().enumerate() {
            if index != leader && contender.has_ended() {
                commands.entity(contender.sequence).try_despawn();
            }
        }
        if let Ok(mut ticket) = tickets.get_mut(best_of.contenders[leader].sequence) {
            ticket.owner.clone_from(&best_of.owner);
        }
        if best_of.contenders.iter().all(|contender| contender.has_ended()) {
            best_of.announce(leader);
            commands.entity(entity).despawn();
        }
    }
}
