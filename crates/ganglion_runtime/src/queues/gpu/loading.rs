//! Keeping the GPU's memory in line with the plan, and uploading the resident weights.
//!
//! Memory is freed before anything else in a step can grow, and allocated after the cache has shrunk.

use std::mem;

use bevy_ecs::prelude::*;
use ganglion_gpu::Sizes;
use ganglion_trace::span;

use super::{
    Allotment, ClusterWork, GpuQueue, Mirror, Offload, Residents, Support, weights::Missing,
};
use crate::{
    compute::{Compute, SlicedMatrix},
    step::{CurrentPlan, Interrupt, Throttle, Tracer},
    weights::{
        ClusterCache, ClusterMap, ClusterTensors, Fixed, Heat, Io, Model, NeuronCluster, Residency,
        Segment, SegmentKind,
    },
};

pub(super) const NO_ROOM: &str = "the memory budget has no room for a GPU";

type MainModel<'w, 's> =
    Single<'w, 's, (Entity, &'static Model, &'static ClusterMap), With<ClusterCache>>;

/// On the GPU's queue: the allowance and the context that it has been fitted to, if it has been.
#[derive(Component, Default)]
pub(super) struct Fitted(Option<(usize, usize)>);

pub(super) fn segment() -> impl Bundle {
    (Segment::new(SegmentKind::Accelerator, 0), Fitted::default())
}

/// Finds which parts of the model have shaders, and disables a GPU that could not speed anything up.
pub(super) fn survey(
    compute: Res<Compute>,
    plan: Res<CurrentPlan>,
    model: MainModel,
    (fixed, clusters): (Query<&Fixed>, Query<&ClusterTensors>),
    mut queue: Single<&mut GpuQueue>,
) -> Result {
    let ((_, model, map), Offload { options, speeds, support, .. }) = (*model, queue.get());
    for (index, layer) in map.0.iter().enumerate() {
        support.push(Support::of(
            model,
            index,
            clusters.iter_many(&layer.clusters).flatten().map(|it| it.0).collect(),
        ));
    }
    speeds.time_cpu(&compute, SlicedMatrix::new(&model.output, &fixed.get(model.fixed)?.leases));
    if support.iter().all(|it| it.matrices.is_empty() && it.clusters.is_empty()) {
        options.status.fail("the GPU has no shader for this model's weights");
    } else if !speeds.wins(1) && !speeds.wins(plan.0.tuning.prefill_chunk) {
        options.status.fail("the GPU is slower than the CPU, in both decoding and prefill");
    }
    Ok(())
}

/// Frees the GPU's memory if the plan has changed or the engine is suspended, and gives the pool what
/// the GPU has no use for. One that has failed is dropped.
pub(super) fn follow_plan(
    mut commands: Commands,
    (mut plan, mut throttle): (ResMut<CurrentPlan>, ResMut<Throttle>),
    model: MainModel,
    queue: Single<(Entity, &mut GpuQueue, &mut Segment, &mut Fitted)>,
    mut clusters: Query<&mut Residency>,
) {
    let (entity, mut queue, mut segment, mut fitted) = queue.into_inner();
    let offload = queue.get();
    let status = offload.options.status.clone();
    let allowance = plan.0.dense.filter(|_| !throttle.suspended && !status.has_failed());
    let allowance = allowance.map(|it| (it.allowance, plan.0.context));
    if mem::replace(&mut fitted.0, allowance) != allowance {
        let gpu = (offload.gpu.info(), !offload.speeds.wins(1));
        let allotment =
            allowance.and_then(|_| Allotment::fit(model.1, &offload.support, &plan.0, gpu));
        if allowance.is_some() && allotment.is_none() {
            status.warn(NO_ROOM);
        }
        if allotment != offload.allotment {
            _ = offload.gpu.allocate(Sizes::default());
            clusters.iter_mut().for_each(|mut residency| residency.accelerated = false);
            *segment = Segment::new(
                SegmentKind::Accelerator,
                allotment.as_ref().map_or(0, |it| it.device_bytes as u64),
            );
            throttle.most_rows = allotment.as_ref().map(|it| it.activations.rows);
            (offload.allotment, offload.residents) = (allotment, Residents::default());
        }
    }
    if !offload.report_failure() {
        plan.0.settle_dense(offload.allotment.as_ref().map_or(0, |it| it.budget_bytes));
    } else {
        clusters.iter_mut().for_each(|mut residency| residency.accelerated = false);
        (throttle.most_rows, *segment) = (None, Segment::new(SegmentKind::Accelerator, 0));
        status.release(&mut plan.0);
        commands.entity(entity).remove::<GpuQueue>();
    }
}

