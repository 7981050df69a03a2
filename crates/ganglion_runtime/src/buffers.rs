//! The sizes of the runtime's buffers other than weights and KV caches, for the planner.
//!
//! Each size comes from a dry run of the function that allocates the buffers.

use ganglion_model::Manifest;
use ganglion_plan::{BufferSizes, Footprint, MAX_DRAFT, Shape, Widths};
use ganglion_text::Sampler;

use crate::{
    compute::{Allocator, Workspace},
    policy::forecast,
    queues::{declare_cpu, npu::Payload},
    step::declare_activations,
    weights::record_bytes,
};

/// The runtime's buffer sizes, to pass to [`Workload::new`](ganglion_plan::Workload::new).
pub const BUFFERS: BufferSizes = BufferSizes { step, engine, model };

fn step(widths: &Widths, shape: Shape) -> usize {
    let declare = |alloc: &mut Allocator| {
        Payload::declare(alloc, widths, if widths.accelerated { shape.rows } else { 0 });
        declare_activations(alloc, widths, shape)
    };
    Allocator::dry_run(declare).1
}

fn engine(widths: &Widths, threads: usize) -> usize {
    let declare = |alloc: &mut Allocator| {
        alloc.set_aside::<u8>(Sampler::peak_bytes(widths.vocab));
        // Two final states for each sequence that a head drafts for.
        let state = if widths.head > 0 { widths.head.max(widths.streams) } else { 0 };
        alloc.set_aside::<f32>(2 * (MAX_DRAFT + 1) * state);
        alloc.repeat(threads, |alloc| Workspace::declare(alloc, widths));
        declare_cpu(alloc, widths)
    };
    Allocator::dry_run(declare).1
}

fn model(manifest: &Manifest, footprint: &Footprint) -> usize {
    record_bytes(manifest, footprint) + forecast::state_bytes(&manifest.architecture)
}
