//! A nearest-neighbour predictor of expert choices, over the routes of recent tokens.
//!
//! Tokens that chose the same experts in the layers so far tend to agree in the remaining layers. Less
//! strongly, the tokens that follow them tend to agree too.

use std::{iter::successors, ops::Range};

use crate::{Pass, compute::Allocator};

/// How many tokens are remembered.
const TOKENS: usize = 256;
/// How many nearest neighbours vote.
const NEIGHBOURS: usize = 24;
/// How many of a step's rows are looked up, which bounds the cost of a large batch.
const QUERIES: usize = 8;
/// The weight given to "no recent token is similar". It equals that of a neighbour with a similarity of one third.
const NO_MATCH_WEIGHT: f32 = 0.1;

/// The rows that chose experts in one layer.
#[derive(Default)]
pub(super) struct Rows {
    /// Each one's sequence, and its part of `choices`.
    rows: Vec<(u32, Range<usize>)>,
    /// Experts, and the router's weights scaled to average one in each row.
    choices: Vec<(usize, f32)>,
}

/// One of the [`Rows`].
pub(super) struct Row<'a> {
    pub sequence: u32,
    pub choices: &'a [(usize, f32)],
}

impl Rows {
    pub fn fill(&mut self, pass: &Pass) {
        self.rows.clear();
        self.choices.clear();
        // An imported recording may have no weights.
        let tame = |weight: f32| if weight.is_finite() { weight.clamp(1e-9, 1e9) } else { 1.0 };
        for row in (0..pass.rows()).filter(|&row| pass.choices(row).len() > 0) {
            let total: f32 = pass.choices(row).map(|(_, weight)| tame(weight)).sum();
            let (start, scale) = (self.choices.len(), pass.choices(row).len() as f32 / total);
            self.choices.extend(pass.choices(row).map(|(expert, w)| (expert, tame(w) * scale)));
            let (sequence, _) = pass.position(row).unwrap_or_default();
            self.rows.push((sequence, start..self.choices.len()));
        }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Row<'_>> {
        let rows = self.rows.iter();
        rows.map(|(sequence, part)| Row {
            sequence: *sequence,
            choices: &self.choices[part.clone()],
        })
    }
}

/// The routes of the last [`TOKENS`] tokens, in a ring.
pub(super) struct History {
    experts: usize,
    active: usize,
    /// The decay of similarity per layer. Its half-life is about a fifth of the model's layers.
    kept: f32,
    /// `[layers][TOKENS][active]`. The number of experts stands for no choice.
    routes: Vec<u16>,
    /// Each slot's sequence.
    sequences: [u32; TOKENS],
    /// The slot of the next token of each slot's sequence.
    successors: [Option<u16>; TOKENS],
    /// How many tokens have been given a slot, and how many of those belong to this step.
    written: usize,
    fresh: usize,
    /// One for each of the step's last rows, last first. The first `asking` are in use.
    queries: Vec<Query>,
    asking: usize,
    /// What a match on each expert is worth, `[experts + 1]`. Zero between calls.
    worth: Vec<f32>,
}

/// One row's search for its neighbours.
#[derive(Clone)]
struct Query {
    /// Each slot's similarity to this row, and the score of a perfect match.
    likeness: [f32; TOKENS],
    perfect: f32,
    /// Slots and their weights, which sum to less than one.
    neighbours: [(usize, f32); NEIGHBOURS],
}

impl Query {
    const BLANK: Self =
        Self { likeness: [0.0; TOKENS], perfect: 0.0, neighbours: [(0, 0.0); NEIGHBOURS] };

    /// Picks the most alike slots, and weighs them by how far they stand out from the rest.
    fn elect(&mut self) {
        // Floats that are not negative sort as their bits do; the lowest bits carry the slot.
        let mut keys: [u32; TOKENS] = std::array::from_fn(|slot| {
            self.likeness[slot].to_bits() & !(TOKENS as u32 - 1) | slot as u32
        });
        let (_, &mut runner_up, best) = keys.select_nth_unstable(TOKENS - NEIGHBOURS - 1);
        // The order of a sum must not depend on how the standard library selects.
        best.sort_unstable();
        let scale = 1.0 / self.perfect.max(1e-9);
        let weigh = |key: u32| {
            let likeness = self.likeness[key as usize % TOKENS] * scale;
            likeness * likeness
        };
        let floor = weigh(runner_up);
        let scale =
            1.0 / (NO_MATCH_WEIGHT + best.iter().map(|&key| weigh(key) - floor).sum::<f32>());
        self.neighbours = std::array::from_fn(|rank| {
            (best[rank] as usize % TOKENS, (weigh(best[rank]) - floor) * scale)
        });
    }
}

