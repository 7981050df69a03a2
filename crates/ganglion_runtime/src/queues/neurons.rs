//! Single neurons on the CPU: each goes on to its next stage as soon as its read has landed.

use bevy_app::App;
use bevy_ecs::{prelude::*, schedule::ScheduleConfigs, system::ScheduleSystem};
use ganglion_trace::{queue_span, span, stall};

use super::{Accumulators, Awaited, FeedForward, LayerInputs, SparseWork, Work, cpu, dispatch};
use crate::{
    error::Error,
    executor::WhileStreaming,
    schedule::{Layer, LayerSet, Stage},
    stage::{NeuronSource, replace_systems},
    step::FailedRows,
    weights::{
        ClusterTensors, Io, NeuronCache, Placement, Reader, Reading, Step,
        neurons::{ColdSlots, Located, Miss, Neuron, NeuronReads, Progress, ReadTimes, is_intact},
    },
};

type Cold = (
    &'static mut NeuronCache,
    &'static mut ColdSlots,
    &'static mut NeuronReads,
    &'static ReadTimes,
);

/// Adds the systems for a model that is read neuron by neuron.
pub(crate) fn plugin(app: &mut App) {
    use LayerSet::*;

    let systems = (
        dispatch_neurons.in_set(Dispatch).after(Stage::Placement).before(dispatch::dispatch),
        compute_cold.in_set(SparseCompute).before(cpu::compute_hits),
    );
    app.add_systems(Layer, systems.in_set(WhileStreaming));
    let fetch = fetch_neurons.in_set(Fetch).before(dispatch::fetch);
    replace_systems(app, NeuronSource, (fetch, as_arrivals(compute_neuron_arrivals)));
}

/// Puts a `system` where the missing neurons are computed.
pub(crate) fn as_arrivals<M>(
    system: impl IntoScheduleConfigs<ScheduleSystem, M>,
) -> ScheduleConfigs<ScheduleSystem> {
    let system =
        system.after(cpu::compute_hits).after(LayerSet::Prefetch).before(cpu::compute_arrivals);
    system.in_set(LayerSet::SparseCompute).in_set(WhileStreaming)
}

/// Gives the CPU the neurons that were found in the cold segment, and lists those that are to be read.
fn dispatch_neurons(
    clusters: Query<&ClusterTensors>,
    cold: Single<(&mut NeuronCache, &mut NeuronReads)>,
    cpu: Single<(&mut SparseWork, &mut Awaited)>,
) -> Result {
    let ((mut cache, mut reads), (mut sparse, mut awaited)) = (cold.into_inner(), cpu.into_inner());
    let is_alone = |neuron: &&Neuron| neuron.reading != Reading::Cluster;
    cache.close();
    reads.restart();
    sparse.cold_hits.extend(cache.hits.iter().filter(is_alone).map(|hit| hit.at));
    for misses in cache.misses.chunk_by(|a, b| a.cluster == b.cluster) {
        let ClusterTensors(cluster) = clusters.get(misses[0].cluster)?;
        let bundle = cluster.bundle().ok_or("the cluster has no bundles")?.bytes();
        for &miss in misses.iter().filter(is_alone) {
            let offset = (miss.at.neuron as usize - cluster.first_neuron) * bundle;
            reads.push(miss, cluster.extent.offset + offset as u64);
        }
    }
    awaited.neurons = !reads.is_done();
    Ok(())
}

fn compute_cold(
    inputs: LayerInputs,
    out: Accumulators,
    slots: Single<&ColdSlots>,
    mut sparse: Single<&mut SparseWork>,
) -> Result {
    compute(&FeedForward::new(&inputs, &out)?, &slots, &sparse.cold_hits);
    sparse.cold_hits.clear();
    Ok(())
}

/// Submits as many of the missing neurons' reads as there are slots for, and waits for none.
fn fetch_neurons(step: Step, cold: Single<(&mut NeuronReads, &ReadTimes)>, mut io: Io) -> Result {
    let (Some(bundle), (mut reads, times)) = (step.layer()?.bundle, cold.into_inner()) else {
        return Ok(());
    };
    reads.start(&mut io.of(step.batch.model)?, times, bundle, step.batch.layer)
}

/// Waits for the missing neurons, as far as there is room for them.
pub(crate) fn wait_for_neurons(
    mut cold: Single<Cold>,
    inputs: If<LayerInputs>,
    out: Accumulators,
    mut io: If<Io>,
) -> Result {
    let ffn = FeedForward::new(&inputs, &out)?;
    let mut pipeline = Pipeline::new(&ffn, &mut cold, &mut io)?;
    while pipeline.advance()? {
        pipeline.reader.stall("demand read", ffn.batch.layer)?;
    }
    Ok(())
}

