//! A layer's layout as any version of the index has it. Versions 1 and 2 give each weight a key.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::{Cluster, LayerLayout, Part, PredictorLayout, Projection, Tensor, Vector};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StoredLayer {
    #[serde(default)]
    weights: BTreeMap<Part, Tensor>,
    #[serde(with = "super::cluster_table")]
    clusters: Vec<Cluster>,
    #[serde(default)]
    predictors: Vec<PredictorLayout>,
    #[serde(default)]
    firing: Vec<f32>,
    mixer_norm: Option<Vector>,
    query: Option<Projection>,
    key: Option<Projection>,
    value: Option<Projection>,
    output: Option<Projection>,
    ffn_norm: Option<Vector>,
    router: Option<Tensor>,
}

impl From<StoredLayer> for LayerLayout {
    fn from(layer: StoredLayer) -> Self {
        let StoredLayer { mut weights, clusters, predictors, firing, .. } = layer;
        for (projection, parts) in [
            (layer.query, [Part::Query, Part::QueryBias]),
            (layer.key, [Part::Key, Part::KeyBias]),
            (layer.value, [Part::Value, Part::ValueBias]),
            (layer.output, [Part::MixerOutput, Part::MixerOutputBias]),
        ] {
            weights.extend(
                parts.into_iter().zip(projection.into_iter().flat_map(Projection::tensors)),
            );
        }
        weights.extend(layer.mixer_norm.map(|norm| (Part::MixerNorm, norm.into())));
        weights.extend(layer.ffn_norm.map(|norm| (Part::FfnNorm, norm.into())));
        weights.extend(layer.router.map(|router| (Part::Router, router)));
        Self { weights, clusters, predictors, firing }
    }
}
