//! One step's work: rows of (sequence, position), prefill and decode mixed.

use std::{ops::Range, time::Instant};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_kernels::Matrix;
use ganglion_model::{Part, Tensor};
use ganglion_plan::Shape;
use ganglion_trace::recording::Row;

use super::{Fixed, LayerId, Model, ModelLayer, Rank, matrix};

#[derive(Resource)]
pub(crate) struct Batch {
    /// The model that all the rows go through.
    pub model: Entity,
    pub runs: Vec<Run>,
    pub rows: Vec<Row>,
    /// The rows that get logits.
    pub outputs: Vec<u32>,
    /// Whether every row is a reply's next token, or a guess after it.
    pub is_decode: bool,
    /// The size of the KV pages and the states that the rows have yet to be given.
    pub new_kv_bytes: usize,
    /// The first in rank of those that were left out for lack of memory.
    pub starved: Option<Rank>,
    /// Whether KV caches have been given up, and no step has been taken since.
    pub crowded: bool,
    pub started: Instant,
}

impl Batch {
    pub fn new(model: Entity) -> Self {
        Self {
            model,
            runs: Vec::new(),
            rows: Vec::new(),
            outputs: Vec::new(),
            is_decode: true,
            new_kv_bytes: 0,
            starved: None,
            crowded: false,
            started: Instant::now(),
        }
    }

    /// Empties the batch, for another step of `model`.
    pub fn restart(&mut self, model: Entity) {
        self.runs.clear();
        self.rows.clear();
        self.outputs.clear();
        (self.model, self.is_decode, self.started) = (model, true, Instant::now());
        (self.new_kv_bytes, self.starved) = (0, None);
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
}

impl Run {
    /// The position of the first row that gets logits.
    pub fn first_output(&self) -> usize {
        self.position + self.rows.len() - self.outputs.len()
    }
}

/// The layer that the [`Layer`](crate::Layer) schedule is being run for.
#[derive(Default, Resource)]
pub(crate) struct CurrentLayer(pub LayerId);

/// Where the step has got to: its batch, its model and its layer.
#[derive(SystemParam)]
pub(crate) struct Step<'w, 's> {
    pub batch: Res<'w, Batch>,
    current: Res<'w, CurrentLayer>,
    models: Query<'w, 's, &'static Model>,
    fixed: Query<'w, 's, &'static Fixed>,
}

impl Step<'_, '_> {
    pub fn model(&self) -> Result<&Model> {
        Ok(self.models.get(self.batch.model)?)
    }

    pub fn layer_id(&self) -> LayerId {
        self.current.0
    }

    pub fn layer(&self) -> Result<&ModelLayer> {
        Ok(self.model()?.layer(self.layer_id()))
    }

    /// A matrix of the fixed segment.
    pub fn matrix(&self, tensor: Tensor) -> Result<Matrix<'_>> {
        Ok(matrix(tensor, self.fixed()?))
    }

    /// One of the layer's matrices.
    pub fn weight(&self, part: Part) -> Result<Matrix<'_>> {
        let Some(tensor) = self.layer()?.tensor(part) else {
            return Err(format!("the layer has no {part:?}").into());
        };
        self.matrix(tensor)
    }

    /// The fixed segment.
    pub fn fixed(&self) -> Result<&[u8]> {
        Ok(self.fixed.get(self.model()?.fixed)?.0.bytes())
    }

    /// The rows whose output from `layer` is used. Once no later layer remembers them, only logits are.
    pub fn live_rows(&self, layer: LayerId) -> Result<impl Iterator<Item = u32>> {
        let mut later = self.model()?.layers.iter().skip(layer.0 + 1);
        let last = later.all(|it| it.attention().is_some_and(|it| it.cached_heads() == 0));
        let (all, outputs) =
            if last { (0, &self.batch.outputs[..]) } else { (self.batch.rows() as u32, &[][..]) };
        Ok((0..all).chain(outputs.iter().copied()))
    }
}

/// Starts a span for a [`Step`]'s layer and rows.
macro_rules! layer_span {
    ($compute:expr, $name:literal, $step:expr) => {
        ganglion_trace::span!(
            $compute.recorder,
            $name,
            layer = $step.layer_id().0,
            rows = $step.batch.rows(),
        )
    };
}
pub(crate) use layer_span;
