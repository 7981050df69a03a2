//! Top-k, top-p and min-p without sorting the vocabulary. One pass collects the logits above a
//! floor, which rises as better ones are found; only those are sorted.

use std::cmp::Ordering;

use super::{Candidate, Sampling, candidates, scan};

/// Logits are compared with the floor this many at a time.
const ROW: usize = 32;

#[derive(Debug, Clone, Default)]
pub(super) struct Shortlist(Vec<Candidate>);

impl Shortlist {
    /// The tokens that survive the settings' cuts, likeliest first. `max` is the highest logit.
    pub(super) fn select(&mut self, settings: &Sampling, logits: &[f32], max: f32) -> &[Candidate] {
        let Sampling { temperature, top_k, top_p, min_p, .. } = *settings;
        let weight = |candidate: &Candidate| ((candidate.logit - max) / temperature).exp();

        let mass = if (1..logits.len()).contains(&top_k) {
            self.collect(logits, f32::NEG_INFINITY, top_k);
            self.0.iter().map(weight).sum()
        } else {
            let mass = scan::mass(logits, max, temperature);
            // Tokens lighter than this cannot together outweigh the tail that top-p cuts off.
            let negligible = (1.0 - top_p) * mass / logits.len() as f32;
            let floor = max + temperature * negligible.max(min_p).min(1.0).ln();
            self.collect(logits, floor.next_down(), logits.len());
            mass
        };

        let mut before = 0.0;
        let kept = self.0.iter().map(weight).take_while(|&weight| {
            let in_nucleus = top_p == 1.0 || before < top_p * mass;
            before += weight;
            in_nucleus && weight >= min_p
        });
        &self.0[..kept.count().max(1)]
    }

    /// The `count` highest logits, likeliest first.
    pub(super) fn likeliest(&mut self, logits: &[f32], count: usize) -> &[Candidate] {
        self.0.clear();
        if count > 0 {
            self.collect(logits, f32::NEG_INFINITY, count.min(logits.len()));
        }
        &self.0
    }

    /// Gathers and sorts the best `limit` of the logits above `floor`.
    fn collect(&mut self, logits: &[f32], mut floor: f32, limit: usize) {
        let list = &mut self.0;
        list.clear();
        list.reserve_exact(logits.len().min(2 * limit + ROW));
        let (rows, tail) = logits.as_chunks::<ROW>();
        for (index, row) in rows.iter().enumerate() {
            if !row.iter().fold(false, |any, &logit| any | (logit > floor)) {
                continue;
            }
            list.extend(candidates(row, index * ROW).filter(|candidate| candidate.logit > floor));
            if list.len() >= 2 * limit {
                floor = list.select_nth_unstable_by(limit - 1, likeliest_first).1.logit;
                list.truncate(limit);
            }
        }
        list.extend(candidates(tail, rows.len() * ROW).filter(|candidate| candidate.logit > floor));
        list.sort_unstable_by(likeliest_first);
        list.truncate(limit);
    }
}

fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    // Adding zero turns -0 into 0, so that the two tie.
    (b.logit + 0.0).total_cmp(&(a.logit + 0.0)).then(a.token.cmp(&b.token))
}
