//! The forward pass: from tokens to logits, with a file for each kind of mixer.
//!
//! ```text
//! embed ─► ( mixer ─► route ─► shared expert, beside the queues' clusters ─► merge )* ─► logits
//! ```

mod attend;
mod attention;
mod delta_net;
mod embed;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;
pub(crate) mod head;
mod indexer;
mod latent;
mod logits;
mod mamba;
mod merge;
mod ngrams;
mod observer;
mod predictor;
mod recurrent;
mod route;
mod router;
mod shared;
pub(crate) mod sticky;
mod streams;

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_model::{Manifest, Part};
pub(crate) use merge::merge;
pub use observer::{Observation, Observer};
pub use route::Prediction;
pub(crate) use router::Router;
pub use sticky::{Routing, Sticky};

use crate::{
    executor::{WhileStreaming, is_streaming},
    queues::cpu::compute_hot,
    schedule::{Layer, LayerSet, Stage, Token, TokenSet},
    stage::Replacements,
    weights::{fixed::await_first_layer, neurons::count_neurons},
};

/// The optional systems that others are ordered against, whether or not a model has them.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, SystemSet)]
enum Mixing {
    Recurrent,
    Indexer,
    Streams,
    FinalStreams,
    LayerEmbeddings,
}

/// Adds only the systems that at least one of the `models` needs, so that unused features have no overhead.
pub(crate) fn plugin(app: &mut App, models: &[&Manifest]) {
    use LayerSet::*;

    let layers = || models.iter().flat_map(|model| &model.architecture.layers);
    let embed =
        (embed::embed, embed::find_rotations, await_first_layer.run_if(is_streaming)).chain();
    app.add_systems(
        Token,
        (embed.in_set(TokenSet::Embed), logits::score_vocabulary.in_set(TokenSet::Logits)),
    );
    let mut shared = shared::compute_shared.in_set(DenseCompute).after(compute_hot);
    if layers().all(|layer| layer.ffn.shared.is_none()) {
        // Keep it in the streaming graph even without a shared expert. The longest chain starts first, and if
        // this one were shorter, a single thread would wait for neurons before it had computed the hits.
        shared = shared.in_set(WhileStreaming);
    }
    let systems = (
        (attention::project, attend::attend, attention::add_output).chain().in_set(Attention),
        route::route.in_set(Predict).before(Stage::Predict),
        shared,
        merge.in_set(Merge).before(NextLayer),
    );
    app.add_systems(Layer, systems);

    let mut parts = models.iter().flat_map(|it| &it.layout.layers).flat_map(|it| it.weights.keys());
    if parts.any(|part| matches!(part, Part::EmbeddingGate | Part::LayerScale)) {
        let embed = embed::embed_layers.after(embed::embed).before(embed::find_rotations);
        app.add_systems(Token, embed.in_set(TokenSet::Embed).in_set(Mixing::LayerEmbeddings));
        let finish = merge::finish_layer.in_set(Mixing::LayerEmbeddings);
        app.add_systems(Layer, finish.in_set(Merge).after(merge).before(NextLayer));
    }
    if layers().any(|layer| layer.mixer.attention().is_none()) {
        let mixer = (recurrent::project_channels, recurrent::recur).chain().in_set(Attention);
        app.add_systems(
            Layer,
            mixer.after(attend::attend).before(attention::add_output).in_set(Mixing::Recurrent),
        );
    }
    let attentions = || layers().filter_map(|layer| layer.mixer.attention());
    if attentions().any(|attention| attention.latent().is_some()) {
        let expand = latent::expand
            .after(attend::attend)
            .after(Mixing::Recurrent)
            .before(attention::add_output);
        let compress = latent::compress
            .after(attention::project)
            .before(attend::attend)
            .before(Mixing::Indexer);
        app.add_systems(Layer, (compress, expand).in_set(Attention));
    }
    if attentions().any(|attention| attention.indexer.is_some()) {
        let indexer =
            (indexer::index_blocks, indexer::select_blocks).chain().in_set(Mixing::Indexer);
        app.add_systems(
            Layer,
            indexer.after(attention::project).before(attend::attend).in_set(Attention),
        );
    }
    if models.iter().any(|model| model.architecture.streams.is_some()) {
        add_streams(app, models.iter().any(|model| !model.architecture.ngrams.is_empty()));
    }
    if models.iter().any(|model| model.architecture.draft_head.is_some()) {
        add_head(app);
    }
    if layers().any(|layer| layer.ffn.activation.is_sparse()) {
        let predict = predictor::predict_neurons.after(route::route).after(route::adopt_prediction);
        let count = (count_neurons, observer::observe).chain().before(merge).in_set(Merge);
        app.add_systems(Layer, (predict.after(Stage::Predict).in_set(Predict), count));
    }
    if app.world().non_send::<Replacements>().predictor.is_some() {
        let adopt = route::adopt_prediction.in_set(Predict).after(Stage::Predict);
        app.insert_resource(Prediction(Vec::new())).add_systems(Layer, adopt);
    }
}

fn add_streams(app: &mut App, has_ngrams: bool) {
    use LayerSet::*;

    let spread = streams::spread.after(Mixing::LayerEmbeddings).after(embed::embed);
    let spread = spread.before(embed::find_rotations).in_set(Mixing::Streams);
    app.add_systems(Token, spread.in_set(TokenSet::Embed));
    let before = streams::read_for_mixer.before(attention::project).in_set(Mixing::Streams);
    let last = streams::read_for_output.after(merge).after(Mixing::LayerEmbeddings);
    let systems = (
        (before, streams::read_for_ffn.after(attention::add_output)).in_set(Attention),
        last.in_set(Merge).in_set(Mixing::FinalStreams).before(NextLayer),
    );
    app.add_systems(Layer, systems);
    if has_ngrams {
        let systems =
            (ngrams::read_ngrams, ngrams::add_ngrams).chain().before(streams::read_for_mixer);
        app.add_systems(Layer, systems.in_set(Attention).in_set(Mixing::Streams));
    }
}

fn add_head(app: &mut App) {
    use LayerSet::*;

    let embeddings = head::keep_embeddings.after(embed::embed).before(embed::find_rotations);
    let systems = (
        embeddings.before(Mixing::LayerEmbeddings).before(Mixing::Streams).in_set(TokenSet::Embed),
        head::keep_drafted_states.after(logits::score_vocabulary).in_set(TokenSet::Logits),
    );
    let leave =
        head::leave_head.after(merge).after(Mixing::LayerEmbeddings).after(Mixing::FinalStreams);
    let around = (
        head::enter_head.before(attention::project).before(Mixing::Streams).in_set(Attention),
        leave.before(NextLayer).in_set(Merge),
    );
    app.add_systems(Token, systems).add_systems(Layer, around);
}
