//! A layer's router: what it takes in, how it scores the experts, and which it chooses.

use std::ops::Range;

use ganglion_kernels::{Inputs, Kernels};
use ganglion_model::{Architecture, Part, Routing, Scoring};

use crate::{
    step::{Choice, Normed, Residual},
    weights::ModelLayer,
};

/// What a sigmoid router adds to the sum that it divides its weights by.
const SIGMOID_SUM_FLOOR: f32 = 1e-6;

/// A layer's way of choosing experts.
#[derive(Clone, Copy)]
pub(crate) struct Router<'a> {
    layer: &'a ModelLayer,
    routing: Routing,
}

impl<'a> Router<'a> {
    pub fn of(layer: &'a ModelLayer) -> Option<Self> {
        Some(Self { layer, routing: layer.spec.ffn.routing? })
    }

    /// Its input for some `rows`: the clusters' own, unless it has a norm. It then takes the
    /// residual stream through that, in what `scratch` gives.
    pub fn inputs<'b>(
        self,
        kernels: Kernels,
        &Architecture { hidden, norm_eps, .. }: &Architecture,
        (residual, normed): (&Residual, &'b Normed),
        rows: Range<usize>,
        scratch: impl FnOnce() -> &'b mut [f32],
    ) -> Inputs<'b> {
        let norm @ [_, ..] = self.layer.vector(Part::RouterNorm) else {
            return normed.0.inputs(rows.end, hidden).starting_at(rows.start);
        };
        let own = &mut scratch()[..rows.len() * hidden];
        own.copy_from_slice(&residual.0.rows(rows.end, hidden)[rows.start * hidden..]);
        kernels.rms_norm_each(own, norm.len(), norm, norm_eps);
        let scale = (norm.len() as f32).sqrt().recip();
        own.iter_mut().for_each(|value| *value *= scale);
        Inputs::new(own, &[], hidden)
    }

    /// Turns rows of its matrix's products into the scores that experts are chosen by.
    pub fn score(self, kernels: Kernels, products: &mut [f32]) {
        self.layer.add_bias(kernels, Part::RouterBias, products);
        if self.routing.scoring == Scoring::Sigmoid {
            products.iter_mut().for_each(|score| *score = (1.0 + (-*score).exp()).recip());
            self.layer.add_bias(kernels, Part::ChoiceBias, products);
        }
    }

    /// Appends a row's highest-scoring experts to `choices`, best first. The lower index wins a tie.
    pub fn choose(self, row: u32, scores: &[f32], choices: &mut Vec<Choice>) {
        let (first, active) = (choices.len(), self.routing.active);
        for (expert, &weight) in (0..).zip(scores) {
            let chosen = &choices[first..];
            let above = chosen.iter().rposition(|choice| choice.weight >= weight);
            let place = above.map_or(0, |above| above + 1);
            if place < active {
                choices.truncate(first + active - 1);
                choices.insert(first + place, Choice { expert, row, weight });
            }
        }
        self.weigh(scores, &mut choices[first..]);
    }

    /// Replaces the scores of the `chosen` by their weights.
    fn weigh(self, scores: &[f32], chosen: &mut [Choice]) {
        let own =
            |part, choice: &Choice| self.layer.vector(part).get(choice.expert as usize).copied();
        let (peak, is_sigmoid) = (chosen[0].weight, self.routing.scoring == Scoring::Sigmoid);
        for choice in &mut *chosen {
            choice.weight = match is_sigmoid {
                true => choice.weight - own(Part::ChoiceBias, choice).unwrap_or(0.0),
                false => (choice.weight - peak).exp(),
            };
        }
        let sum: f32 = chosen.iter().map(|choice| choice.weight).sum();
        let total = match (is_sigmoid, self.routing.normalize) {
            (true, true) => sum + SIGMOID_SUM_FLOOR,
            (true, false) => 1.0,
            (false, true) => sum,
            (false, false) => scores.iter().map(|score| (score - peak).exp()).sum(),
        };
        for choice in chosen {
            choice.weight = choice.weight / total * own(Part::ExpertScale, choice).unwrap_or(1.0);
        }
    }
}
