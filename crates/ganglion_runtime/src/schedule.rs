//! The graph: every token of every request goes through these two schedules.
//!
//! ```text
//! Token:  Admit ─► Draft ─► Batch ─► Reserve ─► Embed ─► Layers ─► Logits ─► Sample
//!
//!                                                                ┌─► Fetch ─► Prefetch ───┬─► Learn ────┐
//! Layer:  Attention ─► Predict ─► Lookup ─► Retain ─► Dispatch ──┼─► SparseCompute: hits ─┴─► arrivals ─┼─► Merge
//!                                                                └─► DenseCompute ──────────────────────┘
//! ```
//!
//! In a model whose routers come before its mixers, `Attention` follows `Fetch`, and so hides the reads.
//!
//! No system waits for one that is not before it, so any executor can run them. While the whole
//! model is in memory, `Lookup`, `Retain`, `Fetch`, `Prefetch`, `Learn`, `SparseCompute` and `NextLayer`,
//! which ends `Merge`, are skipped. Each folder's plugin puts its own systems in these sets.

use std::panic;

use bevy_app::{App, Plugin};
use bevy_ecs::{
    error::{ErrorContext, FallbackErrorHandler},
    prelude::*,
    schedule::{LogLevel, ScheduleBuildSettings, ScheduleLabel, SingleThreadedExecutor},
};

use crate::executor::{Executor, WhileStreaming};

/// Advances every live sequence by one step: a chunk of its prompt, or its next token.
#[derive(Clone, Debug, Hash, PartialEq, Eq, ScheduleLabel)]
pub struct Token;

/// The stages of [`Token`], in order.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
#[non_exhaustive]
pub enum TokenSet {
    /// Ends the requests that were cancelled, and starts those that there is room for.
    Admit,
    /// Drafts the tokens to come, for this step to check.
    Draft,
    /// Chooses the step's rows.
    Batch,
    /// Takes memory for the rows from the cache, or gives it back.
    Reserve,
    /// Looks up each row's embedding.
    Embed,
    /// Runs [`Layer`] once for each layer.
    Layers,
    /// Scores the vocabulary, for the rows that want it.
    Logits,
    /// Chooses tokens, and reports them.
    Sample,
}

/// The parts of [`TokenSet::Reserve`], in order. Memory is given back before any is taken.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
pub(crate) enum ReserveSet {
    /// Sizes the activations, and leaves the weights the rest.
    Size,
    /// The segments' indices give up what no longer fits.
    Evict,
    /// Those slots are freed.
    Release,
    /// The activations and the KV pages are allocated.
    Allocate,
    /// Weights that are pinned again are read.
    Refill,
}

/// Takes the step's rows through one layer.
#[derive(Clone, Debug, Hash, PartialEq, Eq, ScheduleLabel)]
pub struct Layer;

/// The stages of [`Layer`].
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
#[non_exhaustive]
pub enum LayerSet {
    /// Lets each row see the positions before it. It follows `Fetch` in a model that routes first.
    Attention,
    /// Says which clusters each row needs. This is part of the model.
    Predict,
    /// Finds out which of them are cached.
    Lookup,
    /// A policy scores clusters, and each miss is given the slot of a cold one.
    Retain,
    /// Hands the hits to the queues.
    Dispatch,
    /// Starts reading the missing clusters, and waits for none.
    Fetch,
    /// A policy says which clusters later layers will need, and they are given slots.
    Prefetch,
    /// A policy's work that only later layers need, which so holds up neither reads nor compute.
    Learn,
    /// Computes the hits on the dense queue, and any shared expert.
    DenseCompute,
    /// Computes the hits on the sparse queue, and then each miss as it arrives.
    SparseCompute,
    /// Adds the clusters' outputs to the residual stream.
    Merge,
    /// The end of `Merge`: waits for the next layer's fixed weights, if they stream.
    NextLayer,
}

