//! The pipeline of single neurons: each goes on to its next stage as soon as its read has landed.

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_flash::Slot;
use ganglion_trace::{queue_span, span, stall};

use super::{
    Cold, LayerBundles, Located, ReadTimes, Span,
    lookup::ColdHits,
    reads::{NeuronReads, Progress, is_intact},
};
use crate::world::{FeedForward, Reader, Step, Victims};

/// Computes the neurons that were found in the cold segment.
pub(super) fn compute_cold(
    ffn: FeedForward,
    cold: Single<&Cold>,
    mut hits: ResMut<ColdHits>,
) -> Result {
    compute(&ffn, &cold, &hits.0)?;
    hits.0.clear();
    Ok(())
}

/// Submits as many of the missing neurons' reads as there are slots for, and waits for none.
pub(super) fn fetch_neurons(mut requests: Requests) -> Result {
    requests.start()
}

/// Waits for the missing neurons, as far as there is room for them. Only the baselines do.
pub(super) fn wait_for_neurons(ffn: FeedForward, mut pipeline: Pipeline) -> Result {
    while pipeline.advance(&ffn)? {
        let _stall = stall!(ffn.compute.recorder, "demand read", layer = ffn.step.layer_id().0);
        ffn.compute.pool.stall(|| pipeline.requests.reader.wait())?;
    }
    Ok(())
}

/// Computes the missing neurons as they land. While none has, it takes tiles from the other queues.
pub(super) fn compute_neuron_arrivals(ffn: FeedForward, mut pipeline: Pipeline) -> Result {
    if pipeline.requests.reads.is_done() {
        return Ok(());
    }
    let (recorder, pool, layer) = (&ffn.compute.recorder, &ffn.compute.pool, ffn.step.layer_id().0);
    let _span = span!(recorder, "arrivals", layer = layer);
    while pipeline.compute(&ffn)? && pool.help() {}
    // From here on flash sets the pace, and one thread keeps up with it.
    pool.stall(|| {
        while pipeline.compute(&ffn)? {
            let _stall = stall!(recorder, "demand read", layer = layer);
            pipeline.requests.reader.wait()?;
        }
        Ok(())
    })
}

fn compute(ffn: &FeedForward, cold: &Cold, list: &[Located]) -> Result {
    if list.is_empty() {
        return Ok(());
    }
    let (recorder, layer) = (&ffn.compute.recorder, ffn.step.layer_id().0);
    let _span = queue_span!(recorder, "sparse", "compute", layer = layer, neurons = list.len());
    ffn.compute_neurons(list, |at| cold.bundle(at.place as usize))
}

/// Starts the reads of missing neurons.
#[derive(SystemParam)]
pub(super) struct Requests<'w, 's> {
    step: Step<'w, 's>,
    times: Res<'w, ReadTimes>,
    reads: ResMut<'w, NeuronReads>,
    reader: Reader<'w, 's>,
}

impl Requests<'_, '_> {
    fn start(&mut self) -> Result {
        let Some(&LayerBundles { bundle, .. }) = self.step.layer()?.bundles.as_ref() else {
            return Ok(());
        };
        let mut gap = None;
        while self.reader.can_stage()? {
            let widest = || self.times.widest_gap(bundle.bytes(), self.reads.longest());
            let gap = *gap.get_or_insert_with(widest);
            let Some(span) = self.reads.next(bundle, gap) else { break };
            let extent = self.reads.extent(&span, bundle);
            self.reader.stage(span, extent, self.step.layer_id())?;
        }
        self.reader.flush()
    }
}

/// Takes missing neurons from their reads to the queue.
#[derive(SystemParam)]
pub(super) struct Pipeline<'w, 's> {
    requests: Requests<'w, 's>,
    cold: Single<'w, 's, &'static mut Cold>,
}

impl Pipeline<'_, '_> {
    /// Computes all that has landed, and says whether there is more to wait for.
    fn compute(&mut self, ffn: &FeedForward) -> Result<bool> {
        loop {
            let more = self.advance(ffn)?;
            let reads = &mut *self.requests.reads;
            if reads.ready.is_empty() || ffn.fault.is_raised() {
                return Ok(more);
            }
            reads.ready.sort_unstable();
            compute(ffn, &self.cold, &reads.ready)?;
            while let Some(at) = reads.ready.pop() {
                reads.finish(at);
            }
        }
    }

    /// Takes in what has landed, and starts the reads that can follow. Says whether any is in flight
    /// or waiting for the device. After a fault it only waits for those that have begun.
    fn advance(&mut self, ffn: &FeedForward) -> Result<bool> {
        self.requests.reader.poll()?;
        while let Some((span, slot, outcome)) = self.requests.reader.staging.landed.pop_front() {
            match outcome {
                Ok(()) => self.unpack(ffn, span, &slot)?,
                Err(cause) => ffn.fault.raise_for(
                    Victims::Expert(self.requests.reads.expert_of(&span)),
                    self.requests.reader.queue()?.read_error(cause),
                ),
            }
            self.requests.reader.staging.free.push(slot);
        }
        if ffn.fault.is_raised() {
            return Ok(self.requests.reader.staging.in_flight > 0);
        }
        self.requests.start()?;
        let Requests { reads, reader, .. } = &self.requests;
        Ok(reader.staging.in_flight > 0 || !reads.is_done() && !reader.can_stage()?)
    }

    fn unpack(&mut self, ffn: &FeedForward, span: Span, slot: &Slot) -> Result {
        let bundles = ffn.step.layer()?.bundles.as_ref().ok_or("the layer has no bundles")?;
        let (Requests { reads, reader, .. }, bundle) = (&mut self.requests, bundles.bundle);
        reads.unpack(
            span,
            (slot.bytes(), bundle),
            &mut self.cold,
            |reads, cold, index, progress| {
                let miss = &reads.misses[index];
                let (at, bytes) = (miss.at, cold.bundle(miss.at.place as usize));
                match progress {
                    Progress::Partial => {}
                    Progress::Gate if is_intact(bundle, bytes, 1) => {
                        match ffn.is_open(at, bytes)? {
                            true => reads.read_rest(index),
                            false => reads.finish(at),
                        }
                    }
                    Progress::Whole if is_intact(bundle, bytes, 3) => {
                        if miss.is_kept() {
                            cold.keep(
                                at.place as usize,
                                bundles.id(at.expert as usize, at.neuron as usize),
                            );
                        }
                        reads.ready.push(at);
                    }
                    Progress::Gate | Progress::Whole => {
                        let error = reader.queue()?.damage_at(miss.offset);
                        ffn.fault.raise_for(Victims::Expert(at.expert as usize), error);
                    }
                }
                Ok(())
            },
        )
    }
}
