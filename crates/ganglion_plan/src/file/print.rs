//! Writing a plan file, with comments for whoever edits it.

use std::fmt::Write;

use ganglion_model::Manifest;

use super::{ModelId, PlanFile};
use crate::{Bytes, DenseDevice, Footprint, Plan};

impl PlanFile {
    /// Builds the file for a `plan`. `name` and `device` are display names for the model and the
    /// machine. `context` is the context that was requested, if any, and `trained_predictor` says
    /// whether one is used.
    pub fn new(
        plan: &Plan,
        (context, trained_predictor): (Option<usize>, bool),
        (name, manifest, footprint): (&str, &Manifest, &Footprint),
        device: &str,
    ) -> Self {
        let ModelId { layers, clusters, bytes, checksum, .. } = ModelId::of(name, manifest);
        let [name, device] = [name, device].map(|it| ron::to_string(it).expect("it is a string"));
        let (tuning, version, threads) = (&plan.tuning, Self::VERSION, plan.threads);
        let cache = Bytes::from(plan.most_cache(footprint).next_multiple_of(1 << 20));
        let [memory, cache, stream, longest_read] =
            [plan.budget, cache, tuning.stream.min(cache), tuning.longest_read].map(size);
        let context = context.map_or("None".into(), |tokens| tokens.to_string());
        let dense = plan.dense.filter(|dense| dense.sessions > 0).map_or("Cpu".into(), |dense| {
            let sessions = size(dense.sessions.next_multiple_of(1 << 10).into());
            match dense.device {
                DenseDevice::Onnx(provider) => {
                    format!("Onnx(provider: {provider:?}, sessions: {sessions})")
                }
                DenseDevice::Gpu => {
                    format!("Gpu(memory: {})", dense.asked.map_or("None".into(), size))
                }
            }
        });
        let predictor = if trained_predictor { "\n    trained_predictor: true," } else { "" };
        let mut splits = String::new();
        for split in &tuning.splits {
            let (rows, cold, dense) = (split.rows, split.cold.unwrap_or(0.0), split.dense);
            _ = writeln!(splits, "        (rows: {rows}, cold: {cold:.2}, dense: {dense:.2}),");
        }
        let (mut hot_set, mut rest, mut first) = (String::new(), &tuning.hot_set[..], 0);
        for layer in &manifest.layout.layers {
            let end = first + layer.clusters.len() as u32;
            let own = rest.split_off(..rest.partition_point(|&cluster| cluster < end));
            _ = writeln!(hot_set, "        \"{}\",", ranges(own.unwrap_or_default(), first));
            first = end;
        }
        let (pinned, read_depth, prefetch_depth) =
            (tuning.pinned, tuning.read_depth, tuning.prefetch_depth.unwrap_or(0));
        let (prefill_chunk, draft_length) = (tuning.prefill_chunk, tuning.draft_length);
        let text = format!(
            "Plan(
    version: {version},
    model: (
        name: {name},
        layers: {layers}, clusters: {clusters}, bytes: {bytes}, checksum: {checksum:#010x},
    ),{predictor}
    device: {device},
    memory: {memory},
    // None is as long as the model and the memory allow.
    context: {context},
    threads: {threads},
    // Whether threads are pinned to their core classes, fastest first.
    pinned: {pinned},
    dense: {dense},
    // The maximum size of the hot and cold segments together. The KV cache grows into it.
    cache: {cache},
    stream: {stream},
    // By batch size: the cold segment's share of the cache, and an accelerator's of the work.
    splits: [
{splits}    ],
    read_depth: {read_depth},
    // The limit for merging neighbouring neurons. A cluster is always one read.
    longest_read: {longest_read},
    // Experts per row for a MoE model, and otherwise clusters.
    prefetch_depth: {prefetch_depth},
    prefill_chunk: {prefill_chunk},
    draft_length: {draft_length},
    // For each layer, the clusters that are read at the start.
    hot_set: [
{hot_set}    ],
)
"
        );
        Self::from_ron(text).expect("a plan that is written can be read")
    }
}

/// In the largest unit that is exact.
fn size(Bytes(bytes): Bytes) -> String {
    let units = [(1 << 20, "MiB"), (1 << 10, "KiB")];
    let (unit, name) = units.into_iter().find(|unit| bytes % unit.0 == 0).unwrap_or((1, "B"));
    format!("\"{}{name}\"", bytes / unit)
}

/// Ascending `clusters`, counted from `first`, as `0-3 7`.
fn ranges(clusters: &[u32], first: u32) -> String {
    let runs = clusters.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [from, .., to] => format!("{}-{}", from - first, to - first),
        _ => (run[0] - first).to_string(),
    });
    runs.collect::<Vec<_>>().join(" ")
}
