//! The engine's state.
//!
//! | Entity | Components |
//! |---|---|
//! | model | [`Model`], [`FlashQueue`], [`Counters`](crate::Counters); any [`EmbeddingTable`] and [`LayerTable`] |
//! | neuron cluster | [`FlashExtent`], [`Weights`], and its entries in the [cache](crate::cache)'s books |
//! | cache segment | [`Fixed`]; `Cold`; or `CacheSegment`, and `Hot` or `Stream` |
//! | I/O request | [`IoRequest`] |
//! | XPU queue | [`XpuQueue`], and [`Dense`], [`Sparse`] or `Npu`; with an accelerator, `Rates` |
//! | sequence | [`Sequence`], [`KvCache`], [`Ticket`]; [`Reply`] while it is live, and then [`Idle`] |
//! | best-of request | [`Contest`] |
//!
//! What lasts for one step is in resources: the [`Batch`] and its activations.

mod activations;
mod batch;
mod client;
mod compute;
mod contest;
mod fault;
mod feed_forward;
mod flash_queue;
mod geometry;
mod io;
mod kv;
mod ledger;
mod load;
mod model;
mod queue;
mod reply;
mod router;
mod routes;
mod sequence;
mod state;
mod sums;
mod table;
mod throttle;
mod ticket;
mod weights;
mod writer;

use std::sync::Arc;

pub(crate) use activations::*;
pub(crate) use batch::*;
use bevy_app::App;
use bevy_ecs::prelude::*;
pub use client::Client;
pub(crate) use client::reusable;
pub(crate) use compute::*;
pub(crate) use contest::*;
pub(crate) use fault::*;
pub(crate) use feed_forward::*;
pub(crate) use flash_queue::*;
use ganglion_plan::Plan;
use ganglion_text::TextModel;
pub(crate) use io::*;
pub(crate) use kv::*;
pub(crate) use ledger::*;
pub(crate) use load::{hold_table, load};
pub(crate) use model::*;
pub(crate) use queue::*;
pub(crate) use reply::*;
pub(crate) use router::*;
pub(crate) use routes::*;
pub(crate) use sequence::*;
pub(crate) use state::*;
pub(crate) use sums::*;
pub(crate) use table::*;
pub(crate) use throttle::*;
pub(crate) use ticket::*;
pub(crate) use weights::*;
pub(crate) use writer::*;

use crate::{
    Interrupt, Split,
    neurons::{Masks, Predicted, Staging},
};

/// What the runtime was set up with.
#[derive(Resource)]
pub(crate) struct Settings {
    pub plan: Plan,
    pub kept_prompts: usize,
    pub interrupt: Interrupt,
    pub text: Arc<TextModel>,
    /// The model that answers.
    pub model: Entity,
    /// The model that guesses what it will say.
    pub draft: Option<Entity>,
}

/// Adds the state that does not depend on the model.
pub(crate) fn resources(app: &mut App) {
    app.init_resource::<Throttle>()
        .init_resource::<SharedSampler>()
        .init_resource::<Grammars>()
        .init_resource::<Fault>()
        .init_resource::<CurrentLayer>()
        .init_resource::<Reserved>()
        .init_resource::<Residual>()
        .init_resource::<Normed>()
        .init_resource::<Heads>()
        .init_resource::<Beside>()
        .init_resource::<Logits>()
        .init_resource::<Routes>()
        .init_resource::<Sums>()
        .init_resource::<Awaited>()
        .insert_resource(Split::EMPTY)
        .init_resource::<Masks>()
        .init_resource::<Predicted>()
        .init_resource::<Staging>()
        .init_resource::<Tracer>();
    app.world_mut().spawn((XpuQueue::default(), Dense));
    app.world_mut().spawn((XpuQueue::default(), Sparse));
}
