//! Which rows go through which expert of the current layer.

use std::ops::Range;

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_kernels::Kernels;
use ganglion_model::{Part, Routing, Scoring};

pub(crate) use ganglion_trace::recording::Choice;

use super::{Batch, Buffer, CurrentLayer, ModelLayer};
use crate::cache::{ClusterMap, LayerClusters};

#[derive(Default, Resource)]
pub(crate) struct Routes {
    /// The router's scores, `[rows][experts]`.
    pub scores: Buffer<f32>,
    /// By row, best first.
    pub choices: Vec<Choice>,
    /// Where each expert's part of `rows` and `weights` ends.
    ends: Vec<usize>,
    /// Rows of the batch, by expert and then in order.
    pub rows: Vec<u32>,
    /// What the expert's output is multiplied by, for each of `rows`.
    pub weights: Vec<f32>,
    /// Empty, or for each of the layer's clusters whether it is not needed whole, though its expert
    /// was chosen: none of its neurons is needed, or they are found one by one.
    pub passed_over: Vec<bool>,
    /// Empty, or for each of the layer's clusters whether an accelerator computes it from its own copy.
    pub accelerated: Vec<bool>,
}

/// The clusters that the current layer's routes lead to.
#[derive(SystemParam)]
pub(crate) struct Needs<'w, 's> {
    pub batch: Res<'w, Batch>,
    pub routes: Res<'w, Routes>,
    current: Res<'w, CurrentLayer>,
    maps: Query<'w, 's, &'static ClusterMap>,
}

impl Needs<'_, '_> {
    pub fn layer(&self) -> usize {
        self.current.0.0
    }

    pub fn layers(&self) -> &[LayerClusters] {
        self.maps.get(self.batch.model).map_or(&[], |map| &map.0)
    }

    /// Each once, in the order of the pack.
    pub fn clusters(&self) -> impl Iterator<Item = Entity> {
        let experts = self.layers()[self.layer()].experts.iter().enumerate();
        let experts = experts.scan(0, |first, (expert, clusters)| {
            *first += clusters.len();
            Some((expert, (*first - clusters.len()..).zip(clusters)))
        });
        let chosen = experts.filter(|(expert, _)| !self.routes.of(*expert).is_empty());
        let whole = |&(index, _): &(usize, _)| {
            self.routes.passed_over.get(index) != Some(&true) && !self.routes.is_accelerated(index)
        };
        chosen.flat_map(|(_, clusters)| clusters).filter(whole).map(|(_, &cluster)| cluster)
    }
}

impl Routes {
    /// An expert's part of `rows` and `weights`.
    pub fn of(&self, expert: usize) -> Range<usize> {
        expert.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[expert]
    }

    pub fn is_accelerated(&self, cluster: usize) -> bool {
        self.accelerated.get(cluster) == Some(&true)
    }

    /// A row's part of `choices`.
    pub fn of_row(&self, row: usize) -> &[Choice] {
        let start = self.choices.partition_point(|choice| (choice.row as usize) < row);
        let own = self.choices[start..].iter().take_while(|choice| choice.row as usize == row);
        &self.choices[start..][..own.count()]
    }

    /// Works out the rest from `choices`.
    pub fn sort(&mut self, experts: usize) {
        let choices = &self.choices;
        self.passed_over.clear();
        self.accelerated.clear();
        self.ends.clear();
        self.ends.resize(experts, 0);
        choices.iter().for_each(|choice| self.ends[choice.expert as usize] += 1);
        let mut start = 0;
        for count in &mut self.ends {
            start += std::mem::replace(count, start);
        }
        self.rows.resize(choices.len(), 0);
        self.weights.resize(choices.len(), 0.0);
        for choice in choices {
            let end = &mut self.ends[choice.expert as usize];
            (self.rows[*end], self.weights[*end]) = (choice.row, choice.weight);
            *end += 1;
        }
    }
}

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

    /// Its own input from rows of the `residual` stream, for a router that has a norm.
    pub fn normalize(self, kernels: Kernels, residual: &[f32], epsilon: f32, out: &mut [f32]) {
        let norm = self.layer.vector(Part::RouterNorm);
        out.copy_from_slice(residual);
        kernels.rms_norm_each(out, norm.len(), norm, epsilon);
        let scale = (norm.len() as f32).sqrt().recip();
        out.iter_mut().for_each(|value| *value *= scale);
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
