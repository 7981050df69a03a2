//! Sticky routing: among experts with similar scores, prefer those that the sequence has used recently.
//!
//! For each position, each layer has a *logical cache*: the experts that the preceding positions used most.
//! They get a bonus when experts are chosen, but not in their weights. Past routes are stored in the KV
//! cache's pages, so they are truncated, shared, saved and restored with it. The result does not depend on
//! the real cache, the memory budget or the batch.

use std::iter::zip;

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_kernels::PAGE_POSITIONS;
use ganglion_plan::{PageKind, RouteLayout};

use super::{Prediction, Router};
use crate::{
    Error, PolicyApp, Stage,
    compute::Compute,
    kv::KvCache,
    step::{Choice, Routes},
    weights::{Model, Step, layer_span},
};

/// How many positions back a logical cache looks.
const WINDOW: usize = 48;
/// The initial weight of one use. Counts are integers, so that their sums are exact.
const NEW_USE: u32 = 1 << 20;
/// A use loses one part in this many with each position.
const DECAY: u32 = 12;

/// The share of the layers over which the bonus rises from nothing.
const RAMP: f32 = 0.25;
/// The share of the bonus that the last layer gets.
const LAST_LAYER: f32 = 0.25;
/// The share of its weight that an expert keeps if the router would not have chosen it. Its output is
/// only somewhat like the one that it stands in for.
const SUBSTITUTE: f32 = 0.5;

/// How a mixture-of-experts model chooses each token's experts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Routing {
    /// Use the router's own choices, as the model was trained.
    #[default]
    Exact,
    /// Prefer the experts that the sequence has used recently, so that fewer are read from flash. This
    /// changes the output slightly, but identically at any memory budget and in any batch.
    Sticky(Sticky),
}

impl Routing {
    /// Sticky routing with its default settings.
    pub const STICKY: Self = Self::Sticky(Sticky::DEFAULT);

    /// The sticky settings, or `None` for exact routing.
    pub fn sticky(self) -> Option<Sticky> {
        if let Self::Sticky(settings) = self { Some(settings) } else { None }
    }
}

/// The settings of [sticky routing](Routing::Sticky).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sticky {
    /// The score bonus for an expert that is in constant use, relative to a chosen expert's mean weight, from
    /// 0 to 2. Higher values read less, and diverge more from exact routing.
    pub strength: f32,
    /// The fraction of a layer's experts that are favoured (the logical cache), from 0 to 1. It works best a
    /// little below the fraction that the real cache holds.
    pub size: f32,
}

impl Default for Sticky {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Sticky {
    const DEFAULT: Self = Self { strength: 0.66, size: 0.25 };

    /// Returns an error if a setting is out of range.
    pub(crate) fn check(self) -> Result<(), Error> {
        let settings = [("strength", self.strength, 2.0), ("size", self.size, 1.0)];
        match settings.into_iter().find(|&(_, value, most)| !(0.0..=most).contains(&value)) {
            Some((name, value, most)) => Err(Error::Routing(format!(
                "sticky routing's {name} is {value}, but must be from 0 to {most}"
            ))),
            None => Ok(()),
        }
    }

    /// A layer's bonus. A change in the first layers propagates through all the others, and one in the last
    /// goes straight to the logits. On Granite, either does several times the harm of a change in a middle
    /// layer.
    fn bonus(self, layer: usize, layers: usize) -> f32 {
        let rise = (layer as f32 / (RAMP * layers as f32)).min(1.0);
        self.strength * rise * if layer + 1 == layers { LAST_LAYER } else { 1.0 }
    }

    /// How many of a layer's `experts` the logical cache holds: at least a token's `active` ones.
    fn slots(self, experts: usize, active: usize) -> usize {
        ((self.size * experts as f32).round() as usize).clamp(active, experts)
    }
}

/// Each layer's logical cache for the next tokens, so that the policy can keep those experts in memory.
#[derive(Resource)]
pub(crate) struct LogicalCaches {
    settings: Sticky,
    /// By layer and expert, for all the sequences of the layer's last pass together.
    warmth: Vec<Vec<f32>>,
}

impl LogicalCaches {
    pub fn holds(&self, layer: usize, expert: usize) -> bool {
        self.warmth(layer, expert) >= 0.5
    }

    fn warmth(&self, layer: usize, expert: usize) -> f32 {
        self.warmth.get(layer).and_then(|layer| layer.get(expert)).copied().unwrap_or(0.0)
    }

