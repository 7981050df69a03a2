//! Reserve: keeping to the budget.
//!
//! The KV cache, the activations and the cached clusters share one pool. The cache has whatever
//! the other two leave, and gives memory up before they take it.

use std::io;

use bevy_ecs::prelude::*;
use ganglion_plan::{Shape, Widths};

use super::pressure::MemoryPressure;
use crate::{
    Error, Split,
    cache::Cache,
    executor::Streaming,
    neurons::{Cold, Masks, Predicted},
    world::{
        Admitted, Batch, Beside, Buffer, Fault, Heads, InputBuffer, KvCache, Ledger, Logits, Model,
        Normed, Reader, Reserved, Residual, Routes, Settings, Sums, Throttle, Tracer, Weights,
    },
};

/// Chooses the size of the activations, and leaves the cache the rest of the pool.
pub(crate) fn size_step(
    batch: Res<Batch>,
    ledger: Ledger,
    throttle: Res<Throttle>,
    pressure: Res<MemoryPressure>,
    tracer: Res<Tracer>,
    admitted: Query<(), With<Admitted>>,
    mut reserved: ResMut<Reserved>,
    mut split: ResMut<Split>,
) -> Result {
    // The activations stay as they are if they may soon be wanted again.
    let (now, needed) = (reserved.now, batch.shape().union(ledger.settings.plan.decode));
    let least = ledger.step_bytes(now) + ledger.model()?.footprint.least_cache();
    let wanted = if batch.is_decode {
        now.rows == needed.rows && now.outputs <= admitted.count()
    } else {
        needed.rows > ledger.settings.plan.decode.rows
    };
    let keep = wanted && now.holds(needed) && least + batch.new_kv_bytes <= ledger.free();
    reserved.next = match (throttle.suspended, keep) {
        (true, _) => Shape::default(),
        (_, true) => now,
        _ => needed,
    };

    let (footprint, activations) = (&ledger.model()?.footprint, ledger.step_bytes(reserved.next));
    let left = ledger.free().saturating_sub(batch.new_kv_bytes + activations);
    let left = left.min(pressure.cache_limit);
    let tactics = &ledger.settings.plan.tactics;
    let bytes = if throttle.suspended { 0 } else { tactics.cache_within(left, footprint) };
    *split = Split {
        cache: bytes as u64,
        least: footprint.least_cache() as u64,
        whole: footprint.whole_cache() as u64,
        token: footprint.token as u64,
        // By requests and not rows, so that neither a prompt nor a draft moves the segments.
        planned: tactics.split(admitted.count()).cold,
        dense_lead: 0.0,
        proposal: None,
    };
    tracer.0.counter("cache bytes", bytes as f64);
    tracer.0.counter("KV cache bytes", (ledger.kv_bytes() + batch.new_kv_bytes) as f64);
    tracer.0.counter("activation bytes", activations as f64);
    Ok(())
}

/// Has the segments give up what no longer fits their shares.
pub(crate) fn resize_cache(
    batch: Res<Batch>,
    split: Res<Split>,
    cold: Option<Single<&mut Cold>>,
    mut streaming: ResMut<Streaming>,
    mut cache: Cache,
) -> Result {
    let shares = split.granted();
    cold.into_iter().for_each(|mut cold| cold.resize(shares.cold));
    streaming.0 = !cache.resize(shares.hot, batch.rows())?;
    Ok(())
}

/// Frees the slots that the cache has given up. Once it has every cluster, it waits for the last of
/// them, so that the layers can do without the systems that stream.
pub(crate) fn release_slots(
    batch: Res<Batch>,
    settings: Res<Settings>,
    mut streaming: ResMut<Streaming>,
    mut reader: Reader,
    mut all_ready: Local<bool>,
) -> Result {
    if reader.backlog().any(|transfer| transfer.to.is_none()) {
        reader.catch_up(0)?;
    }
    if streaming.0 {
        *all_ready = false;
    } else if !*all_ready {
        reader.catch_up(0)?;
        while reader.wait()? {}
        *all_ready =
            reader.weights.iter().all(|(weights, _)| matches!(weights, Weights::Ready(..)));
    }
    // A draft model is always whole.
    streaming.0 = !*all_ready && batch.model == settings.model;
    Ok(())
}

/// Allocates what the cache has made room for.
pub(crate) fn allocate(
    batch: Res<Batch>,
    settings: Res<Settings>,
    fault: Res<Fault>,
    models: Query<&Model>,
    mut caches: Query<&mut KvCache>,
    mut reserved: ResMut<Reserved>,
    mut activations: Activations,
) -> Result {
    if reserved.now != reserved.next {
        reserved.now = Shape::default();
        match activations.resize(&settings.plan.widths, reserved.next) {
            Ok(()) => reserved.now = reserved.next,
            Err(cause) => fault.raise(Error::memory(cause)),
        }
    }
    for run in &batch.runs {
        if let Err(error) =
            caches.get_mut(run.sequence)?.reserve(run.rows.len(), models.get(batch.model)?)
        {
            fault.raise(error);
        }
    }
    Ok(())
}

#[derive(bevy_ecs::system::SystemParam)]
pub(crate) struct Activations<'w> {
    residual: ResMut<'w, Residual>,
    normed: ResMut<'w, Normed>,
    heads: ResMut<'w, Heads>,
    beside: ResMut<'w, Beside>,
    routes: ResMut<'w, Routes>,
    sums: ResMut<'w, Sums>,
    logits: ResMut<'w, Logits>,
    predicted: ResMut<'w, Predicted>,
    masks: ResMut<'w, Masks>,
}

impl Activations<'_> {
    /// Keeps within [`Widths::step_bytes`], even while it changes over.
    fn resize(&mut self, widths: &Widths, Shape { rows, outputs }: Shape) -> io::Result<()> {
        (*self.residual, *self.normed, *self.heads, *self.routes, *self.sums, *self.logits) =
            Default::default();
        (*self.beside, *self.predicted, *self.masks) = Default::default();
        self.residual.0 = Buffer::new(rows * widths.hidden)?;
        self.normed.0 = InputBuffer::new(rows, widths.hidden)?;
        *self.heads = Heads {
            queries: Buffer::new(rows * widths.queries)?,
            keys: Buffer::new(rows * widths.keys)?,
            values: Buffer::new(rows * widths.keys)?,
            gates: Buffer::new(rows * widths.gates)?,
            channels: Buffer::new(rows * widths.channels)?,
            mixed: InputBuffer::new(rows, widths.queries)?,
            output: Buffer::new(rows * widths.hidden)?,
            rotations: Buffer::new(rows * widths.rotations)?,
        };
        if widths.beside > 0 {
            *self.beside = Beside {
                input: InputBuffer::new(rows, widths.hidden)?,
                gates: InputBuffer::new(rows, widths.beside)?,
                ups: Buffer::new(rows * widths.beside)?,
                output: Buffer::new(rows * widths.hidden)?,
                embeddings: Buffer::new(rows * widths.embeddings)?,
            };
        }
        self.routes.scores = Buffer::new(rows * widths.experts)?;
        *self.sums = Sums::new(rows, widths.hidden)?;
        self.logits.0 = Buffer::new(outputs * widths.vocab)?;
        if widths.bundle > 0 {
            *self.predicted = Predicted::new(rows, widths)?;
            *self.masks = Masks::new(rows * widths.masks);
        }
        Ok(())
    }
}