/// A decision that [`PolicyApp::replace`](crate::PolicyApp::replace) hands to systems of your own.
///
/// All but `Segments` can read the [`Pass`](crate::Pass). While the whole model is in memory there
/// is nothing to read or evict, and of those only `Predict` runs.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
#[non_exhaustive]
pub enum Stage {
    /// Which experts each row goes through: write the [`Prediction`](crate::Prediction). The pass
    /// has the router's own choices. This one is part of the model, and can change the answer.
    Predict,
    /// What stays in memory: write any cluster's [`Heat`](crate::Heat).
    Retention,
    /// Which miss is read first: rearrange the [`Misses`](crate::Misses).
    ReadOrder,
    /// Which queue computes a hit: write its [`Placement`](crate::Placement). With an NPU this
    /// comes before the lookup, and runs even while the whole model is in memory. A GPU takes its share
    /// from either queue.
    Placement,
    /// What to read early: add to the [`Guesses`](crate::Guesses).
    Prefetch,
    /// With a predictor, how each cluster's missing neurons are read: see its
    /// [`Firing`](crate::Firing), and write its [`Reading`](crate::Reading). It follows `Predict`.
    Reading,
    /// With a predictor, how much of the cache is for single neurons: write the
    /// [`Split`](crate::Split). It runs once in a step, before the layers.
    Segments,
    /// With a predictor, which single neurons give way to the missing ones: evict from the
    /// [`NeuronCache`](crate::NeuronCache). It comes just before `Retention`.
    NeuronRetention,
    /// What the misses wait for before they are computed, which by default is nothing. See
    /// [`wait_for_reads`](crate::wait_for_reads).
    Barrier,
}

/// Sets up both schedules with their sets.
pub(crate) struct SchedulePlugin {
    pub executor: Executor,
    /// An NPU's systems give [`Stage::Placement`] an earlier place.
    pub accelerated: bool,
    /// Whether the routers come before the mixers.
    pub routes_early: bool,
}

impl Plugin for SchedulePlugin {
    fn build(&self, app: &mut App) {
        let strict =
            ScheduleBuildSettings { ambiguity_detection: LogLevel::Error, ..Default::default() };
        let (mut token, mut layer) = (token_schedule(), layer_schedule(self.routes_early));
        token.set_build_settings(strict.clone()).set_executor(SingleThreadedExecutor::new());
        layer.set_build_settings(strict);
        if !self.accelerated {
            layer
                .configure_sets(Stage::Placement.in_set(LayerSet::Dispatch).in_set(WhileStreaming));
        }
        self.executor.install(&mut layer, app.world_mut());
        app.add_schedule(token).add_schedule(layer);
        app.insert_resource(FallbackErrorHandler(stop));
    }
}

/// A system that fails may have left the world in any state, so nothing more is run in it. This
/// unwinds without the panic hook, which would print.
fn stop(mut error: BevyError, context: ErrorContext) {
    if let Some(payload) = error.take_payload() {
        panic::resume_unwind(payload);
    }
    let error = error.to_string();
    let cause = error.lines().next().unwrap_or_default();
    panic::resume_unwind(Box::new(format!("`{}` failed: {cause}", context.name())));
}

fn token_schedule() -> Schedule {
    use {ReserveSet::*, TokenSet::*};

    let mut schedule = Schedule::new(Token);
    schedule.configure_sets((
        (Admit, Draft, Batch, Reserve, Embed, Layers, Logits, Sample).chain(),
        (Size, Stage::Segments, Evict, Release, Allocate, Refill).chain().in_set(Reserve),
    ));
    schedule
}

fn layer_schedule(routes_early: bool) -> Schedule {
    use LayerSet::*;

    let mut schedule = Schedule::new(Layer);
    if routes_early {
        let attention = Attention.after(Fetch).before(Prefetch);
        schedule.configure_sets(attention.before(DenseCompute).before(SparseCompute));
    } else {
        schedule.configure_sets(Attention.before(Predict));
    }
    schedule.configure_sets((
        (Predict, Lookup, Retain, Dispatch, Fetch, Prefetch, Learn, Merge).chain(),
        (DenseCompute, SparseCompute).after(Dispatch).before(Merge),
        (Retain, Fetch, Prefetch, Learn, NextLayer, Stage::Reading, Stage::Barrier)
            .in_set(WhileStreaming),
        NextLayer.in_set(Merge),
        Learn.after(Stage::Barrier),
        Stage::Predict.in_set(Predict),
        Stage::Reading.in_set(Lookup),
        (Stage::NeuronRetention, Stage::Retention, Stage::ReadOrder).chain().in_set(Retain),
        Stage::Prefetch.in_set(Prefetch),
    ));
    schedule
}
