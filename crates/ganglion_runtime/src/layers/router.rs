//! A layer's router: what it takes in, how it scores the experts, and which it chooses.

use std::ops::Range;

use ganglion_kernels::{Inputs, Kernels};
use ganglion_model::{Architecture, ExpertGroups, Part, Routing, Scoring};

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

    /// The router's input for `rows`. That is normally the clusters' input. A router that comes before the
    /// mixer or has its own norm reads the residual stream instead, normalised into the buffer that `scratch`
    /// gives.
    pub fn inputs<'b>(
        self,
        kernels: Kernels,
        &Architecture { hidden, norm_eps, .. }: &Architecture,
        (residual, normed): (&'b Residual, &'b Normed),
        rows: Range<usize>,
        scratch: impl FnOnce() -> &'b mut [f32],
    ) -> Inputs<'b> {
        if self.routing.before_mixer {
            return Inputs::new(residual.0.rows(rows.end, hidden), &[], hidden)
                .starting_at(rows.start);
        }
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
        if let Some(groups) = self.routing.groups {
            products.chunks_mut(self.routing.experts).for_each(|row| keep_best_groups(groups, row));
        }
    }

    /// Appends a row's experts to `choices`, best first.
    pub fn choose(self, row: u32, scores: &[f32], choices: &mut Vec<Choice>) {
        let first = choices.len();
        self.top_k(row, scores, choices);
        let scale = self.scale(scores, &choices[first..]);
        choices[first..].iter_mut().for_each(|it| it.weight = scale.weight(it.expert, it.weight));
    }

    /// Appends the experts with the highest `values`, each with its value for a weight. The lower
    /// index wins a tie.
    pub fn top_k(self, row: u32, values: &[f32], choices: &mut Vec<Choice>) {
        let (first, active) = (choices.len(), self.routing.active);
        for (expert, &weight) in (0..).zip(values) {
            let chosen = &choices[first..];
            let above = chosen.iter().rposition(|choice| choice.weight >= weight);
            let place = above.map_or(0, |above| above + 1);
            if place < active {
                choices.truncate(first + active - 1);
                choices.insert(first + place, Choice { expert, row, weight });
            }
        }
    }

    /// How `scores` become weights, in a row whose highest are those of the `best`, in order.
    pub fn scale(self, scores: &[f32], best: &[Choice]) -> Scale<'a> {
        let peak = scores[best[0].expert as usize];
        let mut scale = Scale { router: self, peak, mean: 0.0, total: 1.0 };
        let affinity = |it: &Choice| scale.affinity(it.expert, scores[it.expert as usize]);
        let sum: f32 = best.iter().map(affinity).sum();
        scale.mean = sum / best.len() as f32;
        scale.total = match (self.routing.scoring == Scoring::Sigmoid, self.routing.normalize) {
            (true, true) => sum + SIGMOID_SUM_FLOOR,
            (true, false) => 1.0,
            (false, true) => sum,
            (false, false) => scores.iter().map(|score| (score - peak).exp()).sum(),
        };
        scale
    }
}

/// Lowers the `scores` outside the best groups below all the others. They stay finite, for a policy.
fn keep_best_groups(groups: ExpertGroups, scores: &mut [f32]) {
    let (size, mut ranked) = (scores.len() / groups.count, [(0.0, 0); ExpertGroups::MOST]);
    for (index, group) in scores.chunks(size).enumerate() {
        let best_two =
            |[first, second]: [f32; 2], &it: &f32| [first.max(it), second.max(first.min(it))];
        ranked[index] = (group.iter().fold([f32::MIN; 2], best_two).iter().sum(), index);
    }
    let ranked = &mut ranked[..groups.count];
    ranked.sort_unstable_by(|a: &(f32, usize), b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    let lowest = scores.iter().copied().fold(f32::MAX, f32::min) - 1.0;
    ranked[groups.active..]
        .iter()
        .for_each(|&(_, index)| scores[index * size..][..size].fill(lowest));
}

/// Converts one row's scores to its experts' weights.
#[derive(Clone, Copy)]
pub(crate) struct Scale<'a> {
    router: Router<'a>,
    peak: f32,
    /// The mean affinity of the experts that the router chooses.
    mean: f32,
    total: f32,
}

impl Scale<'_> {
    /// What an expert's output is multiplied by.
    pub fn weight(self, expert: u32, score: f32) -> f32 {
        self.affinity(expert, score) / self.total
            * self.own(Part::ExpertScale, expert).or(self.router.routing.scale).unwrap_or(1.0)
    }

    /// A score in units of a chosen expert's mean weight, whatever the kind of router.
    pub fn relative(self, score: f32) -> f32 {
        let value = if self.is_sigmoid() { score } else { (score - self.peak).exp() };
        value / self.mean.max(f32::MIN_POSITIVE)
    }

    /// An expert's weight before it is normalized.
    fn affinity(self, expert: u32, score: f32) -> f32 {
        match self.is_sigmoid() {
            true => score - self.own(Part::ChoiceBias, expert).unwrap_or(0.0),
            false => (score - self.peak).exp(),
        }
    }

    fn is_sigmoid(self) -> bool {
        self.router.routing.scoring == Scoring::Sigmoid
    }

    fn own(self, part: Part, expert: u32) -> Option<f32> {
        self.router.layer.vector(part).get(expert as usize).copied()
    }
}
