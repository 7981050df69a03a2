//! The cold segment: single neurons, from clusters that are not worth keeping whole.
//!
//! A predictor says which neurons each row needs. Clusters that are cached whole take the usual path through
//! the queues. For any other cluster, the needed neurons are found in the cold segment or read individually,
//! unless so many are missing that reading the whole cluster is faster.
//!
//! ```text
//! predict ─► survey ─► Reading ─► look up ─┬─► read gate ─► compute gate ─► read up, down ─┬─► compute
//!                                          ├─► read bundle ────────────────────────────────┤
//!                                          └─► cold segment ───────────────────────────────┘
//! ```
//!
//! Each neuron's contribution is rounded to integers separately. So the result does not depend on where a
//! neuron was found, or on which others were computed with it.

mod cache;
mod lookup;
mod reads;
mod slots;
mod timing;

use bevy_app::App;
use bevy_ecs::prelude::*;
pub use cache::NeuronCache;
pub(crate) use cache::{Located, Neuron};
use ganglion_flash::{Arena, FlashModel};
use ganglion_plan::{Footprint, Tuning};
use ganglion_trace::recording::Geometry;
pub use lookup::{Firing, Reading};
pub(crate) use lookup::{count_neurons, look_up_neurons};
pub(crate) use reads::{Miss, NeuronReads, Progress, is_intact};
pub(crate) use slots::ColdSlots;
pub(crate) use timing::{ReadTimes, measure_reads};

use super::{NeuronCluster, Segment, SegmentKind};
use crate::{
    compute::Allocator,
    error::Error,
    executor::WhileStreaming,
    schedule::{Layer, LayerSet, ReserveSet, Stage, Token},
};

/// Adds the systems that keep the cold segment's index. A replay has these too.
pub(crate) fn index_plugin(app: &mut App) {
    let find = (lookup::survey.before(Stage::Reading), look_up_neurons.after(Stage::Reading));
    let find = find.chain().before(super::cache::look_up).in_set(LayerSet::Lookup);
    app.register_required_components::<NeuronCluster, Firing>()
        .add_systems(Layer, find.in_set(WhileStreaming))
        .add_systems(Token, cache::resize.after(super::cache::resize).in_set(ReserveSet::Evict));
}

/// Adds the system that keeps its memory in step with that.
pub(crate) fn slots_plugin(app: &mut App) {
    app.add_systems(Token, slots::resize.after(super::release_slots).in_set(ReserveSet::Release));
}

/// Spawns an empty cold segment for `geometry`, without any memory for neurons.
pub(crate) fn spawn_index(world: &mut World, geometry: &Geometry) -> Result<Entity> {
    let (mut widths, clusters) = (vec![0; geometry.layers.len()], geometry.clusters.iter());
    clusters.clone().for_each(|cluster| widths[cluster.layer] += cluster.neurons);
    let bundle = geometry.layers.iter().map(|layer| layer.bundle_bytes).max().unwrap_or(0);
    let chunk = clusters.map(|cluster| cluster.slot_bytes as usize).max().unwrap_or(0);
    let (neurons, widest) = (widths.iter().sum(), widths.into_iter().max().unwrap_or(0));
    let cache =
        Allocator::allocate(|it| NeuronCache::declare(it, (neurons, widest), (bundle, chunk)))?;
    let times = FlashModel::new(Default::default(), geometry.read_rates.iter().copied())?;
    Ok(world.spawn((Segment::new(SegmentKind::Cold, 0), cache, ReadTimes(times))).id())
}

/// Gives the `cold` segment its memory, and the buffers that neurons are read into.
pub(super) fn add_slots(
    world: &mut World,
    cold: Entity,
    arena: &Arena,
    footprint: &Footprint,
    tuning: &Tuning,
) -> Result {
    let slots = Allocator::allocate(|alloc| declare_slots(alloc, arena, footprint, tuning));
    world.entity_mut(cold).insert(slots.map_err(Error::memory)?);
    Ok(())
}

fn declare_slots(
    alloc: &mut Allocator,
    arena: &Arena,
    footprint: &Footprint,
    tuning: &Tuning,
) -> (ColdSlots, NeuronReads) {
    let chunk = footprint.classes.iter().map(|class| class.slot_bytes).max().unwrap_or(0);
    let slots = ColdSlots::declare(alloc, arena, footprint.neurons.bundle, chunk);
    (slots, NeuronReads::declare(alloc, arena, footprint.neurons, tuning.longest_read))
}

/// What a model with a predictor takes for all this, outside the cache.
pub(super) fn record_bytes(footprint: &Footprint) -> usize {
    let sizes @ (1.., _) = (footprint.neurons.neurons, footprint.neurons.widest_layer) else {
        return 0;
    };
    let clusters: usize = footprint.classes.iter().map(|class| class.clusters).sum();
    let declare = |alloc: &mut Allocator| {
        alloc.set_aside::<(Firing, Reading)>(clusters);
        NeuronCache::declare(alloc, sizes, (1, 1));
        declare_slots(alloc, &Arena::default(), footprint, &Tuning::default())
    };
    Allocator::dry_run(declare).1
}
