//! Which rows go through which expert of the current layer.

use std::ops::Range;

use bevy_ecs::prelude::*;
use ganglion_model::Routing;

use super::Buffer;

#[derive(Default, Resource)]
pub(crate) struct Routes {
    /// The router's scores, `[rows][experts]`.
    pub scores: Buffer<f32>,
    /// Where each expert's part of `rows` and `weights` ends.
    ends: Vec<usize>,
    /// Rows of the batch, by expert and then in order.
    pub rows: Vec<u32>,
    /// What the expert's output is multiplied by, for each of `rows`.
    pub weights: Vec<f32>,
}

/// One row's choice of one expert.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub expert: u32,
    pub row: u32,
    pub weight: f32,
}

impl Routes {
    /// An expert's part of `rows` and `weights`.
    pub fn of(&self, expert: usize) -> Range<usize> {
        expert.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[expert]
    }

    /// Sorts `choices`, which are in order of row, by expert.
    pub fn set(&mut self, experts: usize, choices: &[Choice]) {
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

/// Appends a row's highest-scoring experts to `choices`, best first. The lower index wins a tie.
pub(crate) fn choose_experts(
    routing: Routing,
    row: u32,
    scores: &[f32],
    choices: &mut Vec<Choice>,
) {
    let first = choices.len();
    for (expert, &weight) in (0..).zip(scores) {
        let chosen = &choices[first..];
        let place =
            chosen.iter().rposition(|choice| choice.weight >= weight).map_or(0, |above| above + 1);
        if place < routing.active {
            choices.truncate(first + routing.active - 1);
            choices.insert(first + place, Choice { expert, row, weight });
        }
    }
    let chosen = &mut choices[first..];
    let peak = chosen[0].weight;
    chosen.iter_mut().for_each(|choice| choice.weight = (choice.weight - peak).exp());
    let total: f32 = if routing.normalize {
        chosen.iter().map(|choice| choice.weight).sum()
    } else {
        scores.iter().map(|score| (score - peak).exp()).sum()
    };
    chosen.iter_mut().for_each(|choice| choice.weight /= total);
}