impl History {
    pub fn declare(alloc: &mut Allocator, layers: usize, experts: usize, active: usize) -> Self {
        Self {
            experts,
            active,
            kept: layers as f32 / (layers as f32 + 4.0),
            routes: alloc.repeat(layers * TOKENS * active, |_| experts as u16),
            sequences: [0; TOKENS],
            successors: [None; TOKENS],
            written: 0,
            fresh: 0,
            queries: alloc.repeat(QUERIES, |_| Query::BLANK),
            asking: 0,
            worth: alloc.repeat(experts + 1, |_| 0.0),
        }
    }

    /// Gives a new step's rows their slots.
    pub fn begin(&mut self, decode: bool, rows: &Rows) {
        self.fresh = rows.len().min(TOKENS);
        for row in rows.iter().skip(rows.len() - self.fresh) {
            let slot = self.written % TOKENS;
            let before = (1..=self.written.min(TOKENS - 1))
                .map(|age| (self.written - age) % TOKENS)
                .find(|&other| self.sequences[other] == row.sequence);
            if let Some(before) = before {
                self.successors[before] = Some(slot as u16);
            }
            (self.sequences[slot], self.successors[slot]) = (row.sequence, None);
            self.written += 1;
        }
        // Of a prompt, only the last token has a successor still to come.
        self.asking = self.fresh.min(if decode { QUERIES } else { 1 });
        self.queries[..self.asking].fill(Query::BLANK);
    }

    /// Records a layer's routes, and updates the rows' nearest neighbours. A match is weighted by the
    /// `rarity` of its expert.
    pub fn record(&mut self, layer: usize, rows: &Rows, rarity: impl Fn(usize) -> f32) {
        let size = TOKENS * self.active;
        let routes = &mut self.routes[layer * size..][..size];
        // Rows are counted from the end, because a prompt's last layer may run only its last row.
        let slots = (1..=self.fresh).map(|age| (self.written - age) % TOKENS);
        let mut backwards = rows.iter().rev();
        for slot in slots.clone() {
            let route = &mut routes[slot * self.active..][..self.active];
            route.fill(self.experts as u16);
            let choices = backwards.next().into_iter().flat_map(|row| row.choices.iter().copied());
            route.iter_mut().zip(choices).for_each(|(to, (expert, _))| *to = expert as u16);
        }
        for (query, row) in self.queries[..self.asking].iter_mut().zip(rows.iter().rev()) {
            query.perfect *= self.kept;
            for (expert, weight) in row.choices.iter().copied() {
                self.worth[expert] = weight.sqrt() * rarity(expert);
                query.perfect += self.worth[expert];
            }
            for (likeness, route) in query.likeness.iter_mut().zip(routes.chunks(self.active)) {
                let shared: f32 = route.iter().map(|&expert| self.worth[expert as usize]).sum();
                *likeness = *likeness * self.kept + shared;
            }
            row.choices.iter().copied().for_each(|(expert, _)| self.worth[expert] = 0.0);
            // This step's own tokens have not reached the later layers.
            slots.clone().for_each(|slot| query.likeness[slot] = 0.0);
            query.elect();
        }
    }

    /// Writes to `votes`, `[experts + 1]`, the share of the rows expected to choose each of a
    /// layer's experts, on average over `steps`, where this step is zero. Returns the share left
    /// undecided.
    pub fn vote(&self, layer: usize, steps: Range<usize>, votes: &mut [f32]) -> f32 {
        votes.fill(0.0);
        let (mut undecided, share) = (1.0, 1.0 / (self.asking * steps.len()).max(1) as f32);
        for &(slot, weight) in self.queries[..self.asking].iter().flat_map(|row| &row.neighbours) {
            let line = successors(Some(slot), |&slot| self.successors[slot].map(usize::from));
            for voter in line.take(steps.end).skip(steps.start) {
                let route = &self.routes[(layer * TOKENS + voter) * self.active..][..self.active];
                route.iter().for_each(|&expert| votes[expert as usize] += weight * share);
                undecided -= weight * share;
            }
        }
        undecided
    }
}
