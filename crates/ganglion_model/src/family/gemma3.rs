//! Gemma 3: local layers between global ones, each kind with a RoPE of its own, and norms on both sides
//! of each block.

use serde_json::{Value, json};

use super::{
    Dialect, Family, Form, Settings,
    decoder::{self, LOGIT_CAP, Variation, WINDOW},
    llama, names, rope,
    settings::Key,
};
use crate::{Activation, Architecture, Mixer, Part, Result};

pub(super) const FAMILY: Family = Family {
    name: Key("gemma3", "gemma3"),
    gguf_pairs_adjacent: false,
    tensors: &[
        &[
            ("post_attention_layernorm.weight", &[Part::PostMixerNorm]),
            ("pre_feedforward_layernorm.weight", &[Part::FfnNorm]),
            ("post_feedforward_layernorm.weight", &[Part::PostFfnNorm]),
            ("post_attention_norm.weight", &[Part::PostMixerNorm]),
            ("post_ffw_norm.weight", &[Part::PostFfnNorm]),
        ],
        names::QK_NORMS,
    ],
    form: |part, dialect| {
        let is_offset = dialect == Dialect::Transformers && part.is_norm();
        Form { value: is_offset.then_some(|weight| 1.0 + weight), ..Form::default() }
    },
    aliases: &[("hidden_activation", "hidden_act")],
    defaults: || {
        json!({"vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216,
               "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
               "head_dim": 256, "max_position_embeddings": 131_072, "sliding_window": 4096,
               "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "rope_theta": 1e6,
               "rope_local_base_freq": 1e4, "rope.freq_base_swa": 1e4})
    },
    describe,
    ..llama::FAMILY
};

/// The number of layers by which llama.cpp knows the 27B model, whose scale GGUF does not record.
const LAYERS_OF_27B: usize = 62;

fn describe(settings: &Settings) -> Result<Architecture> {
    settings.only(decoder::ACTIVATION, |name| name == "gelu_pytorch_tanh")?;
    settings.refuse(&[Key("use_bidirectional_attention", "")])?;
    let variation = Variation { activation: Some(Activation::Gelu), ..Variation::default() };
    let mut model = decoder::describe(&of_kind(settings, false)?, variation)?;
    model.ropes.extend(decoder::describe(&of_kind(settings, true)?, variation)?.ropes);
    model.embedding_scale = (model.hidden as f32).sqrt();
    model.logit_cap = settings.factor(LOGIT_CAP)?.map(|cap| cap as f32);

    let period = settings.size(Key("sliding_window_pattern", ""))?.unwrap_or(6);
    let has_window = settings.size(WINDOW)? > Some(0);
    let usual = |layer: usize| has_window && !(layer + 1).is_multiple_of(period);
    let count = model.layers.len();
    let slides = settings.layers_of_kind(decoder::SLIDING, "sliding_attention", count, usual)?;
    let window = decoder::window(settings, model.context)?;
    let scalar = settings.number(Key("query_pre_attn_scalar", ""))?;
    for (layer, slides) in model.layers.iter_mut().zip(slides) {
        let Mixer::Attention(attention) = &mut layer.mixer else { continue };
        let implied = (count == LAYERS_OF_27B).then(|| model.hidden / attention.heads.max(1));
        let scalar = scalar.unwrap_or(implied.unwrap_or(attention.head_dim) as f64);
        attention.scale = scalar.sqrt().recip() as f32;
        if slides {
            (attention.rope, attention.window) = (1, window);
        }
    }
    Ok(model)
}

/// The settings as if all the layers were local, or all global. Only the latter's RoPE is scaled.
fn of_kind(all: &Settings, is_local: bool) -> Result<Settings> {
    let mut settings = all.without(&[WINDOW, LOGIT_CAP]);
    let (both, scaling) = (Key("rope_parameters", ""), Key("rope_scaling", "rope.scaling.type"));
    let kind = if is_local { "sliding_attention" } else { "full_attention" };
    let mut own =
        all.object(both)?.and_then(|it| it.get(kind)?.as_object()).cloned().unwrap_or_default();
    if is_local {
        let thetas =
            [("rope_local_base_freq", "rope_theta"), ("rope.freq_base_swa", "rope.freq_base")];
        settings = settings.renamed(&thetas).without(&[scaling, rope::FACTOR]);
    } else if all.dialect == Dialect::Transformers {
        own.extend(all.object(scaling)?.cloned().unwrap_or_default());
        settings = settings.without(&[scaling]);
    }
    settings.set(both, Value::Object(own));
    Ok(settings)
}
