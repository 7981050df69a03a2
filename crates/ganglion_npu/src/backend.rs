//! What the runtime asks of an accelerator.

use crate::{Block, Error};

/// Computes feed-forward blocks, one job at a time, on the calling thread.
///
/// After an error a job's outputs mean nothing, but the back end can still be used or dropped.
pub trait DenseBackend: Send {
    /// What to call it in a trace or a message.
    fn name(&self) -> &str;

    /// The rows of its static graphs, in ascending order. A job is padded or cut to them.
    fn batch_sizes(&self) -> &[usize];

    /// Copies a block's weights into a graph, as constants.
    ///
    /// # Errors
    ///
    /// If the block is malformed, or the accelerator cannot take it.
    fn load(&mut self, block: Block) -> Result<Graph, Error>;

    /// Gives a graph's memory back to the system. A graph that is not loaded is ignored.
    fn unload(&mut self, graph: Graph);

    /// Computes a job with a loaded block.
    ///
    /// # Errors
    ///
    /// If the job does not fit the block, the accelerator fails, or an output is not finite.
    fn run(&mut self, graph: Graph, job: Job) -> Result<(), Error>;

    /// Computes a job with a block whose weights go in as inputs, and are not kept.
    ///
    /// # Errors
    ///
    /// As [`load`](Self::load) and [`run`](Self::run).
    fn run_streamed(&mut self, block: Block, job: Job) -> Result<(), Error>;
}

/// Names a loaded block, to the back end that loaded it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Graph(pub u64);

/// Rows to put through a block: `outputs[r] = down · (act(gate · x[r], up · x[r]) * scales[r])`.
#[derive(Debug)]
pub struct Job<'a> {
    /// The number of rows.
    pub rows: usize,
    /// `[rows][hidden]`.
    pub inputs: &'a [f32],
    /// `[rows][the block's neurons]`: the routing weight times the predictor's mask, and 0 where a
    /// row is not routed to a neuron's expert.
    pub scales: &'a [f32],
    /// `[rows][hidden]`, which are overwritten.
    pub outputs: &'a mut [f32],
}
