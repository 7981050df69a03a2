//! A pack's metadata: its manifest and its text files.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Architecture, Extent, Layout};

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

    /// Removes the multi-token prediction head, if there is one, so that the engine spends no memory on it.
    pub fn drop_draft_head(&mut self) {
        if self.architecture.head_layer().is_none() {
            return;
        }
        self.architecture.draft_head = None;
        self.architecture.layers.pop();
        let weights = self.layout.layers.pop().map(|head| head.weights).unwrap_or_default();
        let start = weights.values().map(|tensor| tensor.offset).min().unwrap_or(0);
        let end = weights.values().map(|tensor| tensor.offset + tensor.bytes()).max().unwrap_or(0);
        self.layout.dropped = Extent { offset: self.layout.fixed.offset + start, len: end - start };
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
/// Without the first, it gives `tokenizer.model` and `added_tokens.json`, or `tekken.json`, in its place.
/// A GGUF file gives `gguf_tokenizer.json`: one JSON object of its `tokenizer.*` keys and its name.
/// It also gives `gguf_sampling.json`: its `general.sampling.*` keys, without that prefix.
pub type TextFiles = BTreeMap<String, Vec<u8>>;

/// The maximum size of a text file. The largest tokenizers in use are a quarter of this.
pub(crate) const MAX_TEXT_BYTES: u64 = 128 << 20;

/// The maximum number of text files in a pack.
pub(crate) const MAX_TEXT_FILES: usize = 16;

pub(crate) fn text_too_long(name: &str) -> String {
    format!("{name} is too long: the limit is {} MiB", MAX_TEXT_BYTES >> 20)
}
