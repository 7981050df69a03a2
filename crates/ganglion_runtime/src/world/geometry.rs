//! What a cache and a recording need to know of a pack.

use ganglion_model::{Manifest, Pack};
use ganglion_plan::Footprint;
use ganglion_trace::recording::{ClusterShape, Geometry, LayerShape};

pub(super) fn geometry(pack: &Pack, footprint: &Footprint, first_cache_bytes: u64) -> Geometry {
    let Manifest { architecture, layout, .. } = pack.manifest();
    let (mut layers, mut clusters) = (Vec::new(), Vec::new());
    for (layer, (spec, layout)) in architecture.layers.iter().zip(&layout.layers).enumerate() {
        let active = spec.ffn.routing.map_or(0, |routing| routing.active);
        layers.push(LayerShape {
            experts: spec.ffn.experts(),
            active,
            fixed_bytes: layout.matrices().map(|tensor| tensor.bytes()).sum(),
            ..LayerShape::default()
        });
        clusters.extend(layout.clusters.iter().map(|cluster| ClusterShape {
            layer,
            expert: cluster.expert,
            bytes: cluster.extent.padded_len(),
            slot_bytes: footprint.slot_bytes(cluster.extent) as u64,
            class: footprint.class_of(cluster.extent).expect("each cluster has a class"),
            neurons: 0,
        }));
    }
    Geometry {
        model: pack.name().into(),
        hidden: architecture.hidden,
        layers,
        clusters,
        output_bytes: layout.output.bytes(),
        first_cache_bytes: Some(first_cache_bytes),
        ..Geometry::default()
    }
}