    /// Adds the bonuses to one row of a layer's `scores`, as they would apply to a reply's next token.
    pub fn favour(&self, model: &Model, layer: usize, scores: &mut [f32]) {
        let Some(router) = Router::of(&model.layers[layer]) else { return };
        let mut best = Vec::new();
        router.top_k(0, scores, &mut best);
        let (scale, bonus) =
            (router.scale(scores, &best), self.settings.bonus(layer, model.layers.len()));
        for (expert, score) in scores.iter_mut().enumerate() {
            *score = scale.relative(*score) + bonus * self.warmth(layer, expert);
        }
    }
}

pub(crate) fn plugin(app: &mut App, settings: Sticky) {
    app.insert_resource(LogicalCaches { settings, warmth: Vec::new() })
        .replace(Stage::Predict, route_stickily);
}

/// One layer's logical cache, at one position of one sequence.
#[derive(Default)]
struct LogicalCache {
    counts: Vec<u32>,
    ranked: Vec<u32>,
    /// Each expert's share of the bonus, which is 0.5 for the least used expert in the logical cache. The
    /// cut-off is soft because the more an expert was used, the likelier the real cache is to have it.
    warmth: Vec<f32>,
}

impl LogicalCache {
    /// Holds the `slots` experts that the `earlier` routes, latest first, used most.
    fn fill<'a>(&mut self, experts: usize, slots: usize, earlier: impl Iterator<Item = &'a [u8]>) {
        let Self { counts, ranked, warmth } = self;
        counts.clear();
        counts.resize(experts, 0);
        let mut worth = NEW_USE;
        for route in earlier {
            for &expert in route.as_chunks().0 {
                // A restored page comes from a file, so its expert indices are untrusted.
                if let Some(count) = counts.get_mut(usize::from(u16::from_le_bytes(expert))) {
                    *count = count.saturating_add(worth);
                }
            }
            worth -= worth / DECAY;
        }
        ranked.clone_from(counts);
        let least = (*ranked.select_nth_unstable(experts - slots).1).max(1);
        warmth.clear();
        let edge = (least as f32).powi(2);
        warmth
            .extend(counts.iter().map(|&count| (count as f32).powi(2)).map(|it| it / (it + edge)));
    }
}

/// The routes of the positions before `position` in one layer, latest first.
fn earlier_routes(
    kv: &KvCache,
    layout: RouteLayout,
    (layer, active): (usize, usize),
    position: usize,
) -> impl Iterator<Item = &[u8]> {
    (0..position).rev().take(WINDOW).map(move |earlier| {
        let page = kv.page(PageKind::Global, earlier / PAGE_POSITIONS);
        &page[layout.place(layer, earlier)][..active * size_of::<u16>()]
    })
}

fn route_stickily(
    step: Step,
    compute: Res<Compute>,
    routes: Res<Routes>,
    mut sequences: Query<&mut KvCache>,
    caches: ResMut<LogicalCaches>,
    mut prediction: ResMut<Prediction>,
    mut scratch: Local<(LogicalCache, Vec<f32>)>,
) -> Result {
    let (model, layer, choices) = (step.model()?, step.batch.layer, &mut prediction.0);
    // A dense layer has no choice, and a draft model keeps no routes.
    let Some((router, layout)) = Router::of(step.layer()?).zip(model.footprint.routes) else {
        choices.clone_from(&routes.choices);
        return Ok(());
    };
    let _span = layer_span!(compute, "sticky routing", step);
    let (LogicalCaches { settings, warmth }, (cache, values)) =
        (caches.into_inner(), &mut *scratch);
    let ffn = step.layer()?.spec.ffn;
    let (experts, active) = (ffn.experts(), ffn.active());
    let (slots, bonus) =
        (settings.slots(experts, active), settings.bonus(layer, model.layers.len()));
    warmth.resize(model.layers.len(), Vec::new());
    warmth[layer].clear();
    warmth[layer].resize(experts, 0.0);

    for run in &step.batch.runs {
        // A request that was cancelled in an earlier layer may have gone.
        let Ok(mut kv) = sequences.get_mut(run.sequence) else { continue };
        cache.fill(experts, slots, earlier_routes(&kv, layout, (layer, active), run.position));
        for (position, row) in (run.position..).zip(run.rows.clone()) {
            let (scores, exact) = (routes.scores.row(row, experts), routes.of_row(row));
            let (scale, first) = (router.scale(scores, exact), choices.len());
            values.clear();
            values.extend(
                zip(scores, &cache.warmth).map(|(&it, warmth)| scale.relative(it) + bonus * warmth),
            );
            router.top_k(row as u32, values, choices);

            let page = position / PAGE_POSITIONS;
            let (_, page) =
                kv.pages_mut(PageKind::Global, page..page + 1).next().ok_or("no page")?;
            let route = page[layout.place(layer, position)].as_chunks_mut().0;
            for (Choice { expert, weight, .. }, kept) in zip(&mut choices[first..], route) {
                let share =
                    if exact.iter().any(|it| it.expert == *expert) { 1.0 } else { SUBSTITUTE };
                *weight = share * scale.weight(*expert, scores[*expert as usize]);
                *kept = (*expert as u16).to_le_bytes();
            }
            choices[first..].sort_by(|a, b| b.weight.total_cmp(&a.weight));
            cache.fill(experts, slots, earlier_routes(&kv, layout, (layer, active), position + 1));
        }
        zip(&mut warmth[layer], &cache.warmth).for_each(|(all, &own)| *all = all.max(own));
    }
    Ok(())
}
