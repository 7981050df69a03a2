//! All that a pack says about itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Architecture, Layout};

/// What a model computes, and where its weights lie.
///
/// Every manifest that this crate hands out has been checked: its shapes agree with each other,
/// its tensors lie inside their extents, and its extents inside the pack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Manifest {
    /// What the model computes.
    pub architecture: Architecture,
    /// Where its weights lie.
    pub layout: Layout,
}

impl Manifest {
    /// Whether its neurons have been sorted by how often they are needed.
    pub fn is_profiled(&self) -> bool {
        self.layout.layers.iter().all(|layer| !layer.firing.is_empty())
    }

    /// The size of all the weights, with the padding between extents.
    pub fn weight_bytes(&self) -> u64 {
        self.layout.extents().map(|(extent, _)| extent.padded_len()).sum()
    }
}

/// The tokenizer, chat template and settings of a model, verbatim and by file name.
///
/// A checkpoint gives whichever it has of `tokenizer.json`, `tokenizer_config.json`,
/// `special_tokens_map.json`, `generation_config.json`, `config.json`, `chat_template.jinja`,
/// `additional_chat_templates/tool_use.jinja` and `chat_template.json`.
/// Without the first, it gives `tokenizer.model` and `added_tokens.json` in its place.
/// A GGUF file gives `gguf_tokenizer.json`: one JSON object of its `tokenizer.*` keys and its name.
/// It also gives `gguf_sampling.json`: its `general.sampling.*` keys, without that prefix.
pub type TextFiles = BTreeMap<String, Vec<u8>>;

/// The largest text file. The largest tokenizers in use take a quarter of it.
pub(crate) const MAX_TEXT_BYTES: u64 = 128 << 20;

/// The most text files that a pack may hold.
pub(crate) const MAX_TEXT_FILES: usize = 16;

pub(crate) fn text_too_long(name: &str) -> String {
    format!("{name} is too long: the limit is {} MiB", MAX_TEXT_BYTES >> 20)
}
