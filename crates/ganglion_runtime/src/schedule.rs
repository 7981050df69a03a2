//! The graph: every token of every request goes through these two schedules.
//!
//! ```text
//! Token:  Admit ─► Draft ─► Batch ─► Reserve ─► Embed ─► Layers ─► Logits ─► Sample
//!
//!                                                                ┌─► Fetch ─► Prefetch ───┐
//! Layer:  Attention ─► Predict ─► Lookup ─► Retain ─► Dispatch ──┼─► SparseCompute: hits ─┴─► arrivals ─┬─► Merge
//!                                                                └─► DenseCompute ──────────────────────┘
//! ```
//!
//! No system waits for one that is not before it, so any executor can run them. While the whole
//! model is in memory, `Lookup`, `Retain`, `Fetch`, `Prefetch` and `SparseCompute` are skipped.

use std::panic;

use bevy_app::{App, Plugin};
use bevy_ecs::{
    error::{ErrorContext, FallbackErrorHandler},
    prelude::*,
    schedule::{LogLevel, ScheduleBuildSettings, ScheduleLabel, SingleThreadedExecutor},
};

use crate::{
    Executor, Prediction, Stage,
    executor::WhileStreaming,
    layer,
    neurons::{self, Sparsity},
    policy::{Overlap, Stages},
    token, world,
};

/// Advances every live sequence by one step: a chunk of its prompt, or its next token.
#[derive(Clone, Debug, Hash, PartialEq, Eq, ScheduleLabel)]
pub struct Token;

