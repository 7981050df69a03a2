//! N-gram (prompt) lookup: drafting by continuing an earlier match in the same sequence.

use bevy_ecs::prelude::*;

use super::{Drafting, pace::ConfidenceBucket};
use crate::{
    kv::KvCache,
    request::Draft,
    sequences::{Admitted, Generator, MemoryPool, Reply, Sequence},
    step::Throttle,
};

/// A match of this many tokens is as good as any longer one.
const SURE_MATCH: usize = 6;
/// How far back to look, so that a step's cost does not grow with the context.
const HORIZON: usize = 8192;

/// Looks up draft tokens for each reply that has a new token, as far as the step has rows to spare.
pub(crate) fn look_up_drafts(
    pool: MemoryPool,
    throttle: Res<Throttle>,
    admitted: Query<(), With<Admitted>>,
    mut replies: Query<
        (&mut Sequence, &KvCache, &mut Drafting, &Reply, &mut Generator),
        With<Admitted>,
    >,
) -> Result {
    // A speed limit asks for an even pace, but a speculative pass yields its tokens all at once.
    if throttle.interval.is_some() {
        return Ok(());
    }
    let company = admitted.count();
    let waiting: usize = replies.iter().map(|(sequence, ..)| sequence.drafted).sum();
    let mut rows = pool.most_outputs()?.saturating_sub(company + waiting);
    for (mut sequence, kv, mut drafting, reply, mut generator) in &mut replies {
        if drafting.source == Draft::Model || !drafting.open(&sequence, kv, reply, company) {
            continue;
        }
        let (limit, mut chance) = (generator.limit.min(pool.plan.0.context), 1.0);
        // A head does better than a short match.
        let least = if drafting.source == Draft::Head { SURE_MATCH } else { 1 };
        while let Some((token, matched)) = continuation(&sequence.tokens, |token| {
            generator.may_draft(&pool.ids.text, sequence.drafts(), token)
        }) && matched >= least
        {
            let grade = ConfidenceBucket::new((matched - 1) as f32 / (SURE_MATCH - 1) as f32);
            chance *= drafting.pace.chance(grade);
            if rows == 0 || !drafting.wants(chance, &sequence, limit) {
                drafting.declined = Some((token, grade));
                break;
            }
            drafting.push(&mut sequence, token, grade);
            rows -= 1;
        }
    }
    Ok(())
}

/// The token that followed the longest, and then the latest, earlier match for the end of
/// `tokens`, and the length of that match. Only one that `is_allowed` will do.
fn continuation(tokens: &[u32], mut is_allowed: impl FnMut(u32) -> bool) -> Option<(u32, usize)> {
    let tokens = &tokens[tokens.len().saturating_sub(HORIZON)..];
    let (last, mut best) = (tokens.last()?, (0, 0));
    for end in (1..tokens.len()).rev().filter(|&end| tokens[end - 1] == *last) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let matched = pairs.take(SURE_MATCH).take_while(|(a, b)| a == b).count();
        if matched > best.1 && is_allowed(tokens[end]) {
            best = (tokens[end], matched);
        }
        if best.1 == SURE_MATCH {
            break;
        }
    }
    (best.1 > 0).then_some(best)
}

#[cfg(test)]
mod tests {
    use super::continuation;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(continuation(&[1, 2, 3, 9, 2, 4, 1, 2], |_| true), Some((3, 2)));
        assert_eq!(continuation(&[2, 3, 2, 4, 2], |_| true), Some((4, 1)));
        assert_eq!(continuation(&[1, 2, 3], |_| true), None);
    }

    #[test]
    fn a_shorter_match_stands_in_for_one_that_is_not_allowed() {
        assert_eq!(continuation(&[1, 2, 3, 9, 2, 4, 1, 2], |token| token != 3), Some((4, 1)));
    }
}