/// Computes the missing neurons as they land. While none has, it takes tiles from the other systems.
fn compute_neuron_arrivals(
    inputs: LayerInputs,
    out: Accumulators,
    mut cold: Single<Cold>,
    mut awaited: Single<&mut Awaited>,
    mut io: Io,
) -> Result {
    if !awaited.neurons {
        return Ok(());
    }
    let ffn = FeedForward::new(&inputs, &out)?;
    let (recorder, pool, layer) = (&ffn.compute.recorder, &ffn.compute.pool, ffn.batch.layer);
    let (mut pipeline, _span) =
        (Pipeline::new(&ffn, &mut cold, &mut io)?, span!(recorder, "arrivals", layer = layer));
    while pipeline.compute()? && pool.help() {}
    // From here on flash sets the pace, and one thread keeps up with it.
    pool.stall(|| -> Result {
        while pipeline.compute()? {
            let _stall = stall!(recorder, "demand read", layer = layer);
            pipeline.reader.wait()?;
        }
        Ok(())
    })?;
    awaited.neurons = !pipeline.reads.is_done();
    Ok(())
}

fn compute(ffn: &FeedForward, slots: &ColdSlots, list: &[Located]) {
    let Some(bundles) = ffn.bundles().filter(|_| !list.is_empty()) else { return };
    let (recorder, layer) = (&ffn.compute.recorder, ffn.batch.layer);
    let _span = queue_span!(recorder, "sparse", "compute", layer = layer, neurons = list.len());
    ffn.busy.time(Placement::Sparse, || bundles.compute_neurons(list, |at| slots.bundle(at.place)));
}

/// Copies to the cold segment the neurons that it has given slots, out of a cluster that has been read
/// whole. Returns false if one of them does not match its checksums.
pub(super) fn keep_needed(
    Work { weights, shape, .. }: &Work,
    cache: &mut NeuronCache,
    slots: &mut ColdSlots,
) -> Result<bool, Error> {
    let Some(bundle) = shape.bundle() else { return Ok(true) };
    let before = |neuron: usize| {
        cache.misses.partition_point(|it| {
            (it.at.expert, it.at.neuron) < (shape.expert as u32, neuron as u32)
        })
    };
    for index in before(shape.first_neuron)..before(shape.first_neuron + shape.neurons) {
        let Some(&miss) = cache.misses.get(index).filter(|miss| miss.slot().is_some()) else {
            continue;
        };
        let bytes = &weights[(miss.at.neuron as usize - shape.first_neuron) * bundle.bytes()..]
            [..bundle.bytes()];
        if !is_intact(bundle, bytes, 3) {
            return Ok(false);
        }
        slots.bundle_mut(miss.at.place)?[..bytes.len()].copy_from_slice(bytes);
        cache.keep(miss);
    }
    Ok(true)
}

/// Takes missing neurons from their reads to the kernels.
struct Pipeline<'a, 'w, 's> {
    ffn: &'a FeedForward<'a>,
    cache: &'a mut NeuronCache,
    slots: &'a mut ColdSlots,
    reads: &'a mut NeuronReads,
    times: &'a ReadTimes,
    reader: Reader<'a, 'w, 's>,
}

impl<'a, 'w, 's> Pipeline<'a, 'w, 's> {
    fn new(
        ffn: &'a FeedForward<'a>,
        cold: &'a mut Single<Cold>,
        io: &'a mut Io<'w, 's>,
    ) -> Result<Self> {
        let (cache, slots, reads, times) = &mut **cold;
        Ok(Self { ffn, cache, slots, reads, times, reader: io.of(ffn.batch.model)? })
    }

    /// Computes all that has landed, and says whether there is more to wait for.
    fn compute(&mut self) -> Result<bool> {
        loop {
            let more = self.advance()?;
            if self.reads.ready.is_empty() || self.ffn.fault.is_raised() {
                return Ok(more);
            }
            self.reads.ready.sort_unstable();
            compute(self.ffn, self.slots, &self.reads.ready);
            while let Some(at) = self.reads.ready.pop() {
                self.reads.finish(at);
            }
        }
    }

    /// Takes in what has landed, and starts the reads that can follow. Says whether any is in flight
    /// or waiting for the device. After a fault it only waits for those that have begun.
    fn advance(&mut self) -> Result<bool> {
        self.reader.poll()?;
        let Self { ffn, cache, slots, reads, times, reader } = self;
        let Some(bundles) = ffn.bundles() else { return Ok(false) };
        let fail = |at: Located, error| {
            ffn.fault.raise_for(FailedRows::Expert(at.expert as usize), error);
        };
        for (entity, mut request) in reader.requests.iter_mut() {
            let Some(read) = request.take_landed() else { continue };
            reads.land(read, bundles.bundle, slots, fail);
            reader.queue.idle.push(entity);
        }
        reads.unpack(bundles.bundle, slots, &ffn.compute.pool);
        while let Some(piece) = reads.pieces.pop() {
            let &Miss { neuron, at, offset, .. } = &reads.misses[piece.miss];
            match piece.progress {
                _ if !piece.is_intact => fail(at, reader.queue.damage_at(offset)),
                Progress::Partial => {}
                Progress::Gate if bundles.is_open(at, slots.bundle(at.place)) => {
                    reads.read_rest(piece.miss);
                }
                Progress::Gate => reads.finish(at),
                Progress::Whole => {
                    cache.keep(neuron);
                    reads.ready.push(at);
                }
            }
        }
        if ffn.fault.is_raised() {
            return Ok(reads.is_reading());
        }
        reads.start(reader, times, bundles.bundle, ffn.batch.layer)?;
        Ok(reads.is_reading() || !reads.is_done() && reader.queue.idle.is_empty())
    }
}
