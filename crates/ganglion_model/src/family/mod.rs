//! A family maps a model's files to the engine's types: settings to an [`Architecture`], and tensor names to parts.
//!
//! Adding one takes a file beside `llama.rs` and a line in [`FAMILIES`].

mod bamboo;
mod decoder;
mod deepseek;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mamba;
mod mistral;
mod names;
mod nemotron_h;
pub(crate) mod powerinfer;
mod qwen;
mod qwen3_5;
mod qwen4;
mod rope;
mod settings;
mod smallthinker;
mod sparsellama;
mod turbosparsemixtral;

use std::ops::Range;

use names::Names;
use serde_json::Value;
pub(crate) use settings::{Dialect, Settings};

use crate::{
    Architecture, DraftHead, Error, LayerSpec, Mixer, Part, PredictorInput, Result, part::Presence,
};

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    mistral::DENSE,
    mistral::MIXTURE,
    mistral::MINISTRAL3,
    qwen::QWEN2,
    qwen::QWEN2_MIXTURE,
    qwen::QWEN3,
    qwen::QWEN3_MIXTURE,
    qwen3_5::DENSE,
    qwen3_5::MIXTURE,
    qwen3_5::NEXT,
    qwen4::FLASH_NEXT,
    qwen4::MIXTURE,
    qwen4::DENSE,
    granite::DENSE,
    granite::MIXTURE,
    granite::SHARED_MIXTURE,
    granite::HYBRID,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED,
    gemma4::ASSISTANT,
    glm4_moe::FAMILY,
    deepseek::V3,
    deepseek::KIMI_K2,
    deepseek::GLM_FLASH,
    nemotron_h::FAMILY,
    nemotron_h::MIXTURE,
    smallthinker::FAMILY,
    gpt_oss::FAMILY,
    lfm2::DENSE,
    lfm2::MIXTURE,
    bamboo::FAMILY,
    turbosparsemixtral::FAMILY,
    sparsellama::FAMILY,
];

pub(crate) struct Family {
    /// `model_type` in `config.json`, and `general.architecture` in GGUF.
    name: settings::Key,
    /// Whether GGUF orders the rows of Q and K for a RoPE that turns adjacent pairs.
    pub gguf_pairs_adjacent: bool,
    /// The family's own tensor names, which take precedence over Llama's. Every optional part named here is
    /// required in each layer that can have it.
    tensors: &'static [Names],
    /// Overrides that rule for an optional part. `Some(Some(_))` says whether models have the part, and
    /// `Some(None)` allows either.
    pub options: fn(&Settings, Part) -> Result<Option<Option<bool>>>,
    /// Whether its files number a layer's mixer and its feed-forward network as two blocks.
    splits_layers: bool,
    pub form: fn(Part, Dialect) -> Form,
    /// Its own names for settings, each with the usual one.
    aliases: &'static [(&'static str, &'static str)],
    /// An object of the settings whose defaults are not Llama's, in either dialect.
    defaults: fn() -> Value,
    describe: fn(&Settings) -> Result<Architecture>,
    pub predictors: fn(&Settings) -> Result<Option<Predictors>>,
}

/// How a tensor in a family's files differs from the part that it gives.
#[derive(Clone, Copy, Default)]
pub(crate) struct Form {
    /// Whether its rows take turns with those of the next part in the same tensor: a head's at a
    /// time if they are queries, and otherwise one by one.
    pub alternates: bool,
    /// Whether it has a row for each input, if it is in floats.
    pub is_transposed: bool,
    /// Maps a stored value to the value that the forward pass uses.
    pub value: Option<fn(f32) -> f32>,
}

/// What one tensor holds: some parts of a layer, or a single expert's share of them.
#[derive(Clone, Copy)]
pub(crate) struct Purpose {
    pub parts: &'static [Part],
    pub layer: usize,
    pub expert: Option<usize>,
}

/// The predictors that are part of a family's reference arithmetic, but for their ranks.
pub(crate) struct Predictors {
    pub input: PredictorInput,
    pub threshold: f32,
    /// Whether all of the family's models have them.
    pub required: bool,
}

