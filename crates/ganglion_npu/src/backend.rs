//! The interface between the runtime and an NPU.

use crate::{Block, Error};

/// Computes feed-forward blocks, one job at a time, on the calling thread.
///
/// After an error the job's outputs are unspecified, but the back end can still be used or dropped.
pub trait DenseBackend: Send {
    /// The back end's name, for traces and messages.
    fn name(&self) -> &str;

    /// The batch sizes of its static graphs, in ascending order. Jobs are padded or split to fit.
    fn batch_sizes(&self) -> &[usize];

    /// Copies a block's weights into a graph, as constants.
    ///
    /// # Errors
    ///
    /// If the block is malformed, or the accelerator does not support it.
    fn load(&mut self, block: Block) -> Result<Graph, Error>;

    /// Frees a graph's memory. Does nothing if the graph is not loaded.
    fn unload(&mut self, graph: Graph);

    /// Computes a job with a loaded block.
    ///
    /// # Errors
    ///
    /// If the job does not fit the block, the accelerator fails, or an output is not finite.
    fn run(&mut self, graph: Graph, job: Job) -> Result<(), Error>;

    /// Computes a job with a block that is not loaded. Its weights are passed as inputs and are not
    /// kept.
    ///
    /// # Errors
    ///
    /// As [`load`](Self::load) and [`run`](Self::run).
    fn run_streamed(&mut self, block: Block, job: Job) -> Result<(), Error>;
}

/// A handle to a loaded block, valid only for the back end that loaded it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Graph(pub u64);

/// A batch of rows for a block to compute:
/// `outputs[r] = down · (act(gate · x[r], up · x[r]) * scales[r])`.
#[derive(Debug)]
pub struct Job<'a> {
    /// The number of rows.
    pub rows: usize,
    /// `[rows][hidden]`.
    pub inputs: &'a [f32],
    /// `[rows][the block's neurons]`: the routing weight times the predictor's mask, and 0 where a
    /// row is not routed to a neuron's expert.
    pub scales: &'a [f32],
    /// `[rows][hidden]`. The previous contents are overwritten.
    pub outputs: &'a mut [f32],
}
