//! SmallThinker: a router that runs before attention, ReGLU experts, and global layers without
//! positions between local ones.

use serde_json::json;

use super::{
    Dialect, Family, Settings,
    decoder::{self, Variation, WINDOW},
    llama, rope,
    settings::Key,
};
use crate::{Activation, Architecture, Mixer, Part, Result, Routing, Scoring};

pub(super) const FAMILY: Family = Family {
    name: Key("smallthinker", "smallthinker"),
    gguf_pairs_adjacent: false,
    tensors: &[&[
        ("block_sparse_moe.primary_router.weight", &[Part::Router]),
        ("block_sparse_moe.experts.*.gate.weight", &[Part::Gate]),
        ("block_sparse_moe.experts.*.up.weight", &[Part::Up]),
        ("block_sparse_moe.experts.*.down.weight", &[Part::Down]),
    ]],
    aliases: &[
        ("moe_num_primary_experts", decoder::EXPERTS.0),
        ("moe_num_active_primary_experts", "num_experts_per_tok"),
        ("moe_ffn_hidden_size", decoder::NEURONS.0),
        ("expert_feed_forward_length", decoder::NEURONS.1),
        ("sliding_window_size", WINDOW.0),
    ],
    defaults: || json!({"sliding_window": GGUF_WINDOW}),
    describe,
    ..llama::FAMILY
};

/// The window that llama.cpp gives the local layers, whatever a file says.
const GGUF_WINDOW: usize = 4096;
/// Without a list, the first of each this many layers is global.
const PERIOD: usize = 4;

fn describe(settings: &Settings) -> Result<Architecture> {
    settings.refuse(&[Key("moe_enable_secondary_experts", ""), decoder::SLIDING])?;
    settings.only(Key("moe_enable_early_router", ""), |it| it == true)?;
    let is_softmax = settings.flag(Key("moe_primary_router_apply_softmax", ""))? == Some(true);
    let usual = if is_softmax { Scoring::Softmax } else { Scoring::Sigmoid };
    let scoring = decoder::scoring(settings)?.unwrap_or(usual);
    let routing = Variation::routed(settings)?.routing.map(|it| Routing {
        scoring,
        before_mixer: true,
        ..it
    });
    let variation =
        Variation { activation: Some(Activation::Reglu), routing, ..Variation::default() };
    let mut model = decoder::describe(&settings.without(&[WINDOW]), variation)?;
    model.ropes.push(rope::still());

    let is_gguf = settings.dialect == Dialect::Gguf;
    let is_mixed = is_gguf && settings.size(WINDOW)? > Some(0);
    let window = if is_gguf { Some(GGUF_WINDOW) } else { settings.size(WINDOW)? };
    let flags = |name, usual: &dyn Fn(usize) -> bool| {
        settings.layers_of_kind(Key(name, ""), "1", model.layers.len(), usual)
    };
    let slides = flags("sliding_window_layout", &|layer| is_mixed && layer % PERIOD > 0)?;
    let rotates = flags("rope_layout", &|layer| !is_mixed || layer % PERIOD > 0)?;
    for ((layer, slides), rotates) in model.layers.iter_mut().zip(slides).zip(rotates) {
        if let Mixer::Attention(attention) = &mut layer.mixer {
            attention.window = window.filter(|&window| slides && window < model.context);
            attention.rope = usize::from(!rotates);
        }
    }
    Ok(model)
}