impl Family {
    pub fn find(file: &str, dialect: Dialect, name: &str) -> Result<&'static Self> {
        Self::find_among(FAMILIES, file, dialect, name)
    }

    pub fn find_powerinfer(file: &str, name: &str) -> Result<&'static Self> {
        Self::find_among(powerinfer::FAMILIES, file, Dialect::Gguf, name)
    }

    fn find_among(
        families: &'static [Self],
        file: &str,
        dialect: Dialect,
        name: &str,
    ) -> Result<&'static Self> {
        let spelled = |family: &Self| family.name.spelled(dialect);
        let known = families.iter().filter(|family| !spelled(family).is_empty());
        // This suffix marks the text model within a multimodal one.
        let whole = name.strip_suffix("_text").unwrap_or(name);
        known.clone().find(|family| spelled(family) == whole).ok_or_else(|| {
            let names: Vec<_> = known.map(spelled).collect();
            let advice = format!("Choose a model of one of these: {}", names.join(", "));
            Error::unsupported(file, format!("the architecture `{name}` is not supported"), advice)
        })
    }

    /// A file's settings under their usual names, and with the family's defaults.
    pub fn complete(&self, settings: Settings) -> Settings {
        settings.renamed(self.aliases).with_defaults((self.defaults)())
    }

    /// The model that [complete](Self::complete) settings describe.
    pub fn describe(&self, settings: &Settings) -> Result<Architecture> {
        let mut architecture = (self.describe)(settings)?;
        let settings::Key(name, in_gguf) = self.name;
        architecture.name = if name.is_empty() { in_gguf } else { name }.to_owned();
        settings.check(crate::validate::architecture(&architecture))?;
        Ok(architecture)
    }

    /// The same `model` with the multi-token-prediction head that its tensors show, if it has one that
    /// can be run. The head's layer is like the model's last with attention.
    pub fn with_head(&self, model: &Architecture, settings: &Settings) -> Option<Architecture> {
        let (depth, has) = (model.layers.len(), |name: &str| settings.tensor(name).is_some());
        let is_split = has("mtp.fc_hidden.weight");
        let is_whole = has("mtp.fc.weight")
            || has(&format!("layers.{depth}.eh_proj.weight"))
            || has(&format!("blk.{depth}.nextn.eh_proj.weight"));
        let mixer =
            model.layers.iter().rev().map(|it| it.mixer).find(|it| it.attention().is_some())?;
        let mut whole = (!self.splits_layers && (is_split || is_whole)).then(|| model.clone())?;
        whole.layers.push(LayerSpec { mixer, ffn: model.layers.last()?.ffn });
        whole.draft_head = Some(DraftHead::LastLayer { is_split });
        crate::validate::architecture(&whole).ok().map(|()| whole)
    }

    /// The numbers of the blocks that are not run, in a file with this many `heads` after the model.
    pub fn skipped_blocks(&self, model: &Architecture, heads: usize) -> Range<usize> {
        let run = if self.splits_layers { halves(model).count() } else { model.layers.len() };
        run..run.max(run - usize::from(model.head_layer().is_some()) + heads)
    }

    /// Whether its models have this optional part wherever they could.
    pub fn always_has(&self, part: Part) -> bool {
        // Both references take a layer without a scale to have a scale of one.
        let mut entries = self.tensors.iter().copied().flatten();
        part != Part::LayerScale && entries.any(|(_, parts)| parts.contains(&part))
    }

    /// What the tensor of this name is for in `model`.
    pub fn purpose(&self, model: &Architecture, name: &str) -> Option<Purpose> {
        let (layer, name) = self.locate(model, name)?;
        let usual: &[Names] =
            if layer.is_some() { &[names::LAYER, names::QKV_BIASES] } else { &[names::MODEL] };
        let is_in = |part: &Part, layer| part.of(layer).presence(model) != Presence::Never;
        let entries = self.tensors.iter().chain(usual).copied().flatten();
        let purposes = entries.filter_map(|&(known, parts)| {
            let expert = match known.split_once('*') {
                Some((start, end)) => {
                    Some(name.strip_prefix(start)?.strip_suffix(end)?.parse().ok()?)
                }
                None => (known == name).then_some(None)?,
            };
            let is_numbered = layer.is_some();
            let layer = match (layer, parts) {
                (None, [part]) => (0..model.layers.len()).find(|&layer| is_in(part, layer))?,
                _ => layer.unwrap_or(0),
            };
            let has_place = |part: &Part| match is_numbered {
                true => part.is_in_layer() && is_in(part, layer),
                false => part.may_be_unnumbered() && is_in(part, layer),
            };
            parts.iter().all(has_place).then_some(Purpose { parts, layer, expert })
        });
        purposes.min_by_key(|purpose| purpose.parts.is_empty())
    }

    /// The layer that a tensor's `name` puts it in, if any, and its name within that.
    fn locate<'a>(&self, model: &Architecture, name: &'a str) -> Option<(Option<usize>, &'a str)> {
        if name.starts_with("mtp.") {
            let within = name.strip_prefix("mtp.layers.0.").unwrap_or(name);
            return Some((Some(model.head_layer()?), within));
        }
        let Some((block, name)) = split_layer(name) else { return Some((None, name)) };
        if !self.splits_layers {
            return Some((Some(block), name));
        }
        let (layer, is_ffn) = halves(model).nth(block)?;
        let is_norm = matches!(name, "norm.weight" | "attn_norm.weight");
        let norm = if is_ffn { "ffn_norm.weight" } else { "attn_norm.weight" };
        Some((Some(layer), if is_norm { norm } else { name }))
    }
}

/// Each mixer and feed-forward network in turn: its layer, and whether it is the latter.
fn halves(model: &Architecture) -> impl Iterator<Item = (usize, bool)> {
    model.layers.iter().enumerate().flat_map(|(index, layer)| {
        let mixer = (layer.mixer != Mixer::Absent).then_some((index, false));
        mixer.into_iter().chain((!layer.ffn.is_absent()).then_some((index, true)))
    })
}

/// The layer that a tensor belongs to, and its name within it.
pub(crate) fn split_layer(name: &str) -> Option<(usize, &str)> {
    let name = name.strip_prefix("layers.").or_else(|| name.strip_prefix("blk."))?;
    let (layer, name) = name.split_once('.')?;
    Some((layer.parse().ok()?, name))
}