/// The stages of [`Token`], in order.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
#[non_exhaustive]
pub enum TokenSet {
    /// Ends the requests that were cancelled, and starts those that there is room for.
    Admit,
    /// Guesses at the tokens to come, for this step to check.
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

/// Takes the step's rows through one layer.
#[derive(Clone, Debug, Hash, PartialEq, Eq, ScheduleLabel)]
pub struct Layer;

/// The stages of [`Layer`].
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
#[non_exhaustive]
pub enum LayerSet {
    /// Lets each row see the positions before it.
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
    /// A policy guesses which clusters later layers will need, and they are given slots.
    Prefetch,
    /// Computes the hits on the dense queue, and any shared expert.
    DenseCompute,
    /// Computes the hits on the sparse queue, and then each miss as it arrives.
    SparseCompute,
    /// Adds the clusters' outputs to the residual stream.
    Merge,
}

/// Sets up both schedules with their sets, and the systems that need no weights.
pub(crate) struct SchedulePlugin {
    pub executor: Executor,
    /// An accelerator's systems give [`Stage::Placement`] an earlier place.
    pub accelerated: bool,
}

impl Plugin for SchedulePlugin {
    fn build(&self, app: &mut App) {
        let strict =
            ScheduleBuildSettings { ambiguity_detection: LogLevel::Error, ..Default::default() };
        let (mut token, mut layer) = (token_schedule(), layer_schedule());
        token.set_build_settings(strict.clone()).set_executor(SingleThreadedExecutor::new());
        layer.set_build_settings(strict);
        if !self.accelerated {
            layer
                .configure_sets(Stage::Placement.in_set(LayerSet::Dispatch).in_set(WhileStreaming));
        }
        self.executor.install(&mut layer, app.world_mut());
        app.add_schedule(token).add_schedule(layer).add_plugins(world::resources);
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
    use TokenSet::*;

    let mut schedule = Schedule::new(Token);
    schedule.configure_sets((Admit, Draft, Batch, Reserve, Embed, Layers, Logits, Sample).chain());
    schedule.configure_sets(Stage::Segments.in_set(Reserve));
    schedule
}

fn layer_schedule() -> Schedule {
    use LayerSet::*;
    use layer::*;

    let mut schedule = Schedule::new(Layer);
    schedule.configure_sets((
        (Attention, Predict, Lookup, Retain, Dispatch, Fetch, Prefetch, Merge).chain(),
        (DenseCompute, SparseCompute).after(Dispatch).before(Merge),
        (Retain, Fetch, Prefetch).in_set(WhileStreaming),
        Stage::Predict.in_set(Predict),
        Stage::Reading.in_set(Lookup).in_set(WhileStreaming),
        (Stage::Retention, Stage::ReadOrder).chain().in_set(Retain),
        Stage::Prefetch.in_set(Prefetch),
    ));
    schedule.add_systems((
        lookup::look_up.in_set(Lookup).in_set(WhileStreaming),
        retain::retain.in_set(Retain).after(Stage::Retention).after(Stage::ReadOrder),
        prefetch::prefetch.in_set(Prefetch).after(Stage::Prefetch),
    ));
    schedule
}

/// Adds the systems that run a model, as the policies' [`Stages`] have them. A `draft` model is
/// always in memory.
pub(crate) fn model_plugin(app: &mut App, model: Sparsity, draft: Sparsity) {
    app.init_resource::<token::backlog::Backlog>().init_resource::<token::batch::Candidates>();
    add_token_systems(app);
    add_layer_systems(app);
    if model.max(draft) > Sparsity::None {
        neurons::compute_plugin(app);
    }
    if model == Sparsity::Predicted {
        neurons::streaming_plugin(app);
    }
    Stages::install(app, |stage| model == Sparsity::Predicted || !stage.is_for_neurons());
}

/// Adds the systems that only a model with recurrent layers needs.
pub(crate) fn recurrent_plugin(app: &mut App) {
    use layer::{attention, recurrent};
    use token::{snapshots::*, *};

    let systems = (
        find_partings
            .in_set(TokenSet::Admit)
            .after(reuse::share_prefixes)
            .before(reuse::drop_stale),
        (take_snapshots, drop_snapshots)
            .chain()
            .in_set(TokenSet::Batch)
            .before(batch::choose_sequences),
        recover.in_set(TokenSet::Sample).after(sample::settle).before(sample::send_logits),
    );
    let mixer = (recurrent::project_channels, recurrent::recur).chain().in_set(LayerSet::Attention);
    app.add_systems(Token, systems)
        .add_systems(Layer, mixer.after(attention::attend).before(attention::add_output));
}

fn add_token_systems(app: &mut App) {
    use TokenSet::*;
    use token::*;

    app.configure_sets(Token, (Embed, Layers, Logits).distributive_run_if(batch::is_viable));
    let systems = (
        backlog::call_up.in_set(Admit).before(admit::end_requests),
        (
            admit::end_requests,
            admit::admit,
            grammar::reserve_grammars,
            reuse::share_prefixes,
            reuse::drop_stale,
        )
            .chain()
            .in_set(Admit),
        draft::open_drafts.in_set(Draft),
        (pressure::watch_memory, batch::choose_sequences, batch::choose_rows, make_room::make_room)
            .chain()
            .in_set(Batch),
        (
            reserve::size_step.before(Stage::Segments),
            reserve::resize_cache.after(Stage::Segments),
            reserve::release_slots,
            reserve::allocate,
        )
            .chain()
            .in_set(Reserve),
        (embed::embed, embed::embed_layers, embed::find_rotations).chain().in_set(Embed),
        layers::run_layers.in_set(Layers),
        logits::score_vocabulary.in_set(Logits),
        (
            sample::settle,
            sample::send_logits,
            draft::extend_drafts,
            best_of::fork,
            sample::sample,
            best_of::judge,
        )
            .chain()
            .in_set(Sample),
    );
    app.add_systems(Token, systems);
}

fn add_layer_systems(app: &mut App) {
    use LayerSet::*;
    use layer::*;
    use sparse_compute::{compute_arrivals, compute_hits};

    let systems = (
        (attention::project, attention::attend, attention::add_output).chain().in_set(Attention),
        predict::route.in_set(predict::Routed).before(Stage::Predict),
        dispatch::dispatch.in_set(Dispatch).after(Stage::Placement),
        fetch::fetch.in_set(Fetch),
        // Even with no shared expert. The longest chain starts first, and a shorter one here would
        // leave a lone thread waiting for neurons before it had computed the hits.
        (dense_compute::compute_hot, shared::compute_shared).chain().in_set(DenseCompute),
        (compute_hits, compute_arrivals.after(Prefetch))
            .chain()
            .in_set(SparseCompute)
            .in_set(WhileStreaming),
        (merge::merge, merge::finish_layer).chain().in_set(Merge),
    );
    app.configure_sets(
        Layer,
        (predict::Routed.in_set(Predict), Stage::Predict.in_set(predict::Routed)),
    );
    app.add_systems(Layer, systems);

    let &Stages { predictor, overlap, .. } = app.world().resource();
    if predictor.is_some() {
        app.insert_resource(Prediction(Vec::new())).add_systems(
            Layer,
            predict::adopt_prediction.in_set(predict::Routed).after(Stage::Predict),
        );
    }
    let waiting = fetch::Waiting.in_set(WhileStreaming).after(Prefetch).before(SparseCompute);
    match overlap {
        Overlap::Cluster => return,
        Overlap::Matrix => app.configure_sets(Layer, waiting.after(DenseCompute)),
        Overlap::Blocking => app.configure_sets(Layer, waiting.before(DenseCompute)),
    };
    app.add_systems(Layer, fetch::wait_for_reads.in_set(fetch::Waiting));
}
