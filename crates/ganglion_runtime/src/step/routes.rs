//! Which rows go through which expert of the current layer.

use std::ops::Range;

use bevy_ecs::prelude::*;
use ganglion_plan::Widths;
pub(crate) use ganglion_trace::recording::Choice;

use crate::compute::{Allocator, Buffer};

/// A route is a row on its way through one expert.
#[derive(Resource)]
pub(crate) struct Routes {
    /// The router's scores, `[rows][experts]`.
    pub scores: Buffer<f32>,
    /// By row, best first.
    pub choices: Vec<Choice>,
    /// Where each expert's part of `rows` and `weights` ends.
    ends: Vec<usize>,
    /// Each route's row of the batch, by expert and then in order.
    pub rows: Vec<u32>,
    /// What the expert's output is multiplied by, for each route.
    pub weights: Vec<f32>,
    /// By place among the layer's clusters. It ends with the last that has one.
    bypasses: Vec<Option<Bypass>>,
}

/// Why the cache need not find a cluster, though its expert was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bypass {
    /// Its neurons, if any is needed, are found one by one.
    ByNeuron,
    /// An accelerator computes it from its own copy.
    Accelerated,
}

impl Routes {
    pub fn declare(alloc: &mut Allocator, widths: &Widths, rows: usize) -> Self {
        // A policy that looks ahead has the next router's scores too.
        alloc.set_aside::<f32>(rows * widths.experts);
        Self {
            scores: alloc.buffer(rows * widths.experts),
            choices: alloc.list(rows * widths.active),
            ends: alloc.list(widths.experts),
            rows: alloc.list(rows * widths.active),
            weights: alloc.list(rows * widths.active),
            bypasses: Vec::new(),
        }
    }

    /// An expert's part of `rows` and `weights`.
    pub fn of(&self, expert: usize) -> Range<usize> {
        expert.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[expert]
    }

    /// Each expert's part.
    pub fn by_expert(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.ends.len()).map(|expert| self.of(expert))
    }

    /// How many rows go through the layer.
    pub fn live_rows(&self) -> usize {
        self.choices.chunk_by(|a, b| a.row == b.row).count()
    }

    pub fn bypass(&self, cluster: usize) -> Option<Bypass> {
        *self.bypasses.get(cluster)?
    }

    pub fn set_bypass(&mut self, cluster: usize, bypass: Bypass) {
        self.bypasses.resize(self.bypasses.len().max(cluster + 1), None);
        self.bypasses[cluster] = Some(bypass);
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
        self.bypasses.clear();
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
