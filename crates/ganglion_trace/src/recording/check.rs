//! The invariants of a recording. The writer and both readers check the same ones.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use ganglion_flash::FlashModel;

use super::error::ensure;
use super::{Choice, ClusterShape, Geometry, LayerShape};

/// Larger than any model or cache, and small enough that sums cannot overflow.
const MAX_BYTES: u64 = 1 << 48;
const MAX_HIDDEN: usize = 1 << 20;
/// The same limit as in a pack.
const MAX_LAYERS: usize = 1 << 10;
const MAX_CLUSTERS: usize = 1 << 18;
/// A replay keeps a few bytes for each neuron, however small the file is.
const MAX_NEURONS: usize = 1 << 26;

/// Checks the counts before a reader allocates memory for a geometry.
pub(super) fn counts(layers: usize, clusters: usize) -> Result<(), String> {
    ensure!(layers <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
    ensure!(clusters <= MAX_CLUSTERS, "it has more than {MAX_CLUSTERS} clusters");
    Ok(())
}

/// Checks a geometry, and returns how many bits a mask has in each layer: one for each of an
/// expert's neurons, or none unless the layer is read by neuron.
pub(super) fn geometry(geometry: &Geometry) -> Result<Vec<usize>, String> {
    let Geometry { hidden, layers, clusters, .. } = geometry;
    counts(layers.len(), clusters.len())?;
    ensure!(!layers.is_empty(), "the model has no layers");
    ensure!(*hidden <= MAX_HIDDEN, "a hidden size of {hidden} is too large");
    for (index, cluster) in clusters.iter().enumerate() {
        let (layer, expert) = (cluster.layer, cluster.expert);
        ensure!(
            layers.get(layer).is_some_and(|layer| expert < layer.experts),
            "cluster {index} is in layer {layer}, expert {expert}, which the model lacks"
        );
        ensure!(
            (1..=cluster.slot_bytes).contains(&cluster.bytes),
            "cluster {index} is empty, or larger than its slot"
        );
        ensure!(cluster.class < clusters.len(), "cluster {index} has an invalid size class");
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
    ensure!(total <= MAX_BYTES, "a model of {total} bytes is too large");
    cache_bytes(geometry.first_cache_bytes)?;

    let heats = &geometry.first_heats;
    ensure!(
        heats.is_empty() || heats.len() == clusters.len(),
        "it has {} heats for {} clusters",
        heats.len(),
        clusters.len()
    );
    ensure!(heats.iter().all(|heat| heat.is_finite()), "a cluster's heat is not a finite number");
    read_rates(geometry)?;
    bundles(geometry)?;
    mask_bits(geometry)
}

fn read_rates(Geometry { layers, read_rates, .. }: &Geometry) -> Result<(), String> {
    if layers.iter().any(|layer| layer.bundle_bytes > 0) {
        let model = FlashModel::new(Duration::ZERO, read_rates.iter().copied());
        return model.map(drop).map_err(|error| error.to_string());
    }
    ensure!(read_rates.is_empty(), "it has read bandwidths, but no layer is read by neuron");
    Ok(())
}

fn bundles(Geometry { layers, clusters, .. }: &Geometry) -> Result<(), String> {
    for (index, &LayerShape { bundle_bytes, gate_bytes, .. }) in layers.iter().enumerate() {
        ensure!(
            (bundle_bytes, gate_bytes) == (0, 0) || (1..bundle_bytes).contains(&gate_bytes),
            "layer {index} has a gate of {gate_bytes} bytes in a bundle of {bundle_bytes}"
        );
    }
    for (index, &ClusterShape { layer, bytes, neurons, .. }) in clusters.iter().enumerate() {
        let bundle_bytes = layers[layer].bundle_bytes;
        let used = (neurons as u64).saturating_mul(bundle_bytes as u64);
        ensure!(
            bundle_bytes == 0 || (1..=bytes).contains(&used),
            "cluster {index} has {neurons} bundles of {bundle_bytes} bytes in {bytes}"
        );
    }
    Ok(())
}

fn mask_bits(Geometry { layers, clusters, .. }: &Geometry) -> Result<Vec<usize>, String> {
    let total = clusters.iter().map(|it| it.neurons).fold(0, usize::saturating_add);
    ensure!(total <= MAX_NEURONS, "it has more than {MAX_NEURONS} neurons");
    let mut experts = BTreeMap::<_, usize>::new();
    for cluster in clusters {
        *experts.entry((cluster.layer, cluster.expert)).or_default() += cluster.neurons;
    }
    let of_layer = |(index, layer): (usize, &LayerShape)| {
        let mut counts = experts.range((index, 0)..(index + 1, 0)).map(|(_, &neurons)| neurons);
        let neurons = counts.next().unwrap_or(0);
        ensure!(
            counts.all(|other| other == neurons),
            "the experts of layer {index} differ in their numbers of neurons"
        );
        if layer.bundle_bytes == 0 {
            return Ok(0);
        }
        ensure!(neurons > 0, "layer {index} is read by neuron, but has no cluster");
        Ok(neurons)
    };
    layers.iter().enumerate().map(of_layer).collect()
}

pub(super) fn cold_share(share: Option<f32>) -> Result<(), String> {
    let share = share.unwrap_or(0.0);
    ensure!((0.0..=1.0).contains(&share), "a cold share of {share} is outside 0 to 1");
    Ok(())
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

/// Checks the masks of layer `index`, which has `routes` choices and masks of `bits`.
pub(super) fn masks(
    index: usize,
    (routes, bits): (usize, usize),
    predicted: &[u64],
    open: &[u64],
) -> Result<(), String> {
    let words = bits.div_ceil(64);
    for (name, len) in [("predicted", predicted.len()), ("open", open.len())] {
        ensure!(
            Some(len) == routes.checked_mul(words),
            "layer {index} has {len} words of {name} neurons for {routes} routes of {words}"
        );
    }
    let used = bits % 64;
    ensure!(
        used == 0 || predicted.chunks(words).all(|mask| mask[words - 1] >> used == 0),
        "layer {index} predicts a neuron past its {bits}"
    );
    ensure!(
        predicted.iter().zip(open).all(|(predicted, open)| open & !predicted == 0),
        "layer {index} has an open neuron that was not predicted"
    );
    Ok(())
}
