//! The Llama decoder, which other families describe by how they differ from it.

use serde_json::Value;

use super::{
    Dialect, rope,
    settings::{Key, Settings},
};
use crate::{
    Activation, Architecture, Attention, ExpertGroups, Ffn, KvSource, LayerSpec, Mixer, Result,
    Routing, Scoring,
    validate::{self, MAX_HEAD_DIM, MAX_LAYERS},
};

pub(super) const ACTIVATION: Key = Key("hidden_act", "hidden_activation");
pub(super) const EXPERTS: Key = Key("num_local_experts", "expert_count");
pub(super) const HEAD_DIM: Key = Key("head_dim", "attention.key_length");
pub(super) const KV_HEADS: Key = Key("num_key_value_heads", "attention.head_count_kv");
pub(super) const LOGIT_CAP: Key = Key("final_logit_softcapping", "final_logit_softcapping");
pub(super) const NORMALIZE: Key = Key("norm_topk_prob", "expert_weights_norm");
pub(super) const PER_LAYER: Key = Key("per_layer_config", "");
pub(super) const SHARED: Key =
    Key("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
pub(super) const SLIDING: Key = Key("layer_types", "attention.sliding_window_pattern");
pub(super) const TEMPERATURE: Key = Key("", "attention.temperature_scale");
pub(super) const WINDOW: Key = Key("sliding_window", "attention.sliding_window");

pub(super) const GRANITE_SHARED: Key = Key("shared_intermediate_size", "");
pub(super) const LEADING_DENSE: Key = Key("first_k_dense_replace", "leading_dense_block_count");
pub(super) const NEURONS: Key = Key("intermediate_size", "feed_forward_length");
const ROUTED_SCALE: Key = Key("routed_scaling_factor", "expert_weights_scale");
const GROUPS: Key = Key("n_group", "expert_group_count");

pub(super) const ROUTED_ALIAS: (&str, &str) = ("n_routed_experts", EXPERTS.0);
pub(super) const EXPERTS_ALIAS: (&str, &str) = ("num_experts", EXPERTS.0);

/// Settings that would change the arithmetic. A family that honours one [takes it
/// out](Settings::without) first.
const REFUSED: &[Key] = &[
    LOGIT_CAP,
    PER_LAYER,
    SHARED,
    Key("mlp_bias", ""),
    Key("rope_interleaved", ""),
    Key("attn_logit_softcapping", "attn_logit_softcapping"),
    GRANITE_SHARED,
    TEMPERATURE,
    Key("", "attention.rope_pattern"),
    Key("clip_qkv", "attention.clamp_kqv"),
    Key("", "attention.max_alibi_bias"),
];

/// How all of a family's layers differ from Llama's.
#[derive(Clone, Copy, Default)]
pub(super) struct Variation {
    /// In place of one over the root of the head size.
    pub attention_scale: Option<f64>,
    /// In place of [`Activation::Silu`], from a family that has read [`ACTIVATION`] itself.
    pub activation: Option<Activation>,
    pub routing: Option<Routing>,
    /// Whether the reference lets RoPE leave the end of a head as it is.
    pub partial_rope: bool,
}

impl Variation {
    /// Every layer is MoE, with experts as wide as a dense layer would be.
    pub fn routed(settings: &Settings) -> Result<Self> {
        Ok(Self { routing: Some(routing(settings)?), ..Self::default() })
    }
}

/// The defaults are those of `LlamaConfig`.
pub(super) fn describe(settings: &Settings, variation: Variation) -> Result<Architecture> {
    let hidden = settings.size_or(Key("hidden_size", "embedding_length"), 4096)?;
    let context = settings.size_or(Key("max_position_embeddings", "context_length"), 2048)?;
    let layers = settings.size_or(Key("num_hidden_layers", "block_count"), 32)?;
    let layers = layers.saturating_sub(settings.mtp_layers()?);
    let heads = settings.size_or(Key("num_attention_heads", "attention.head_count"), 32)?;
    let head_dim = settings.size(HEAD_DIM)?.unwrap_or(hidden / heads.max(1));
    let norm_eps = settings.number(Key("rms_norm_eps", "attention.layer_norm_rms_epsilon"))?;
    settings.check(validate::count("the number of layers", layers, MAX_LAYERS))?;
    settings.check(validate::count("the head size", head_dim, MAX_HEAD_DIM))?;

    let spans_context = |window: &Value| window == 0 || window.as_u64() >= Some(context as u64);
    settings.refuse(REFUSED)?;
    if variation.activation.is_none() {
        settings.only(ACTIVATION, |name| name == "silu" || name == "swish")?;
    }
    settings.only(WINDOW, spans_context)?;
    settings.only(Key("is_causal", "attention.causal"), |causal| causal == true)?;
    settings.only(Key("", "attention.value_length"), |len| len == head_dim)?;

    let layer = |layer| {
        let attention = Attention {
            heads,
            kv_heads: settings.size_in(layer, KV_HEADS)?.unwrap_or(heads),
            head_dim,
            scale: variation.attention_scale.unwrap_or((head_dim as f64).sqrt().recip()) as f32,
            rope: 0,
            window: None,
            kv: KvSource::Own,
            normalize_values: false,
            temperature: None,
            indexer: None,
        };
        let ffn = Ffn {
            neurons: settings
                .size_in(layer, NEURONS)?
                .map_or_else(|| settings.size_or(NEURONS, 11008), Ok)?,
            activation: variation.activation.unwrap_or(Activation::Silu),
            routing: variation.routing,
            predictor: None,
            shared: None,
        };
        Ok(LayerSpec { mixer: Mixer::Attention(attention), ffn })
    };
    Ok(Architecture {
        name: String::new(),
        vocab: settings.size_or(Key("vocab_size", "vocab_size"), 32000)?,
        hidden,
        context,
        norm_eps: norm_eps.unwrap_or(1e-6) as f32,
        embedding_scale: 1.0,
        residual_scale: 1.0,
        logit_scale: 1.0,
        ropes: vec![rope::describe(settings, head_dim, context, variation.partial_rope)?],
        layers: (0..layers).map(layer).collect::<Result<_>>()?,
        logit_cap: None,
        layer_embedding: None,
        streams: None,
        ngrams: Vec::new(),
        draft_head: None,
    })
}

/// The sliding window, unless it spans the context.
pub(super) fn window(settings: &Settings, context: usize) -> Result<Option<usize>> {
    Ok(settings.size(WINDOW)?.filter(|&window| window < context))
}

/// Gives the window to the layers that the settings list, or else to the `usual` ones.
pub(super) fn slide(
    model: &mut Architecture,
    settings: &Settings,
    usual: impl Fn(usize) -> bool,
) -> Result<()> {
    let window = window(settings, model.context)?;
    let slides =
        settings.layers_of_kind(SLIDING, "sliding_attention", model.layers.len(), usual)?;
    for (layer, slides) in model.layers.iter_mut().zip(slides) {
        if let (Mixer::Attention(attention), true) = (&mut layer.mixer, slides) {
            attention.window = window;
        }
    }
    Ok(())
}

fn routing(settings: &Settings) -> Result<Routing> {
    settings.only(ROUTED_SCALE, |scale| matches!(scale.as_f64(), Some(0.0 | 1.0)))?;
    settings.only(GROUPS, |groups| groups == 0 || groups == 1)?;
    let active = settings.size_or(Key("num_experts_per_tok", "expert_used_count"), 2)?;
    Ok(Routing::new(settings.size_or(EXPERTS, 8)?, active))
}

/// Replaces a `layer`'s `dense` network with MoE, whose experts have their own width.
pub(super) fn mixture(
    settings: &Settings,
    layer: usize,
    dense: Ffn,
    is_shared: bool,
) -> Result<Ffn> {
    let normalize = settings.flag(NORMALIZE)?.unwrap_or(true);
    let routing = Routing { normalize, ..routing(settings)? };
    // Early GGUF files leave both widths to be worked out from the dense one.
    let key = Key("moe_intermediate_size", "expert_feed_forward_length");
    let implied =
        (settings.dialect == Dialect::Gguf).then(|| dense.neurons / routing.active.max(1));
    let neurons = settings.size_in(layer, key)?.or(implied).ok_or_else(|| settings.lacks(key))?;
    let shared = settings.size(SHARED)?.unwrap_or(dense.neurons);
    Ok(Ffn { neurons, routing: Some(routing), shared: is_shared.then_some(shared), ..dense })
}

/// DeepSeek's [mixture]: a router that may have groups and a scale, beside a shared expert as wide as
/// some routed ones.
pub(super) fn scaled_mixture(
    settings: &Settings,
    layer: usize,
    dense: Ffn,
    scoring: Scoring,
) -> Result<Ffn> {
    let ffn = mixture(&settings.without(&[ROUTED_SCALE, GROUPS]), layer, dense, false)?;
    let scale = settings.factor(ROUTED_SCALE)?.map(|it| it as f32).filter(|&it| it != 1.0);
    let count = settings.size(GROUPS)?.unwrap_or(1);
    let active = settings.size(Key("topk_group", "expert_group_used_count"))?.unwrap_or(1);
    let groups = (count > 1 && active != count).then_some(ExpertGroups { count, active });
    let shared = settings.size(Key("n_shared_experts", "expert_shared_count"))?.unwrap_or(0);
    Ok(Ffn {
        routing: ffn.routing.map(|it| Routing { scoring, scale, groups, ..it }),
        shared: (shared > 0).then(|| shared.saturating_mul(ffn.neurons)),
        ..ffn
    })
}

/// The kind of router that a GGUF file states.
pub(super) fn scoring(settings: &Settings) -> Result<Option<Scoring>> {
    let key = Key("", "expert_gating_func");
    settings.only(key, |function| function.as_u64().is_some_and(|it| it <= 2))?;
    Ok(settings
        .size(key)?
        .and_then(|it| [None, Some(Scoring::Softmax), Some(Scoring::Sigmoid)][it]))
}
