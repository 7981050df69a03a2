//! Cuts an expert by matrix, where a pack cuts it by neuron.
//!
//! A pack's cluster has some columns of the down matrix, which in a GGUF file are a few bytes of
//! every row. So an expert of several clusters becomes runs of gate and up rows, followed by strips of
//! down rows. An expert that is one cluster stays as it is.

use crate::{Cluster, ClusterLayout, Extent, Layout, TENSOR_ALIGN, Tensor};

pub(super) fn split_experts(layout: &mut Layout) {
    for layer in &mut layout.layers {
        let (first @ [_, _, ..], Some(last)) = (layer.clusters_of(0), layer.clusters.last()) else {
            continue;
        };
        let parts = split(first[0], last.neuron_range().end);
        let of_expert = |expert| parts.iter().map(move |&part| Cluster { expert, ..part });
        layer.clusters = (0..=last.expert).flat_map(of_expert).collect();
    }
    layout.place_extents();
}

/// The parts of an expert of this many `neurons`, whose `first` cluster in a pack is given.
fn split(first: Cluster, neurons: usize) -> Vec<Cluster> {
    let (width, hidden) = (first.neurons, first.down.rows);
    let rows = |tensor, rows| Tensor { rows, cols: hidden, offset: 0, ..tensor };
    let gate = |count| rows(first.gate, if first.gate.rows > 0 { count } else { 0 });
    let down = |rows| Tensor { rows, cols: neurons, offset: 0, ..first.down };
    let part = |layout, first_neuron, neurons, strip_rows| {
        let (gate, mut up, down) = (gate(neurons), rows(first.up, neurons), down(strip_rows));
        up.offset = gate.bytes().next_multiple_of(TENSOR_ALIGN);
        let extent = Extent { offset: 0, len: up.offset + up.bytes() + down.bytes() };
        Cluster { first_neuron, neurons, extent, layout, gate, up, down, ..first }
    };

    // A model whose pack has larger clusters than usual has too many already.
    let ideal = first.extent.len.max(Cluster::IDEAL_BYTES) as f64;
    let whole = gate(neurons).bytes() + rows(first.up, neurons).bytes();
    let gates = cut(neurons, width, whole as f64 / ideal).map(|(first_neuron, neurons)| {
        part(ClusterLayout::GateUp { width: width as u32 }, first_neuron, neurons, 0)
    });
    let strips = cut(hidden, ClusterLayout::BAND_ROWS, down(hidden).bytes() as f64 / ideal).map(
        |(first, rows)| {
            part(
                ClusterLayout::Down { width: width as u32, first_row: first as u32 },
                neurons,
                0,
                rows,
            )
        },
    );
    gates.chain(strips).collect()
}

/// Cuts `len` rows into about `count` runs of whole `unit`s: each one's
/// start and length. Equal runs share a size of slot, so they are chosen if they come near enough.
fn cut(len: usize, unit: usize, count: f64) -> impl Iterator<Item = (usize, usize)> {
    let cost = |&step: &usize| {
        let ratio = count * step.min(len) as f64 / len as f64;
        let is_even = step >= len || len.is_multiple_of(step);
        ratio.max(1.0 / ratio) * if is_even { 1.0 } else { Cluster::UNEQUAL_PENALTY }
    };
    let steps = (1..=len.div_ceil(unit)).map(|units| units * unit);
    let step = steps.min_by(|a, b| cost(a).total_cmp(&cost(b))).unwrap_or(unit);
    (0..len).step_by(step).map(move |first| (first, step.min(len - first)))
}
