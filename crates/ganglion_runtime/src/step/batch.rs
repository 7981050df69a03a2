//! One step's work: rows of (sequence, position), prefill and decode mixed.

use std::{ops::Range, time::Instant};

use bevy_ecs::prelude::*;
use ganglion_model::NGrams;
use ganglion_plan::Shape;
use ganglion_trace::recording::Row;

#[derive(Resource)]
pub(crate) struct Batch {
    /// The model that all the rows go through.
    pub model: Entity,
    /// The layer that the [`Layer`](crate::Layer) schedule is being run for. A step starts
    /// from the one that it has at first.
    pub layer: usize,
    /// Empty once the step has been abandoned.
    pub runs: Vec<Run>,
    pub rows: Vec<Row>,
    /// The rows that get logits.
    pub outputs: Vec<u32>,
    /// The rows whose final state is read: those, and the ones that are pooled into an embedding.
    pub final_rows: Vec<u32>,
    /// Whether every row is a reply's next token, or a draft token after it.
    pub is_decode: bool,
    /// Whether the rows go through a drafting head alone. They then add nothing to their sequences.
    pub is_head: bool,
    /// The size of the KV pages and the states that the rows have yet to be given.
    pub new_kv_bytes: usize,
    pub started: Instant,
    /// What a GPU takes of each layer. It is empty if the CPU has the step to itself.
    pub gpu_parts: Vec<GpuParts>,
    /// Whether a GPU multiplies by the output matrix.
    pub gpu_logits: bool,
}

/// The parts of a layer that a GPU computes. The CPU's systems pass over them.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "the rest is for the GPU's systems"))]
pub(crate) struct GpuParts {
    /// The mixer and the norm after it, but for a recurrence.
    pub mixer: bool,
    /// The router, and with it all the clusters. The CPU then sees no routes.
    pub router: bool,
    /// Some of the clusters.
    pub clusters: bool,
    /// With the router: every cluster that it does not hold is streamed to it, needed or not.
    pub streams_all: bool,
    /// The shared expert, and the sum that ends the layer.
    pub merge: bool,
}

impl Batch {
    pub fn new(model: Entity) -> Self {
        Self {
            model,
            layer: 0,
            runs: Vec::new(),
            rows: Vec::new(),
            outputs: Vec::new(),
            final_rows: Vec::new(),
            is_decode: true,
            is_head: false,
            new_kv_bytes: 0,
            started: Instant::now(),
            gpu_parts: Vec::new(),
            gpu_logits: false,
        }
    }

    /// Empties the batch, for another step of `model`.
    pub fn restart(&mut self, model: Entity) {
        self.runs.clear();
        self.rows.clear();
        self.outputs.clear();
        self.final_rows.clear();
        (self.model, self.is_decode, self.started) = (model, true, Instant::now());
        (self.layer, self.is_head, self.new_kv_bytes) = (0, false, 0);
        self.gpu_parts.clear();
        self.gpu_logits = false;
    }

    /// What a GPU takes of the current layer.
    pub fn on_gpu(&self) -> GpuParts {
        self.on_gpu_at(self.layer)
    }

    pub fn on_gpu_at(&self, layer: usize) -> GpuParts {
        self.gpu_parts.get(layer).copied().unwrap_or_default()
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn shape(&self) -> Shape {
        Shape { rows: self.rows(), outputs: self.outputs.len() }
    }
}

/// Consecutive positions of one sequence.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub sequence: Entity,
    /// The position of its first row.
    pub position: usize,
    pub rows: Range<usize>,
    /// Its part of [`Batch::outputs`], which are its last rows.
    pub outputs: Range<usize>,
    /// How far a recurrent state should be folded, if there is a choice.
    pub settled: usize,
    /// The tokens before its first, nearest first, as far as there are any.
    pub earlier: [u32; NGrams::LONGEST - 1],
}

impl Run {
    /// The positions of its rows.
    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.rows.len()
    }

    /// The position of the first row that gets logits.
    pub fn first_output(&self) -> usize {
        self.position + self.rows.len() - self.outputs.len()
    }
}
