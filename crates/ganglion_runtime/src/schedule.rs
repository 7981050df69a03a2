//! The graph: every token of every request goes through these two schedules.
//!
//! ```text
//! Token:  Admit ─► Draft ─► Batch ─► Reserve ─► Embed ─► Layers ─► Logits ─► Sample
//!
//!                                         ┌─► Fetch ─► Prefetch ────┐
//! Layer:  Attention ─► Predict ─► Lookup ─┼─► SparseCompute: hits ──┴─► arrivals ─┬─► Merge ─► Retain
//!                                         └─► DenseCompute ───────────────────────┘
//! ```
//!
//! No system waits for one that is not before it, so any executor can run them. While the whole
//! model is in memory, `Fetch`, `Prefetch`, `SparseCompute` and `Retain` are skipped.

use bevy_app::{App, Plugin};
use bevy_ecs::{
    prelude::*,
    schedule::{LogLevel, ScheduleBuildSettings, ScheduleLabel, SingleThreadedExecutor},
};

use crate::{Executor, executor::WhileStreaming, layer, token, world};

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
    /// Queues the clusters that are cached, and lists those that are not.
    Lookup,
    /// Starts reading the missing clusters, and waits for none.
    Fetch,
    /// A policy guesses which clusters later layers will need, and their reads are started.
    Prefetch,
    /// Computes the hot segment's clusters.
    DenseCompute,
    /// Computes the other clusters: those in the stream segment, then each as it arrives.
    SparseCompute,
    /// Adds the clusters' outputs to the residual stream.
    Merge,
    /// A policy scores clusters, and the hottest are moved to the hot segment.
    Retain,
}

/// Sets up both schedules, with every system that is not a policy.
pub(crate) struct SchedulePlugin(pub Executor);

impl Plugin for SchedulePlugin {
    fn build(&self, app: &mut App) {
        let strict =
            ScheduleBuildSettings { ambiguity_detection: LogLevel::Error, ..Default::default() };
        let (mut token, mut layer) = (token_schedule(), layer_schedule());
        token.set_build_settings(strict.clone()).set_executor(SingleThreadedExecutor::new());
        layer.set_build_settings(strict);
        self.0.install(&mut layer, app.world_mut());
        app.add_schedule(token).add_schedule(layer).add_plugins(world::resources);
        app.init_resource::<token::batch::Candidates>();
    }
}

fn token_schedule() -> Schedule {
    use TokenSet::*;
    use token::*;

    let mut schedule = Schedule::new(Token);
    schedule.configure_sets((Admit, Draft, Batch, Reserve, Embed, Layers, Logits, Sample).chain());
    schedule.configure_sets((Embed, Layers, Logits).distributive_run_if(batch::is_viable));
    schedule.add_systems((
        (admit::end_requests, admit::admit, reuse::share_prefixes, reuse::drop_stale)
            .chain()
            .in_set(Admit),
        draft::open_drafts.in_set(Draft),
        (batch::choose_sequences, batch::choose_rows, make_room::make_room).chain().in_set(Batch),
        (reserve::size_activations, reserve::resize_cache, reserve::allocate)
            .chain()
            .in_set(Reserve),
        (embed::embed, embed::find_rotations).chain().in_set(Embed),
        layers::run_layers.in_set(Layers),
        logits::score_vocabulary.in_set(Logits),
        (sample::settle, sample::send_logits, draft::extend_drafts, sample::sample)
            .chain()
            .in_set(Sample),
    ));
    schedule
}

fn layer_schedule() -> Schedule {
    use LayerSet::*;
    use layer::*;

    let mut schedule = Schedule::new(Layer);
    schedule.configure_sets((
        (Attention, Predict, Lookup, (Fetch, Prefetch).chain(), Merge, Retain).chain(),
        (DenseCompute, SparseCompute).after(Lookup).before(Merge),
        (Fetch, Prefetch, SparseCompute, Retain).in_set(WhileStreaming),
    ));
    schedule.add_systems((
        (attention::project, attention::attend, attention::add_output).chain().in_set(Attention),
        predict::route.in_set(Predict),
        lookup::look_up.in_set(Lookup),
        fetch::fetch.in_set(Fetch),
        prefetch::prefetch.in_set(Prefetch),
        dense_compute::compute_hot.in_set(DenseCompute),
        (sparse_compute::compute_hits, sparse_compute::compute_arrivals.after(Prefetch))
            .chain()
            .in_set(SparseCompute),
        merge::merge.in_set(Merge),
        retain::retain.in_set(Retain),
    ));
    schedule
}
