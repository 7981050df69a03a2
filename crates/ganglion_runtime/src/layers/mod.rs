//! The forward pass: from tokens to logits, with a file for each kind of mixer.
//!
//! ```text
//! embed ─► ( mixer ─► route ─► shared expert, beside the queues' clusters ─► merge )* ─► logits
//! ```

mod attention;
mod embed;
mod logits;
mod merge;
mod observer;
mod predictor;
mod recurrent;
mod route;
mod router;
mod shared;
pub(crate) mod sticky;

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

/// Adds the systems that any of the `models` needs. One that lacks a part pays nothing for it.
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
        // It stays where the graph forks. The longest chain starts first, and a shorter one here would
        // leave a lone thread waiting for neurons before it had computed the hits.
        shared = shared.in_set(WhileStreaming);
    }
    let systems = (
        (attention::project, attention::attend, attention::add_output).chain().in_set(Attention),
        route::route.in_set(Predict).before(Stage::Predict),
        shared,
        merge.in_set(Merge).before(NextLayer),
    );
    app.add_systems(Layer, systems);

    let mut parts = models.iter().flat_map(|it| &it.layout.layers).flat_map(|it| it.weights.keys());
    if parts.any(|part| matches!(part, Part::EmbeddingGate | Part::LayerScale)) {
        let embed = embed::embed_layers.after(embed::embed).before(embed::find_rotations);
        app.add_systems(Token, embed.in_set(TokenSet::Embed))
            .add_systems(Layer, merge::finish_layer.in_set(Merge).after(merge).before(NextLayer));
    }
    if layers().any(|layer| layer.mixer.attention().is_none()) {
        let mixer = (recurrent::project_channels, recurrent::recur).chain().in_set(Attention);
        app.add_systems(Layer, mixer.after(attention::attend).before(attention::add_output));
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
