//! Reserve: keeping to the budget.
//!
//! The KV cache, the activations and the cached clusters share one pool. The cache has whatever
//! the other two leave, and gives memory up before they take it.

use std::io;

use bevy_ecs::prelude::*;
use ganglion_plan::{Shape, Widths};

use crate::{
    Error,
    executor::Streaming,
    world::{
        Admitted, Batch, Buffer, Compute, Fault, Heads, InputBuffer, KvCache, Ledger, Logits,
        Model, Normed, Reader, Reserved, Residual, Routes, Settings, Sums, Throttle,
    },
};

/// The size of the stream segments while decoding: enough to keep flash busy through attention.
const DECODE_STREAM_BYTES: usize = 10 << 20;

/// Chooses the size of the activations, which stay as they are if they may soon be wanted again.
pub(crate) fn size_activations(
    batch: Res<Batch>,
    ledger: Ledger,
    throttle: Res<Throttle>,
    admitted: Query<(), With<Admitted>>,
    mut reserved: ResMut<Reserved>,
) -> Result {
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
    Ok(())
}

/// Sets each segment's capacity for this step, and evicts what no longer fits.
pub(crate) fn resize_cache(
    batch: Res<Batch>,
    ledger: Ledger,
    compute: Res<Compute>,
    throttle: Res<Throttle>,
    reserved: Res<Reserved>,
    mut streaming: ResMut<Streaming>,
    mut reader: Reader,
) -> Result {
    let (settings, plan, model) = (&ledger.settings, &ledger.settings.plan, ledger.model()?);
    let cache = ledger.free().saturating_sub(batch.new_kv_bytes + ledger.step_bytes(reserved.next));
    compute.recorder.counter("cache bytes", cache.min(model.footprint.whole_cache()) as f64);

    streaming.0 = false;
    let classes = model.footprint.classes.iter().zip(&model.segments);
    for ((class, &pair), slots) in classes.zip(model.footprint.slots(cache)) {
        let slots = if throttle.suspended { 0 } else { slots };
        let wanted = if batch.rows() > plan.decode.rows {
            // This layer's clusters and the next one's, so that the policy sees all that it could keep.
            2 * model.layers.iter().map(|layer| layer.clusters().count()).max().unwrap_or(0)
        } else {
            DECODE_STREAM_BYTES / class.slot_bytes
        };
        let stream =
            if slots == class.clusters { 0 } else { wanted.min(slots / 2).max(2).min(slots) };
        reader.cache.segments.get_mut(pair.stream)?.capacity = stream;
        reader.cache.segments.get_mut(pair.hot)?.capacity = slots - stream;
        reader.cache.rank(pair)?;
        reader.shrink(settings.model, pair)?;
        // A draft model is always whole.
        let whole = reader.cache.segments.get(pair.hot)?.len() == class.clusters;
        streaming.0 |= !whole && batch.model == settings.model;
    }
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
    routes: ResMut<'w, Routes>,
    sums: ResMut<'w, Sums>,
    logits: ResMut<'w, Logits>,
}

impl Activations<'_> {
    /// Keeps within [`Widths::step_bytes`], even while it changes over.
    fn resize(&mut self, widths: &Widths, Shape { rows, outputs }: Shape) -> io::Result<()> {
        (*self.residual, *self.normed, *self.heads, *self.routes, *self.sums, *self.logits) =
            Default::default();
        self.residual.0 = Buffer::new(rows * widths.hidden)?;
        self.normed.0 = InputBuffer::new(rows, widths.hidden)?;
        *self.heads = Heads {
            queries: Buffer::new(rows * widths.queries)?,
            keys: Buffer::new(rows * widths.keys)?,
            values: Buffer::new(rows * widths.keys)?,
            mixed: InputBuffer::new(rows, widths.queries)?,
            output: Buffer::new(rows * widths.hidden)?,
            rotations: Buffer::new(rows * widths.rotations)?,
        };
        self.routes.scores = Buffer::new(rows * widths.experts)?;
        *self.sums = Sums::new(rows, widths.hidden)?;
        self.logits.0 = Buffer::new(outputs * widths.vocab)?;
        Ok(())
    }
}
