//! The resident blocks, and keeping them within the plan.
//!
//! Memory is freed before anything else in a step can grow, and allocated after the cache has shrunk. If a
//! new plan has room for a different set of blocks, all are reloaded.

use bevy_ecs::prelude::*;
use ganglion_flash::Lease;
use ganglion_model::Cluster;
use ganglion_npu::Graph;
use ganglion_plan::{DenseFootprint, Residents};
use ganglion_trace::span;

use super::{
    Accelerator, Submission,
    driver::{COMPILING, Driver},
};
use crate::{
    compute::Allocator,
    error::Error,
    step::{CurrentPlan, Interrupt, Reserved, Throttle, Tracer},
    weights::{
        ClusterCache, ClusterMap, ClusterTensors, Heat, Io, Model, NeuronCluster, Place, Reader,
        Residency, Segment, SegmentKind,
    },
};

pub(super) const NO_ROOM: &str = "the memory budget has no room for the NPU's sessions";

/// The segment of the accelerator's copies.
#[derive(Component)]
#[require(Segment::new(SegmentKind::Accelerator, 0))]
pub(super) struct Sessions {
    footprint: DenseFootprint,
    planned: Residents,
    /// For each layer, those of the planned blocks that have been loaded.
    layers: Vec<Vec<Block>>,
}

/// Clusters that are constants of one graph.
pub(super) struct Block {
    pub graph: Graph,
    pub neurons: usize,
    pub members: Vec<Member>,
}

pub(super) struct Member {
    pub entity: Entity,
    pub shape: Cluster,
    /// Its place among its layer's clusters.
    pub index: usize,
    /// Where it starts among the block's neurons.
    pub column: usize,
}

impl Sessions {
    pub fn new(footprint: DenseFootprint) -> Self {
        Self { footprint, planned: Residents::default(), layers: Vec::new() }
    }

    /// Whether the plan has room for any work.
    pub fn is_working(&self) -> bool {
        self.planned.bytes > 0
    }

    pub fn of(&self, layer: usize) -> &[Block] {
        &self.layers[layer]
    }

    /// The layer of the next block to load, and its number of clusters.
    fn next(&self) -> Option<(usize, usize)> {
        let mut layers = self.layers.iter().zip(&self.planned.blocks).enumerate();
        layers.find_map(|(layer, (loaded, planned))| Some((layer, *planned.get(loaded.len())?)))
    }
}

/// Unloads the blocks if the plan has changed or the engine is suspended. A back end that has failed
/// is dropped, and its memory goes to the pool.
pub(super) fn follow_plan(
    throttle: Res<Throttle>,
    mut plan: ResMut<CurrentPlan>,
    mut accelerator: Single<&mut Accelerator>,
    segment: Single<(&mut Segment, &mut Sessions)>,
    mut clusters: Query<&mut Residency>,
) {
    let (mut segment, mut sessions) = segment.into_inner();
    let is_wanted = accelerator.driver().is_some() && !throttle.suspended;
    let allowance = plan.0.dense.filter(|_| is_wanted).map_or(0, |dense| dense.sessions);
    if is_wanted && allowance == 0 {
        accelerator.status().warn(NO_ROOM);
    }
    if segment.capacity != allowance as u64 {
        let planned = sessions.footprint.fit(accelerator.provider, allowance);
        (segment.capacity, segment.used) = (allowance as u64, planned.bytes as u64);
        if planned != sessions.planned {
            let loaded = sessions.layers.drain(..).flatten();
            let unloaded = accelerator.driver().map(|driver| {
                let graphs: Vec<_> = loaded.map(|block| block.graph).collect();
                driver.wait(
                    driver.start(|backend| graphs.into_iter().for_each(|it| backend.unload(it))),
                    1,
                )
            });
            if let Some(Err(cause)) = unloaded {
                accelerator.status().fail(&cause);
            }
            clusters.iter_mut().for_each(|mut residency| residency.accelerated = false);
            sessions.layers.resize_with(planned.blocks.len(), Vec::new);
            (sessions.planned, accelerator.submission) = (planned, Some(Box::default()));
        }
    }
    if accelerator.status().has_failed() {
        accelerator.driver = None;
        accelerator.status().release(&mut plan.0);
    }
}

