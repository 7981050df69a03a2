//! The system graph. Every token of every request goes through these two schedules.
//!
//! ```text
//! Token:  Admit ─► Draft ─► Batch ─► Reserve ─► Embed ─► Layers ─► Logits ─► Sample
//!
//!                                                                ┌─► Fetch ─► Prefetch ───┬─► Learn ────┐
//! Layer:  Attention ─► Predict ─► Lookup ─► Retain ─► Dispatch ──┼─► SparseCompute: hits ─┴─► arrivals ─┼─► Merge
//!                                                                └─► DenseCompute ──────────────────────┘
//! ```
//!
//! In a model whose routers come before its mixers, `Attention` follows `Fetch`, and so overlaps the reads.
//!
//! A system only waits for systems that are ordered before it, so any executor can run the graph. While the
//! whole model is in memory, `Lookup`, `Retain`, `Fetch`, `Prefetch`, `Learn`, `SparseCompute` and
//! `NextLayer` (the end of `Merge`) are skipped. Each folder's plugin adds its own systems to these sets.

use std::panic;

use bevy_app::{App, Plugin};
use bevy_ecs::{
    error::{ErrorContext, FallbackErrorHandler},
    prelude::*,
    schedule::{LogLevel, ScheduleBuildSettings, ScheduleLabel, SingleThreadedExecutor},
};

use crate::executor::{Executor, WhileStreaming};

/// The schedule that advances every running sequence by one step: a chunk of its prompt, or its next token.
#[derive(Clone, Debug, Hash, PartialEq, Eq, ScheduleLabel)]
pub struct Token;

/// The system sets of the [`Token`] schedule, in order.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
#[non_exhaustive]
pub enum TokenSet {
    /// Ends cancelled requests, and starts waiting requests whose KV caches are likely to fit.
    Admit,
    /// Appends draft tokens for this step to verify (speculative decoding).
    Draft,
    /// Chooses the step's rows. A row is one token of one sequence.
    Batch,
    /// Resizes the weight cache so that the step's activations and KV pages fit the memory budget.
    Reserve,
    /// Looks up each row's embedding.
    Embed,
    /// Runs [`Layer`] once for each layer.
    Layers,
    /// Computes logits for the rows that need them.
    Logits,
    /// Samples tokens, and sends them to the callers.
    Sample,
}

/// The parts of [`TokenSet::Reserve`], in order. Memory is freed before any is allocated.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
pub(crate) enum ReserveSet {
    /// Sizes the activations, and assigns the rest of the pool to the weights.
    Size,
    /// Evicts from each segment's index whatever no longer fits.
    Evict,
    /// Frees the evicted slots.
    Release,
    /// The activations and the KV pages are allocated.
    Allocate,
    /// Reads the weights that there is room to pin again.
    Refill,
}

/// The schedule that runs the step's rows through one layer of the model.
#[derive(Clone, Debug, Hash, PartialEq, Eq, ScheduleLabel)]
pub struct Layer;

/// The system sets of the [`Layer`] schedule.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
#[non_exhaustive]
pub enum LayerSet {
    /// Runs attention or a recurrent block. It follows `Fetch` in a model whose router comes before attention.
    Attention,
    /// Decides which clusters each row needs, normally by running the model's router.
    Predict,
    /// Separates the needed clusters into cache hits and misses.
    Lookup,
    /// The policy scores clusters, and the lowest-scoring ones are evicted to make room for the misses.
    Retain,
    /// Puts the hits on the compute queues.
    Dispatch,
    /// Starts reading the missing clusters, without waiting for them.
    Fetch,
    /// The policy lists clusters that later layers may need, and their reads are queued.
    Prefetch,
    /// Policy bookkeeping for later layers. It runs in parallel with this layer's reads and compute.
    Learn,
    /// Computes the hits on the dense queue, and any shared expert.
    DenseCompute,
    /// Computes the hits on the sparse queue, and then each miss as it arrives.
    SparseCompute,
    /// Adds the clusters' outputs to the residual stream.
    Merge,
    /// The end of `Merge`: waits for the next layer's fixed weights, if those are streamed from flash.
    NextLayer,
}

/// A scheduling decision that you can take over with [`PolicyApp::replace`](crate::PolicyApp::replace).
///
/// Systems in every stage except `Segments` can read the [`Pass`](crate::Pass). While the whole model is in
/// memory there is nothing to read or evict, so of those stages only `Predict` runs.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
#[non_exhaustive]
pub enum Stage {
    /// Chooses each row's experts: write the [`Prediction`](crate::Prediction). The pass has the router's own
    /// choices. Unlike the other stages, this one can change the model's output.
    Predict,
    /// Decides which clusters stay in memory: write any cluster's [`Heat`](crate::Heat).
    Retention,
    /// Decides which miss is read first: reorder the [`Misses`](crate::Misses).
    ReadOrder,
    /// Decides which queue computes a hit: write its [`Placement`](crate::Placement). With an NPU this runs
    /// before the lookup, and even while the whole model is in memory. A GPU takes work from either queue.
    Placement,
    /// Decides which clusters to prefetch: add them to the [`Guesses`](crate::Guesses).
    Prefetch,
    /// In a model with a neuron predictor, decides how each cluster's missing neurons are read: read its
    /// [`Firing`](crate::Firing), and write its [`Reading`](crate::Reading). It runs after `Predict`.
    Reading,
    /// In a model with a neuron predictor, divides the cache between whole clusters and single neurons: write
    /// the [`Split`](crate::Split). It runs once per step, before the layers.
    Segments,
    /// In a model with a neuron predictor, decides which single neurons make room for the missing ones: evict
    /// from the [`NeuronCache`](crate::NeuronCache). It runs just before `Retention`.
    NeuronRetention,
    /// Delays compute until reads have completed, for measuring what overlap gains. It is empty by default.
    /// See [`wait_for_reads`](crate::wait_for_reads).
    Barrier,
}

/// Sets up both schedules with their sets.
pub(crate) struct SchedulePlugin {
    pub executor: Executor,
    /// Whether there is an NPU, whose systems move [`Stage::Placement`] before the lookup.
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
