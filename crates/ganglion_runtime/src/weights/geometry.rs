//! What a cache and a recording need to know of a model.

use ganglion_flash::FlashModel;
use ganglion_model::{BundleRow, Manifest, ModelFile};
use ganglion_plan::Footprint;
use ganglion_trace::recording::{ClusterShape, Geometry, LayerShape};

/// `read_times` are given if the model is read neuron by neuron.
pub(super) fn geometry(
    file: &dyn ModelFile,
    footprint: &Footprint,
    first_cache_bytes: u64,
    read_times: Option<&FlashModel>,
) -> Geometry {
    let manifest @ Manifest { architecture, layout, .. } = file.manifest();
    let (mut layers, mut clusters) = (Vec::new(), Vec::new());
    for (layer, (spec, layout)) in architecture.layers.iter().zip(&layout.layers).enumerate() {
        let bundle = read_times.and_then(|_| layout.clusters.first()?.bundle());
        layers.push(LayerShape {
            experts: spec.ffn.experts(),
            active: spec.ffn.routing.map_or(0, |routing| routing.active),
            fixed_bytes: layout.matrices().map(|tensor| tensor.bytes()).sum(),
            bundle_bytes: bundle.map_or(0, |bundle| bundle.bytes()),
            gate_bytes: bundle.map_or(0, |bundle| bundle.range(BundleRow::Gate).end),
        });
        clusters.extend(layout.clusters.iter().map(|cluster| {
            let class =
                footprint.class_of(&manifest.layout, cluster).expect("each cluster has a class");
            ClusterShape {
                layer,
                expert: cluster.expert,
                neurons: cluster.neurons,
                bytes: cluster.extent.padded_len(),
                slot_bytes: footprint.classes[class].slot_bytes as u64,
                class,
            }
        }));
    }
    // Without a predictor every cluster is needed, however seldom its neurons fire.
    let profiled = layout.layers.iter().filter(|_| read_times.is_some() && manifest.is_profiled());
    Geometry {
        model: file.name().into(),
        hidden: architecture.hidden,
        layers,
        clusters,
        output_bytes: layout.output.bytes(),
        first_cache_bytes: Some(first_cache_bytes),
        first_heats: profiled.flat_map(|layer| &layer.firing).copied().collect(),
        read_rates: read_times.map_or(Vec::new(), |times| times.table().to_vec()),
    }
}
