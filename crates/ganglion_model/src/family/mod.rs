//! A family says how its files spell a model: settings to an [`Architecture`], names to parts.
//!
//! Adding one takes a file beside `llama.rs` and a line in [`FAMILIES`].

mod bamboo;
mod decoder;
mod gemma4;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral;
mod names;
pub(crate) mod powerinfer;
mod qwen;
mod qwen3_5;
mod rope;
mod settings;
mod sparsellama;
mod turbosparsemixtral;

use names::Names;
use serde_json::Value;
pub(crate) use settings::{Dialect, Settings};

use crate::{Architecture, Error, Part, PredictorInput, Result, part::Presence};

const FAMILIES: &[Family] = &[
    llama::FAMILY,
    mistral::DENSE,
    mistral::MIXTURE,
    qwen::QWEN2,
    qwen::QWEN2_MIXTURE,
    qwen::QWEN3,
    qwen::QWEN3_MIXTURE,
    qwen3_5::DENSE,
    qwen3_5::MIXTURE,
    granite::DENSE,
    granite::MIXTURE,
    gemma4::FAMILY,
    gemma4::UNIFIED,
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
    /// Its own names for tensors, which come before Llama's. It has every optional part that they
    /// name, in each layer with a place for it.
    tensors: &'static [Names],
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
    /// What a stored value stands for.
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
        // So a model that also sees or hears calls its text model.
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
        self.name.spelled(Dialect::Transformers).clone_into(&mut architecture.name);
        settings.check(crate::validate::architecture(&architecture))?;
        Ok(architecture)
    }

    /// Whether its models have this optional part wherever they could.
    pub fn always_has(&self, part: Part) -> bool {
        // Both references take a layer without a scale to have a scale of one.
        let mut entries = self.tensors.iter().copied().flatten();
        part != Part::LayerScale && entries.any(|(_, parts)| parts.contains(&part))
    }

    /// What the tensor of this name is for in `model`.
    pub fn purpose(&self, model: &Architecture, name: &str) -> Option<Purpose> {
        let (layer, name, usual): (_, _, &[Names]) = match split_layer(name) {
            Some((layer, name)) => (Some(layer), name, &[names::LAYER, names::QKV_BIASES]),
            None => (None, name, &[names::MODEL]),
        };
        let (is_in_layer, layer) = (layer.is_some(), layer.unwrap_or(0));
        let has_place = |part: &Part| {
            part.is_in_layer() == is_in_layer && part.of(layer).presence(model) != Presence::Never
        };
        let entries = self.tensors.iter().chain(usual).copied().flatten();
        let purposes = entries.filter_map(|&(known, parts)| {
            let expert = match known.split_once('*') {
                Some((start, end)) => {
                    Some(name.strip_prefix(start)?.strip_suffix(end)?.parse().ok()?)
                }
                None => (known == name).then_some(None)?,
            };
            parts.iter().all(has_place).then_some(Purpose { parts, layer, expert })
        });
        purposes.min_by_key(|purpose| purpose.parts.is_empty())
    }
}

/// The layer that a tensor belongs to, and its name within it.
pub(crate) fn split_layer(name: &str) -> Option<(usize, &str)> {
    let name = name.strip_prefix("layers.").or_else(|| name.strip_prefix("blk."))?;
    let (layer, name) = name.split_once('.')?;
    Some((layer.parse().ok()?, name))
}