/// Makes the allotment's buffers, and uploads its weights. An interrupt leaves the rest for a later step.
pub(super) fn load_weights(
    (throttle, interrupt, tracer): (Res<Throttle>, Res<Interrupt>, Res<Tracer>),
    model: MainModel,
    fixed: Query<&Fixed>,
    heats: Query<(&NeuronCluster, &Heat)>,
    mut residencies: Query<&mut Residency>,
    mut queue: Single<&mut GpuQueue>,
    mut io: Io,
) -> Result {
    let ((main, model, map), offload) = (*model, queue.get());
    if throttle.is_held() || offload.allotment.is_none() || offload.is_ready_for(0) {
        return Ok(());
    }
    let _span = span!(tracer.0, "load GPU");
    if offload.residents.window.is_none() {
        offload.allocate(model, |layer| {
            let mut own: Vec<_> = heats.iter_many(&map.0[layer].clusters).flatten().collect();
            own.sort_by(|a, b| b.1.0.total_cmp(&a.1.0).then(a.0.precedence.cmp(&b.0.precedence)));
            own.into_iter().map(|(cluster, _)| cluster.index).collect()
        });
    }
    let (mut reader, fixed) = (io.of(main)?, fixed.get(model.fixed)?);
    while let Some(&missing) = offload.residents.missing.last()
        && !interrupt.is_raised()
        && offload.gpu.failure().is_none()
    {
        let group = match missing {
            Missing::Slice(slice, _) | Missing::Biases(slice, _) => fixed.group(slice),
            Missing::Cluster { layer, index, .. } => map.0[layer].clusters[index],
        };
        match (reader.borrow(group), missing) {
            (Ok(bytes), Missing::Biases(_, at)) => offload.gpu.write(at, &bytes),
            (Ok(bytes), Missing::Slice(_, spot) | Missing::Cluster { spot, .. }) => {
                offload.gpu.write_weights(spot.buffer, spot.at, &bytes);
            }
            (Err(cause), _) => {
                offload.options.status.fail(cause.to_string().lines().next().unwrap_or_default());
                break;
            }
        }
        residencies.get_mut(group).into_iter().for_each(|mut it| it.accelerated = true);
        offload.residents.missing.pop();
    }
    _ = offload.gpu.finish();
    Ok(())
}

impl Offload {
    /// Makes the buffers of its allotment, and uploads the vectors.
    fn allocate(&mut self, model: &Model, hottest: impl Fn(usize) -> Vec<usize>) {
        let Self { gpu, support, allotment: Some(allotment), .. } = self else { return };
        _ = gpu.allocate(allotment.activations.sizes);
        self.activations = allotment.activations.clone();
        self.residents = Residents::place(gpu, (model, support), allotment, hottest);
        self.mirror = Mirror::new(gpu, (model, support), allotment.pages);
        self.clusters = ClusterWork::new(support);
        for (&(layer, part), &at) in &self.activations.vectors {
            match model.layers.get(layer).map(|layer| (layer.tensor(part), layer.vector(part))) {
                Some((Some(biases), _)) => {
                    self.residents.missing.push(Missing::Biases(biases.first, at));
                }
                Some((_, vector)) => gpu.write(at, vector),
                None => gpu.write(at, &model.final_norm),
            }
        }
        // They are taken from the end, and flash is best read in order.
        self.residents.missing.reverse();
    }

    /// Reports any failure to the user, and returns whether the GPU has been disabled.
    pub fn report_failure(&self) -> bool {
        if let Some(error) = self.gpu.failure() {
            self.options.status.fail(&error.to_string());
            matches!(error, ganglion_gpu::Error::Timeout(_))
                .then(|| self.options.status.note_hang());
        }
        self.options.status.has_failed()
    }
}
