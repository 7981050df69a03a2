//! Neuron-level sparsity: the systems that only a model of bundles needs.
//!
//! A predictor says which neurons each row needs. Clusters that are in memory whole take the usual
//! way through the cache and the queues. Of any other, the needed neurons are found in the cold
//! segment or read one by one, unless so many are missing that the whole cluster is quicker.
//!
//! ```text
//! predict ─► survey ─► Reading ─► look up ─┬─► read gate ─► compute gate ─► read up, down ─┬─► compute
//!                                          ├─► read bundle ────────────────────────────────┤
//!                                          └─► cold segment ───────────────────────────────┘
//! ```
//!
//! Each neuron's contribution is rounded to integers by itself. So where it was found, and what it
//! was computed beside, change no bit.

mod arrivals;
mod cold;
mod compute;
mod finish;
mod glean;
mod layout;
mod lookup;
mod mapped;
mod masks;
mod predict;
mod reads;
mod timing;

use bevy_app::App;
use bevy_ecs::prelude::*;
pub(crate) use cold::Cold;
pub(crate) use compute::Located;
pub use finish::{Observation, Observer};
use ganglion_model::{Manifest, Pack, Predictor};
pub(crate) use glean::Gleaner;
pub(crate) use layout::LayerBundles;
pub use lookup::Firing;
pub(crate) use masks::Masks;
pub(crate) use predict::Predicted;
pub(crate) use reads::{Span, Staging};
pub(crate) use timing::ReadTimes;

use crate::{
    Config, Error, Layer, LayerSet, NeuronCluster, Stage, Token, TokenSet,
    accelerator::Divided,
    cache::Classes,
    executor::WhileStreaming,
    layer::{self, fetch::Waiting},
    policy::{Overlap, Stages},
    token::reserve,
    world::{FlashQueue, Model},
};

/// The most that a prefill streams through. It waits for compute and not for flash, and all that
/// the ring takes from the hot segment has to be read again afterwards.
const PREFILL_STREAM_BYTES: u64 = 64 << 20;

/// How far a model's sparsity goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Sparsity {
    /// Every neuron of a cluster is computed.
    None,
    /// A neuron whose gate is zero is skipped, but every gate has to be read.
    Gated,
    /// Only the neurons that a predictor names are read.
    Predicted,
}

impl Sparsity {
    pub fn of(Manifest { architecture, .. }: &Manifest, config: &Config) -> Self {
        let layers = architecture.layers.iter().map(|layer| match layer.ffn.predictor {
            Some(predictor) if is_used(predictor, config) => Self::Predicted,
            _ if layer.ffn.activation.is_sparse() => Self::Gated,
            _ => Self::None,
        });
        layers.max().unwrap_or(Self::None)
    }
}

fn is_used(predictor: Predictor, config: &Config) -> bool {
    !predictor.trained || config.trained_predictor
}

/// Adds the systems that compute bundles, wherever they are.
pub(crate) fn compute_plugin(app: &mut App) {
    let predict = predict::predict_neurons.after(layer::predict::Routed).in_set(LayerSet::Predict);
    let finish = finish::finish_neurons.before(layer::merge::merge).in_set(LayerSet::Merge);
    app.add_systems(Layer, (predict, finish));
}

/// Adds the systems that cache and read single neurons.
pub(crate) fn streaming_plugin(app: &mut App) {
    use LayerSet::*;
    use layer::sparse_compute::{compute_arrivals, compute_hits};

    app.register_required_components::<NeuronCluster, Firing>();
    let adopt = cold::adopt_clusters.after(reserve::release_slots).before(reserve::allocate);
    app.add_systems(Token, adopt.in_set(TokenSet::Reserve));
    let look_up = lookup::look_up_neurons.after(Stage::Reading).after(Divided);
    let find = (lookup::survey.before(Stage::Reading), look_up);
    let find = find.chain().before(layer::lookup::look_up).in_set(Lookup);
    let hits = arrivals::compute_cold.before(compute_hits).in_set(SparseCompute);
    app.add_systems(Layer, (find, hits).in_set(WhileStreaming));

    let misses = if app.world().resource::<Stages>().mapped {
        mapped::compute_mapped.into_configs()
    } else {
        app.add_systems(Layer, arrivals::fetch_neurons.before(layer::fetch::fetch).in_set(Fetch));
        if app.world().resource::<Stages>().overlap != Overlap::Cluster {
            let wait = arrivals::wait_for_neurons.before(layer::fetch::wait_for_reads);
            app.add_systems(Layer, wait.in_set(Waiting));
        }
        arrivals::compute_neuron_arrivals.into_configs()
    };
    let misses = misses.after(compute_hits).after(Prefetch).before(compute_arrivals);
    app.add_systems(Layer, misses.in_set(SparseCompute).in_set(WhileStreaming));
}

/// Gives a `model` that has been loaded its cold segment, and the buffers that neurons are read into.
pub(crate) fn spawn_segment(
    world: &mut World,
    model: Entity,
    pack: &Pack,
    plan: &ganglion_plan::Plan,
    config: &Config,
) -> Result<(), Error> {
    let (loaded, queue) = world.entity(model).components::<(&Model, &FlashQueue)>();
    let footprint = loaded.footprint.neurons;
    let chunk = loaded.footprint.classes.iter().map(|class| class.slot_bytes).max().unwrap_or(0);
    let cold = Cold::new(footprint, queue.arena.clone(), chunk).map_err(Error::memory)?;
    let staging = Staging::new(&queue.arena, footprint).map_err(Error::memory)?;
    world.spawn(cold);
    world.insert_resource(staging);
    world.insert_resource(lookup::ColdHits(Vec::with_capacity(footprint.widest_layer)));
    world.insert_resource(glean::Gleanings(Vec::with_capacity(footprint.widest_layer)));
    world.insert_resource(reads::NeuronReads::new(footprint, plan.tactics.longest_read));
    world.resource_mut::<Classes>().most_streamed = PREFILL_STREAM_BYTES;
    if world.resource::<Stages>().mapped {
        world.insert_resource(mapped::MappedPack::open(pack, config)?);
    }
    Ok(())
}
