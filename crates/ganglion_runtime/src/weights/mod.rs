//! The path that all weights take from flash to a kernel.
//!
//! ```text
//! needed ─► looked up ─► given a slot ─► read (an IoRequest) ─► landed: checked, laid out ─► queued ─► computed
//! ```
//!
//! A [`WeightGroup`] is read and cached as a unit, and belongs to a [`Segment`], which owns its slot. A
//! segment's index decides evictions immediately, without touching weights or a clock, and queues a
//! [`Transfer`] for the [reads](io) to carry out. So hits never depend on the speed of flash, and a replay,
//! which has only the indices, reproduces a run's hits exactly.
//!
//! | Segment | Holds | Evicts |
//! |---|---|---|
//! | [`Fixed`] | Slices of the matrices that every token needs | Last of all, and then it streams them a layer ahead |
//! | [Hot](cache) | Clusters of one size | The coldest, by a policy's [`Heat`] |
//! | [Cold](neurons) | Single neurons | As a policy chooses from the [`NeuronCache`] |

pub(crate) mod cache;
mod cluster;
pub(crate) mod fill;
pub(crate) mod fixed;
mod geometry;
mod group;
pub(crate) mod io;
mod landing;
mod load;
mod model;
pub(crate) mod neurons;
mod ngram_table;
mod split;
mod table;

use bevy_app::App;
use bevy_ecs::prelude::*;
pub(crate) use cache::rank_ahead;
pub(crate) use cache::{ClusterCache, spawn_cache};
pub use cache::{Guesses, Misses};
pub(crate) use cluster::{ClusterMap, ClusterTensors, Needs};
pub use cluster::{Heat, NeuronCluster, Place, Placement, Residency};
pub(crate) use fixed::Fixed;
pub(crate) use group::{FlashExtent, Slots, Transfer, Transfers, Urgency, WeightGroup, Weights};
pub use group::{Segment, SegmentKind};
pub use io::IoRequest;
pub(crate) use io::{Io, IoQueue, Reader};
pub use landing::Verify;
pub use load::LoadWatcher;
pub(crate) use load::{Loader, record_bytes};
pub(crate) use model::{
    LayerEmbedding, Linear, Model, ModelLayer, Models, RECURRENT_INPUTS, Sparsity, Step, layer_span,
};
pub use neurons::{Firing, NeuronCache, Reading};
pub(crate) use ngram_table::NGramTable;
pub use split::Split;
pub(crate) use table::Table;

use crate::{
    executor::{Streaming, WhileStreaming},
    schedule::{Layer, LayerSet, ReserveSet, Stage, Token},
    step::Batch,
};

/// Adds the systems that keep the cache's index. A replay has these too.
pub(crate) fn index_plugin(app: &mut App) {
    let systems = (
        cache::look_up.in_set(LayerSet::Lookup).in_set(WhileStreaming),
        cache::retain.in_set(LayerSet::Retain).after(Stage::ReadOrder),
        cache::prefetch.in_set(LayerSet::Prefetch).after(Stage::Prefetch),
    );
    app.add_systems(Layer, systems).add_systems(Token, cache::resize.in_set(ReserveSet::Evict));
}

/// Adds the systems that give the slots' memory back, and bring the fixed weights in.
pub(crate) fn slots_plugin(app: &mut App) {
    let next_layer = fixed::await_next_layer.in_set(LayerSet::NextLayer);
    let systems = (
        (fixed::resize, release_slots).chain().in_set(ReserveSet::Release),
        (fixed::settle, find_streaming).chain().in_set(ReserveSet::Refill),
    );
    let moving = (ReserveSet::Evict, ReserveSet::Release, ReserveSet::Refill).run_if(may_move);
    app.add_systems(Layer, next_layer).add_systems(Token, systems).configure_sets(Token, moving);
}

/// Whether a step could read or evict anything. It cannot while a single model decodes from memory and the
/// segments' sizes are unchanged.
fn may_move(
    (streaming, batch, models): (Res<Streaming>, Res<Batch>, Res<Models>),
    split: Res<Split>,
    mut last: Local<Option<(usize, u64, u64)>>,
) -> bool {
    let shares = (split.fixed, split.granted().hot, split.granted().cold);
    last.replace(shares) != Some(shares)
        || streaming.0
        || !batch.is_decode
        || models.draft.is_some()
}

/// Frees the slots that the segments have given up, before anything else takes their memory.
pub(crate) fn release_slots(models: Res<Models>, mut io: Io) -> Result {
    for model in models.all() {
        let mut reader = io.of(model)?;
        reader.queue.begin_step();
        if reader.transfers.iter().any(|transfer| transfer.to.is_none()) {
            reader.catch_up(0)?;
        }
    }
    Ok(())
}

/// Once the cache has every cluster, waits for the last of them, so that the layers can do without
/// the systems that stream.
fn find_streaming(
    batch: Res<Batch>,
    cache: Single<(Entity, &ClusterCache, &Model)>,
    fixed: Query<&Fixed>,
    mut streaming: ResMut<Streaming>,
    mut io: Io,
    mut all_landed: Local<bool>,
) -> Result {
    let (main, cache, model) = *cache;
    let mut reader = io.of(main)?;
    reader.queue.unfilled.begin_step(!batch.outputs.is_empty());
    if !cache.is_whole {
        *all_landed = false;
    } else if !*all_landed && reader.next_unread()?.is_none() {
        reader.finish()?;
        *all_landed = cache.segments.iter().all(|&segment| reader.is_filled(segment));
    }
    // A draft model is whole whenever it runs.
    streaming.0 = batch.model == main && !(*all_landed && fixed.get(model.fixed)?.is_whole);
    Ok(())
}
