//! The invariants of a recording. The writer and both readers hold their input to the same ones.

use std::collections::HashSet;

use super::error::ensure;
use super::{Choice, Geometry, LayerShape};

/// More than any model or cache, and far enough from overflow for sums to need no care.
const MOST_BYTES: u64 = 1 << 48;
const MOST_HIDDEN: usize = 1 << 20;
/// As in a pack.
const MOST_LAYERS: usize = 1 << 10;
const MOST_CLUSTERS: usize = 1 << 18;

/// What a reader checks before it makes room for a geometry.
pub(super) fn counts(layers: usize, clusters: usize) -> Result<(), String> {
    ensure!(layers <= MOST_LAYERS, "it has more than {MOST_LAYERS} layers");
    ensure!(clusters <= MOST_CLUSTERS, "it has more than {MOST_CLUSTERS} clusters");
    Ok(())
}

pub(super) fn geometry(geometry: &Geometry) -> Result<(), String> {
    let Geometry { hidden, layers, clusters, .. } = geometry;
    counts(layers.len(), clusters.len())?;
    ensure!(!layers.is_empty(), "the model has no layers");
    ensure!(*hidden <= MOST_HIDDEN, "a hidden size of {hidden} is too large");
    for (index, cluster) in clusters.iter().enumerate() {
        let (layer, expert) = (cluster.layer, cluster.expert);
        ensure!(
            layers.get(layer).is_some_and(|layer| expert < layer.experts),
            "cluster {index} is of layer {layer}, expert {expert}, which the model lacks"
        );
        ensure!(
            (1..=cluster.slot_bytes).contains(&cluster.bytes),
            "cluster {index} is empty, or larger than its slot"
        );
        ensure!(cluster.class < clusters.len(), "cluster {index} has too large a class");
    }

    let stored: HashSet<_> = clusters.iter().map(|it| (it.layer, it.expert)).collect();
    for (index, &LayerShape { experts, active, .. }) in layers.iter().enumerate() {
        let is_dense = (experts, active) == (1, 0);
        ensure!(
            is_dense || (1..=experts).contains(&active),
            "layer {index} chooses {active} of {experts} experts"
        );
        ensure!(
            is_dense || (0..experts).all(|expert| stored.contains(&(index, expert))),
            "an expert of layer {index} has no cluster"
        );
    }

    let sizes =
        layers.iter().map(|it| it.fixed_bytes).chain(clusters.iter().map(|it| it.slot_bytes));
    let total = sizes.fold(geometry.output_bytes, u64::saturating_add);
    ensure!(total <= MOST_BYTES, "a model of {total} bytes is too large");
    cache_bytes(geometry.first_cache_bytes)
}

pub(super) fn cache_bytes(bytes: Option<u64>) -> Result<(), String> {
    let bytes = bytes.unwrap_or(0);
    ensure!(i64::try_from(bytes).is_ok(), "a cache of {bytes} bytes is too large");
    Ok(())
}

/// Checks the record of layer `index` in a step of `rows`, given its three arrays' lengths.
pub(super) fn layer(
    (layers, hidden): (&[LayerShape], usize),
    rows: usize,
    index: usize,
    choices: &[Choice],
    [next_scores, scores, inputs]: [usize; 3],
) -> Result<(), String> {
    ensure!(index < layers.len(), "a step has more than the model's {} layers", layers.len());
    let LayerShape { experts, active, .. } = layers[index];
    ensure!(choices.is_sorted_by_key(|it| it.row), "layer {index}'s choices are not in row order");
    for &Choice { row, expert, .. } in choices {
        ensure!((row as usize) < rows, "layer {index} names row {row} of {rows}");
        ensure!((expert as usize) < experts, "layer {index} names expert {expert} of {experts}");
    }
    ensure!(
        choices.chunk_by(|a, b| a.row == b.row).all(|row| row.len() <= active.max(1)),
        "a row of layer {index} chooses more experts than are active"
    );

    let next_experts = layers.get(index + 1).map_or(0, |next| next.experts);
    for (name, len, width) in [
        ("next scores", next_scores, next_experts),
        ("scores", scores, experts),
        ("inputs", inputs, hidden),
    ] {
        ensure!(
            len == 0 || Some(len) == rows.checked_mul(width),
            "layer {index} has {len} {name} for {rows} rows of {width}"
        );
    }
    Ok(())
}
