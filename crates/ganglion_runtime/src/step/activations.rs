//! A step's activations, each a row for every row of the batch.

use std::sync::Mutex;

use bevy_ecs::prelude::*;
use ganglion_kernels::{InputBlock, InputGroup, RowInput, SelectedPage};
use ganglion_plan::{Shape, Widths};

use super::{Masks, Routes, Sums};
use crate::compute::{Allocator, Buffer, InputBuffer};

/// The shape that the activations are allocated for.
#[derive(Default, Resource)]
pub(crate) struct Reserved {
    pub now: Shape,
    /// What the cache has made room for, for this step.
    pub next: Shape,
}

/// The residual stream.
#[derive(Resource)]
pub(crate) struct Residual(pub Buffer<f32>);

/// The residual stream after the latest norm.
#[derive(Resource)]
pub(crate) struct Normed(pub InputBuffer);

/// A mixer's activations.
#[derive(Resource)]
pub(crate) struct Heads {
    /// A recurrent mixer stores here what its queries read from its state.
    pub queries: Buffer<f32>,
    pub keys: Buffer<f32>,
    pub values: Buffer<f32>,
    /// What the mixed values are gated by, if they are.
    pub gates: Buffer<f32>,
    /// A recurrent mixer's channels, and after each row's those of its gates that its journal keeps.
    /// An indexer has its key and its queries here, and latent attention its heads between matrices.
    pub channels: Buffer<f32>,
    pub mixed: InputBuffer,
    pub output: Buffer<f32>,
    /// `[rows][ropes][head_dim]`: cosines, then sines.
    pub rotations: Buffer<f32>,
    /// For each row, an entry whose index counts the pages that an indexer has selected, and then those.
    pub selected: Buffer<SelectedPage>,
}

/// A residual of several streams. [`Residual`] then has only what the latest block adds to them.
#[derive(Resource)]
pub(crate) struct Streams {
    /// `[rows][streams][hidden]`, as are `normed` and `gates`.
    pub values: Buffer<f32>,
    pub normed: InputBuffer,
    /// `[rows][rank]`
    pub low_rank: InputBuffer,
    pub gates: Buffer<f32>,
    /// `[rows][streams]`: how much of the latest block's output each takes.
    pub writes: Buffer<f32>,
}

/// The activations of a drafting head.
#[derive(Resource)]
pub(crate) struct HeadInputs {
    /// Each row's token's embedding.
    pub embeddings: InputBuffer,
    /// What its input matrix is multiplied by.
    pub joined: InputBuffer,
    /// Where the model's own [`Residual`] and [`Streams`] wait while the head fills its cache.
    pub residual: Buffer<f32>,
    pub streams: Buffer<f32>,
}

/// On a sequence that a head may draft for: the states that it starts from.
#[derive(Clone, Component, Default)]
pub(crate) struct FinalState {
    /// How many positions had been computed when `values` was kept.
    pub len: usize,
    /// The model's, at the last of those.
    pub values: Vec<f32>,
    /// What the next draft token is made from: first that, and then the head's own.
    pub drafted: Vec<f32>,
}

/// The activations of a shared expert, and of the network that takes a layer's own embedding in.
#[derive(Resource)]
pub(crate) struct SharedExpert {
    pub input: InputBuffer,
    pub gates: InputBuffer,
    pub ups: Buffer<f32>,
    pub output: Buffer<f32>,
    /// `[rows][layers][width]`
    pub embeddings: Buffer<f32>,
}

/// The neurons' values in experts that are split by matrix, which wait here for the strips of the down
/// matrix: `[experts][runs of a pack's cluster][routes][neurons]`, as floats or else rounded.
///
/// In any layer only one system computes such experts, so the lock is never waited for.
#[derive(Resource)]
pub(crate) struct NeuronValues(pub Mutex<InputBuffer>);

