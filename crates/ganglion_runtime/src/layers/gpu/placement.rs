//! Decides which parts of each layer run on the GPU in a step: those that it has shaders and memory for, if
//! the measured rates predict that the step will finish sooner.

use bevy_ecs::prelude::*;
use ganglion_model::{KvSource, Mixer};

use crate::{
    executor::Streaming,
    queues::gpu::{GpuQueue, Load, Offload},
    step::{Batch, GpuParts},
    weights::{Model, Models},
};

/// The approximate number of GPU dispatches for a mixer, and for a layer's clusters.
const DISPATCHES: [f64; 2] = [11.0, 6.0];
/// If the GPU is this many times faster, sharing work with the CPU is not worth the synchronisation.
const OUTCLASSED: f64 = 8.0;

/// With this many routes to an expert on average, few experts have none.
const CROWDED: f64 = 8.0;

/// Whether every layer is routed on the CPU.
#[derive(Resource)]
pub(super) struct CpuRoutes(pub bool);

pub(super) fn place_layers(
    (ids, streaming, cpu_routes): (Res<Models>, Res<Streaming>, Res<CpuRoutes>),
    models: Query<&Model>,
    mut queue: Single<&mut GpuQueue>,
    batch: ResMut<Batch>,
) -> Result {
    let (offload, batch) = (queue.get(), batch.into_inner());
    if batch.model != ids.main
        || batch.is_head
        || !offload.is_ready_for(batch.rows())
        || offload.report_failure()
    {
        return Ok(());
    }
    let model = models.get(ids.main)?;
    for layer in 0..model.layers.len() {
        let parts = place(offload, (model, batch), layer, (streaming.0, cpu_routes.0));
        batch.gpu_parts.push(parts);
    }
    // Anything but logits is made from the final states on the CPU.
    let wants_states = ids.head.is_some() || batch.final_rows.len() > batch.outputs.len();
    batch.gpu_logits = batch.on_gpu_at(model.layers.len() - 1).merge
        && !wants_states
        && (batch.outputs.is_empty() || offload.residents.has(&model.output));
    Ok(())
}

fn place(
    offload: &Offload,
    (model, batch): (&Model, &Batch),
    index: usize,
    (is_streaming, cpu_routes): (bool, bool),
) -> GpuParts {
    let Offload { speeds, residents, mirror, .. } = offload;
    let (layer, support, rows) =
        (&model.layers[index], &offload.support[index], batch.rows() as f64);
    let (ffn, latency) = (layer.spec.ffn, speeds.gpu.latency);

    let is_resident = support.matrices.iter().all(|it| residents.has(it));
    let has_cache = layer.attention().is_none_or(|it| match it.kv {
        KvSource::Layer(source) => batch.on_gpu_at(source).mixer,
        _ => mirror.has_room(model, layer.kv.kind, batch),
    });
    let is_recurrent = layer.attention().is_none() && layer.spec.mixer != Mixer::Absent;
    let mixer_gain = match support.mixer && has_cache && (is_resident || !batch.is_decode) {
        true => speeds.gain(support.fixed_load().for_rows(rows), is_resident),
        false => f64::NEG_INFINITY,
    };
    let mixer_gain =
        mixer_gain - DISPATCHES[0] * speeds.gpu.dispatch - if is_recurrent { latency } else { 0.0 };

    // The clusters that the rows will need, if their routes are spread evenly.
    let (count, held) = (support.clusters.len(), residents.cluster_count(index));
    let each = support
        .clusters
        .first()
        .map_or_else(Load::default, |it| Load::of([it.gate, it.up, it.down]));
    let routes = rows * ffn.active() as f64 / ffn.experts() as f64;
    let load =
        |clusters: usize| each.for_rows(routes.max(1.0)) * (clusters as f64 * routes.min(1.0));
    let others = if batch.is_decode { 0 } else { count - held };
    let gains = [(held, true), (others, false)].map(|(it, is_resident)| {
        if it > 0 { speeds.gain(load(it), is_resident).max(0.0) } else { 0.0 }
    });
    // The cache makes way for others, so the CPU would have to read a resident cluster from flash.
    let cluster_gain = if held > 0 && is_streaming {
        f64::INFINITY
    } else {
        gains[0] + gains[1] - DISPATCHES[1] * speeds.gpu.dispatch
    };

    // With many rows every cluster is needed. They can then be read and uploaded while the GPU is still
    // at earlier layers, since nothing waits for the routes. The last layer has use for few rows.
    let needs_all = (ffn.routing.is_none() || routes >= CROWDED) && index + 1 < model.layers.len();
    let is_outclassed =
        || speeds.cpu_seconds(load(others)) > OUTCLASSED * speeds.gpu_seconds(load(others), false);
    let streams_all =
        others > 0 && needs_all && speeds.share.map_or_else(is_outclassed, |share| share >= 1.0);
    let can_be_whole = support.router
        && !cpu_routes
        && (held == count || streams_all)
        && mixer_gain > f64::NEG_INFINITY;
    if can_be_whole && mixer_gain + cluster_gain > 0.0 {
        return GpuParts {
            mixer: true,
            router: true,
            clusters: count > 0,
            streams_all,
            merge: true,
        };
    }
    // The two processors would have to synchronise in this layer.
    if mixer_gain.max(0.0) + cluster_gain.max(0.0) <= latency {
        return GpuParts::default();
    }
    let (mixer, clusters) = (mixer_gain > 0.0, cluster_gain > 0.0);
    GpuParts {
        mixer,
        clusters,
        merge: mixer && support.merge && (clusters || held == 0),
        ..GpuParts::default()
    }
}