/// Loads the planned blocks, with each layer's hottest clusters first. An interrupt leaves the rest
/// for a later step.
pub(super) fn load_blocks(
    (throttle, interrupt, tracer): (Res<Throttle>, Res<Interrupt>, Res<Tracer>),
    accelerator: Single<&Accelerator>,
    model: Single<(Entity, &Model, &ClusterMap), With<ClusterCache>>,
    clusters: Query<(&NeuronCluster, &Heat, &ClusterTensors)>,
    mut residencies: Query<&mut Residency>,
    mut sessions: Single<&mut Sessions>,
    mut io: Io,
) -> Result {
    let (main, model, map) = *model;
    while let (Some(driver), Some((layer, count))) = (accelerator.driver(), sessions.next())
        && !throttle.is_held()
        && !interrupt.is_raised()
    {
        let _span = span!(tracer.0, "load block", layer = layer, clusters = count);
        let resident = sessions.of(layer).iter().flat_map(|block| &block.members);
        let others = map.0[layer].clusters.iter();
        let mut others = others
            .filter(|&&entity| resident.clone().all(|member| member.entity != entity))
            .map(|&entity| clusters.get(entity).map(|(cluster, heat, _)| (entity, cluster, heat.0)))
            .collect::<Result<Vec<_>, _>>()?;
        others.sort_by(|a, b| b.2.total_cmp(&a.2).then(a.1.precedence.cmp(&b.1.precedence)));

        let (mut members, mut column) = (Vec::new(), 0);
        for &(entity, cluster, _) in others.iter().take(count) {
            let shape = clusters.get(entity)?.2.0;
            members.push(Member { entity, shape, index: cluster.index, column });
            column += shape.neurons;
            // One that the cache has keeps its place there, until the accelerator has won it.
            let mut residency = residencies.get_mut(entity)?;
            residency.accelerated = residency.place == Place::Flash;
        }
        match load(driver, model, layer, &members, &mut io.of(main)?) {
            Ok(graph) => sessions.layers[layer].push(Block { graph, neurons: column, members }),
            Err(cause) => {
                let cause = cause.to_string();
                accelerator.status().fail(cause.lines().next().unwrap_or_default());
            }
        }
    }
    Ok(())
}

fn load(
    driver: &Driver,
    model: &Model,
    layer: usize,
    members: &[Member],
    reader: &mut Reader,
) -> Result<Graph> {
    let leases = members.iter().map(|member| reader.borrow(member.entity));
    let leases: Vec<Lease> = leases.collect::<Result<_>>()?;
    let shapes: Vec<_> = members.iter().map(|it| it.shape).collect();
    let (activation, hidden) = (model.layers[layer].spec.ffn.activation, model.architecture.hidden);
    let call = driver.start(move |backend| {
        let clusters: Vec<_> = shapes.into_iter().zip(leases.iter().map(|it| &**it)).collect();
        backend.load(ganglion_npu::Block { activation, hidden, clusters: &clusters })
    });
    let outcome = driver.wait(call, COMPILING);
    if outcome.is_err() {
        members.iter().try_for_each(|member| reader.escape_leases(member.entity))?;
    }
    Ok(outcome??)
}

/// Gives the submission room for as many rows as the activations have.
pub(super) fn size_submission(
    plan: Res<CurrentPlan>,
    reserved: Res<Reserved>,
    sessions: Single<&Sessions>,
    mut accelerator: Single<&mut Accelerator>,
) {
    let room = (reserved.now.rows, sessions.planned.neurons);
    if let Some(submission) = &mut accelerator.submission
        && sessions.is_working()
        && submission.room != room
    {
        **submission = Submission::default();
        match Allocator::allocate(|alloc| Submission::declare(alloc, &plan.0.widths, room)) {
            Ok(new) => **submission = new,
            Err(cause) => accelerator.status().fail(&Error::memory(cause).to_string()),
        }
    }
}