/// The activations that only a model of bundles has.
#[derive(Resource)]
pub(crate) struct BundleInputs {
    /// [`Normed`] as the bundle kernels take it.
    pub groups: Buffer<InputGroup>,
    /// [`Residual`], rounded.
    pub residual: Buffer<InputBlock>,
    /// What a predictor's first matrix gives: `[routes][rank]`.
    pub hidden: InputBuffer,
}

impl BundleInputs {
    /// What bundles take in for a `row`, which is `hidden` wide.
    pub fn row<'a>(&'a self, normed: &'a Normed, row: usize, hidden: usize) -> RowInput<'a> {
        let groups = self.groups.row(row, InputGroup::count(hidden));
        RowInput { values: normed.0.values.row(row, hidden), groups }
    }
}

/// `[outputs][vocab]`
#[derive(Resource)]
pub(crate) struct Logits(pub Buffer<f32>);

/// Declares the activations for steps of up to this shape. The result puts them in a world.
pub(crate) fn declare_activations(
    alloc: &mut Allocator,
    widths: &Widths,
    Shape { rows, outputs }: Shape,
) -> impl FnOnce(&mut World) + use<> {
    let &Widths { hidden, queries, keys, shared, bundle, .. } = widths;
    let shared_rows = if shared > 0 { rows } else { 0 };
    let residual = Residual(alloc.buffer(rows * hidden));
    let normed = Normed(alloc.inputs(rows, hidden));
    let heads = Heads {
        queries: alloc.buffer(rows * queries),
        keys: alloc.buffer(rows * keys),
        values: alloc.buffer(rows * keys),
        gates: alloc.buffer(rows * widths.gates),
        channels: alloc.buffer(rows * widths.channels),
        mixed: alloc.inputs(rows, widths.mixed),
        output: alloc.buffer(rows * hidden),
        rotations: alloc.buffer(rows * widths.rotations),
        selected: alloc.buffer(rows * widths.selected),
    };
    let streams = Streams {
        values: alloc.buffer(rows * widths.streams),
        normed: alloc.inputs(rows, widths.streams),
        low_rank: alloc.inputs(rows, widths.stream_rank),
        gates: alloc.buffer(rows * widths.streams),
        writes: alloc.buffer(rows * widths.stream_rank),
    };
    let head_rows = if widths.head > 0 { rows } else { 0 };
    let head = HeadInputs {
        embeddings: alloc.inputs(rows, widths.head),
        joined: alloc.inputs(head_rows, 2 * widths.head.max(widths.streams)),
        residual: alloc.buffer(head_rows * hidden),
        streams: alloc.buffer(head_rows * widths.streams),
    };
    let shared = SharedExpert {
        input: alloc.inputs(shared_rows, hidden),
        gates: alloc.inputs(shared_rows, shared),
        ups: alloc.buffer(shared_rows * shared),
        output: alloc.buffer(shared_rows * hidden),
        embeddings: alloc.buffer(rows * widths.embeddings),
    };
    let bundle_inputs = BundleInputs {
        groups: alloc.buffer(rows * InputGroup::count(bundle)),
        residual: alloc.buffer(rows * InputBlock::count(bundle)),
        hidden: alloc.inputs(rows, widths.ranks),
    };
    let neuron_values = InputBuffer {
        values: alloc.buffer(rows * widths.split_floats),
        blocks: alloc.buffer(rows * InputBlock::count(widths.split_rounded)),
    };
    let (routes, masks) =
        (Routes::declare(alloc, widths, rows), Masks::declare(alloc, widths, rows));
    let (sums, logits) = (Sums::declare(alloc, rows, hidden), alloc.buffer(outputs * widths.vocab));
    |world| {
        world.insert_resource(residual);
        world.insert_resource(normed);
        world.insert_resource(heads);
        world.insert_resource(streams);
        world.insert_resource(head);
        world.insert_resource(shared);
        world.insert_resource(bundle_inputs);
        world.insert_resource(NeuronValues(Mutex::new(neuron_values)));
        world.insert_resource(routes);
        world.insert_resource(masks);
        world.insert_resource(sums);
        world.insert_resource(Logits(logits));
    }
}
