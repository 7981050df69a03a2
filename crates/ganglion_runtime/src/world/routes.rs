//! Which rows go through which expert of the current layer.

use std::ops::Range;

use bevy_ecs::{prelude::*, system::SystemParam};
pub(crate) use ganglion_trace::recording::Choice;

use super::{Batch, Buffer, CurrentLayer};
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
