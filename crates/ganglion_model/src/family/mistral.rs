//! Mistral: Llama with a sliding window. Mixtral is the same with a mixture of experts.

use serde_json::json;

use super::{
    Family, Names, Settings,
    decoder::{self, Variation},
    llama,
    settings::Key,
};
use crate::{Architecture, Part, Result};

pub(super) const DENSE: Family = Family {
    name: Key("mistral", ""),
    defaults: || {
        json!({"intermediate_size": 14336, "num_key_value_heads": 8,
               "max_position_embeddings": 131_072, "sliding_window": 4096})
    },
    describe: |settings| describe(settings, Variation::default()),
    ..llama::FAMILY
};

pub(super) const MIXTURE: Family = Family {
    name: Key("mixtral", ""),
    tensors: &[EXPERTS],
    aliases: &[decoder::EXPERTS_ALIAS],
    defaults: || {
        json!({"intermediate_size": 14336, "num_key_value_heads": 8,
               "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6})
    },
    describe: |settings| describe(settings, Variation::routed(settings)?),
    ..llama::FAMILY
};

pub(super) const EXPERTS: Names = &[
    ("block_sparse_moe.gate.weight", &[Part::Router]),
    ("block_sparse_moe.experts.*.w1.weight", &[Part::Gate]),
    ("block_sparse_moe.experts.*.w3.weight", &[Part::Up]),
    ("block_sparse_moe.experts.*.w2.weight", &[Part::Down]),
];

pub(super) fn describe(settings: &Settings, variation: Variation) -> Result<Architecture> {
    let mut model = decoder::describe(&settings.without(&[decoder::WINDOW]), variation)?;
    decoder::slide(&mut model, settings, |_| true)?;
    Ok(model)
}
