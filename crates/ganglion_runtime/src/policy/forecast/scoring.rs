//! Computes each expert's heat from the history of router choices.

use std::{array::from_fn, ops::Range};

use super::{
    history::{History, Rows},
    logistic::{Features, Logistic, lift, sigmoid},
};
use crate::compute::Allocator;

/// The update rates of four moving averages, from the last step alone to about 64 steps.
const RATES: [f32; 4] = [1.0, 1.0 / 4.0, 1.0 / 12.0, 1.0 / 64.0];
/// A prompt predicts a reply's routes less well than the reply's own tokens do, so it counts as this many steps.
const PROMPT_STEPS: usize = 3;
/// How many times in a step each layer's heats are rewritten.
const REWRITES: usize = 4;
/// The steps, counted from this one, that stand for the time after a layer's next turn.
const LATER: Range<usize> = 2..5;
/// How many steps the logistic models remember.
const MEMORY: f32 = 64.0;

/// Scores the experts of a model's routed layers. It allocates only when it is made.
pub(super) struct Forecast {
    layers: usize,
    experts: usize,
    /// The share of tokens that would choose an expert if all were alike.
    even: f32,
    /// `[layers][experts]`.
    usage: Vec<Usage>,
    /// How many steps each layer's averages have seen.
    steps: Vec<f32>,
    /// Whether each layer's [`Usage::expected`] have been written since it last ran.
    pending: Vec<[bool; 2]>,
    history: History,
    /// For a layer's turn in this step, and in the next.
    models: [Logistic; 2],
    /// The layer last observed, and the rows in the last decode step.
    last_layer: usize,
    batch: usize,
    /// Scratch, `[experts + 1]`: the shares of rows and of router weight, and then votes and heats.
    shares: Vec<f32>,
    weights: Vec<f32>,
}

/// What is known of one expert.
#[derive(Clone)]
struct Usage {
    /// Its share of the router's weight at each of [`RATES`]; for the last, its share of rows.
    averages: [f32; 4],
    /// [`lift`] of each average.
    lifts: [f32; 4],
    /// The share that similar tokens last predicted, for each of [`Forecast::models`].
    expected: [f32; 2],
    /// The share expected in the few steps after its next turn.
    later: f32,
}

impl Usage {
    fn features(&self, model: usize, even: f32) -> Features {
        let ([last, _, lately, _], [_, short, medium, long]) = (self.averages, self.lifts);
        let expected = self.expected[model];
        [1.0, last, lately, short, medium, long, lift(expected, even), 2.0 * expected]
    }
}

impl Forecast {
    /// For `layers` routed layers, in which a row chooses `active` of `experts` (under 65,536).
    pub fn declare(alloc: &mut Allocator, layers: usize, experts: usize, active: usize) -> Self {
        let even = active as f32 / experts as f32;
        let usage =
            Usage { averages: [even; 4], lifts: [0.0; 4], expected: [even; 2], later: even };
        let guess = [lift(even, 1.0), 0.0, 0.0, 0.2, 0.2, 0.2, 0.5, 0.0];
        Self {
            layers,
            experts,
            even,
            usage: alloc.repeat(layers * experts, |_| usage.clone()),
            steps: alloc.repeat(layers, |_| 0.0),
            pending: alloc.repeat(layers, |_| [false; 2]),
            history: History::declare(alloc, layers, experts, active),
            models: from_fn(|_| Logistic::new(guess)),
            last_layer: usize::MAX,
            batch: 1,
            shares: alloc.repeat(experts + 1, |_| 0.0),
            weights: alloc.repeat(experts + 1, |_| 0.0),
        }
    }

    /// Takes in the router's choices, and calls `rewrite` with each layer whose heats have changed
    /// and its experts' heats. They are negative, and the coldest is the one to evict.
    ///
    /// Call it for each routed layer in order, numbered from zero, with a step's rows in the same
    /// order each time.
    pub fn observe(
        &mut self,
        layer: usize,
        decode: bool,
        rows: &Rows,
        mut rewrite: impl FnMut(usize, &[f32]),
    ) {
        if rows.len() == 0 {
            return;
        }
        let begins = layer <= std::mem::replace(&mut self.last_layer, layer);
        if begins {
            self.history.begin(decode, rows);
        }
        if decode {
            self.batch = rows.len();
        }
        self.learn(layer, decode, rows);
        let usage = &self.usage[layer * self.experts..];
        let rarity = |expert: usize| 1.0 / (usage[expert].averages[3] + self.even).sqrt();
        self.history.record(layer, rows, rarity);
        self.look_beyond(layer);

        // A prompt changes every layer's heats at once, and at first no layer has any.
        let first = begins && self.steps.iter().filter(|&&steps| steps > 0.0).count() == 1;
        let stride = if begins && !decode || first { 1 } else { self.layers.div_ceil(REWRITES) };
        for distance in (1..=self.layers).rev().step_by(stride) {
            let target = (layer + distance) % self.layers;
            let next = target <= layer;
            self.score(target, next, distance, if next { self.batch } else { rows.len() });
            rewrite(target, &self.weights[..self.experts]);
        }
    }

    /// Corrects the models by what a layer chose, and then updates its averages.
    fn learn(&mut self, layer: usize, decode: bool, rows: &Rows) {
        self.shares.fill(0.0);
        self.weights.fill(0.0);
        // The end of a prompt says more about the reply than its start does.
        let say = |age: usize| if decode { 1.0 } else { 1.0 / (age + PROMPT_STEPS) as f32 };
        let total: f32 = (0..rows.len()).map(say).sum();
        for (age, row) in rows.iter().rev().enumerate() {
            let share = say(age) / total;
            for (expert, weight) in row.choices.iter().copied() {
                self.shares[expert] += share;
                self.weights[expert] += share * weight;
            }
        }
        let usage = &mut self.usage[layer * self.experts..][..self.experts];
        let pending = std::mem::take(&mut self.pending[layer]);
        for model in (0..2).filter(|&model| decode && pending[model]) {
            let features = usage.iter().map(|usage| usage.features(model, self.even));
            let kept = 1.0 - 1.0 / (MEMORY * self.layers as f32);
            self.models[model].fit(features.zip(self.shares.iter().copied()), kept);
        }

        let steps = if decode { 1 } else { rows.len().min(PROMPT_STEPS) };
        self.steps[layer] += steps as f32;
        // An average with few samples is a plain mean, with a uniform prior worth one step.
        let least = steps as f32 / (self.steps[layer] + 1.0);
        let rates = RATES.map(|rate| (rate * steps as f32).min(1.0).max(least));
        for ((usage, &share), &weight) in usage.iter_mut().zip(&self.shares).zip(&self.weights) {
            let (old, new) = (usage.averages, [weight, weight, weight, share]);
            // The floor keeps clear of subnormal numbers, which are slow.
            usage.averages = from_fn(|i| (old[i] + rates[i] * (new[i] - old[i])).max(1e-9));
            usage.lifts = usage.averages.map(|average| lift(average, self.even));
        }
    }

    /// Sets [`Usage::later`] for a layer that has just run: half from its past use, half from similar tokens.
    fn look_beyond(&mut self, layer: usize) {
        let undecided = self.history.vote(layer, LATER, &mut self.shares);
        let usage = &mut self.usage[layer * self.experts..][..self.experts];
        for (usage, vote) in usage.iter_mut().zip(&self.shares) {
            let [_, short, medium, long] = usage.averages;
            let habit = (short + medium + long) / 3.0;
            usage.later = (0.5 * (habit + vote + undecided * long)).min(1.0);
        }
    }

    /// Writes to `weights` the heats of a layer that runs with `rows` rows in `distance` layers.
    fn score(&mut self, layer: usize, next: bool, distance: usize, rows: usize) {
        let (model, wait) = (usize::from(next), distance as f32 / self.layers as f32);
        let undecided = self.history.vote(layer, model..model + 1, &mut self.shares);
        self.pending[layer][model] = true;
        let usage = &mut self.usage[layer * self.experts..][..self.experts];
        for ((usage, vote), heat) in usage.iter_mut().zip(&self.shares).zip(&mut self.weights) {
            usage.expected[model] = vote + undecided * usage.averages[3];
            *heat = self.models[model].logit(&usage.features(model, self.even));
        }
        for (usage, heat) in usage.iter().zip(&mut self.weights) {
            let (first, second) = (any(sigmoid(*heat), rows), any(usage.later, self.batch));
            // Keep it for one turn, or for a second if the first misses: whichever pays better.
            let twice = (wait + 1.0 - first) / (first + (1.0 - first) * second);
            *heat = -(wait / first).min(twice);
        }
    }
}

/// Roughly the chance that any of `rows` rows chooses what a `share` of rows choose.
fn any(share: f32, rows: usize) -> f32 {
    rows as f32 * share / (1.0 + (rows as f32 - 1.0) * share)
}
