//! A layer's work for the accelerator, with a copy of all that it needs.
//!
//! It is moved to the driver's thread whole, so that thread borrows nothing from the world.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use ganglion_model::Activation;
use ganglion_npu::{Block, DenseBackend, Error, Graph, Job};
use ganglion_plan::{JOB_ROWS, Widths, job_floats};
use ganglion_trace::{Recorder, queue_span};

use crate::{
    compute::{Allocator, Buffer},
    executor::spin_lock,
    queues::Work,
};

/// The tasks that have yet to start. They are shared, so that their leases can be ended if one hangs.
pub(super) type Tasks = Arc<Mutex<Vec<Task>>>;

#[derive(Default)]
pub(super) struct Submission {
    /// The rows and the neurons that its buffers have room for.
    pub room: (usize, usize),
    pub layer: usize,
    pub activation: Option<Activation>,
    pub tasks: Tasks,
    pub payload: Payload,
    /// What the resident tasks took, and the streamed ones.
    pub times: [Duration; 2],
    job: JobBuffers,
}

/// One graph's work.
pub(super) struct Task {
    pub weights: TaskWeights,
    /// The number of neurons in the graph.
    pub neurons: usize,
    /// Its part of [`Payload::parts`].
    pub parts: Range<usize>,
}

pub(super) enum TaskWeights {
    Resident(Graph),
    Streamed(Work),
}

/// A cluster that is needed. The rest of a graph's neurons are scaled to nothing.
pub(super) struct Part {
    /// Where it starts among the graph's neurons.
    pub column: usize,
    /// Its neurons, counted within its expert.
    pub neurons: Range<usize>,
    /// Its expert's part of [`Payload::route_rows`].
    pub routes: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Payload {
    pub rows: usize,
    pub hidden: usize,
    /// `[rows][hidden]`
    pub inputs: Buffer<f32>,
    /// `[rows][hidden]`: the sum over all the tasks.
    pub outputs: Buffer<f32>,
    pub(super) parts: Vec<Part>,
    /// As in [`Routes`](crate::step::Routes).
    pub route_rows: Vec<u32>,
    pub route_weights: Vec<f32>,
    /// `[routes][words]`: the predicted neurons. It is empty if all are.
    pub masks: Vec<u64>,
}

/// One job's rows, gathered.
#[derive(Default)]
struct JobBuffers {
    rows: Vec<u32>,
    inputs: Buffer<f32>,
    scales: Buffer<f32>,
    outputs: Buffer<f32>,
}

impl Submission {
    /// A submission for steps of up to `rows`, and graphs of up to `neurons`.
    pub fn declare(
        alloc: &mut Allocator,
        widths: &Widths,
        (rows, neurons): (usize, usize),
    ) -> Self {
        let [inputs, scales, outputs] =
            job_floats(widths.hidden, neurons).map(|len| alloc.buffer(len));
        let job = JobBuffers { rows: alloc.list(JOB_ROWS), inputs, scales, outputs };
        Self {
            room: (rows, neurons),
            payload: Payload::declare(alloc, widths, rows),
            job,
            ..Self::default()
        }
    }

    /// Adds a graph of this many `neurons`, of which these `parts` are needed.
    pub fn add(&mut self, weights: TaskWeights, neurons: usize, parts: impl Iterator<Item = Part>) {
        let first = self.payload.parts.len();
        self.payload.parts.extend(parts);
        spin_lock(&self.tasks).push(Task {
            weights,
            neurons,
            parts: first..self.payload.parts.len(),
        });
    }

    /// Runs every task. Each lease ends with its task.
    pub fn compute(
        &mut self,
        backend: &mut dyn DenseBackend,
        recorder: &Recorder,
    ) -> Result<(), Error> {
        let Self { layer, activation, tasks, payload, times, job, .. } = self;
        let (hidden, activation) = (payload.hidden, activation.expect("the layer was described"));
        payload.outputs.rows_mut(payload.rows, hidden).fill(0.0);
        // Streamed tasks are last in the list, so they are popped first: reads may be waiting for their slots.
        for task in std::iter::from_fn(|| spin_lock(tasks).pop()) {
            let (started, neurons) = (Instant::now(), task.neurons);
            match &task.weights {
                &TaskWeights::Resident(graph) => {
                    let _span =
                        queue_span!(recorder, "npu", "resident", layer = *layer, neurons = neurons);
                    job.compute(payload, &task, |job| backend.run(graph, job))?;
                    times[0] += started.elapsed();
                }
                TaskWeights::Streamed(Work { weights, shape, read }) => {
                    let _span =
                        queue_span!(recorder, "npu", "streamed", layer = *layer, neurons = neurons)
                            .follows(*read);
                    let block = Block { activation, hidden, clusters: &[(*shape, weights)] };
                    job.compute(payload, &task, |job| backend.run_streamed(block, job))?;
                    times[1] += started.elapsed();
                }
            }
        }
        Ok(())
    }
}

impl Payload {
    pub fn declare(alloc: &mut Allocator, widths: &Widths, rows: usize) -> Self {
        Self {
            inputs: alloc.buffer(rows * widths.hidden),
            outputs: alloc.buffer(rows * widths.hidden),
            route_rows: alloc.list(rows * widths.active),
            route_weights: alloc.list(rows * widths.active),
            masks: alloc.list(rows * widths.masks),
            ..Self::default()
        }
    }

    /// The route by which `row` goes through `part`, if it does.
    fn route(&self, part: &Part, row: u32) -> Option<usize> {
        let found = self.route_rows[part.routes.clone()].binary_search(&row);
        found.ok().map(|index| part.routes.start + index)
    }

    /// Writes what each of a task's neurons counts for in `row`.
    fn scale(&self, task: &Task, row: u32, scales: &mut [f32]) {
        let words = self.masks.len() / self.route_rows.len();
        scales.fill(0.0);
        for part in &self.parts[task.parts.clone()] {
            let Some(route) = self.route(part, row) else { continue };
            let (mask, weight) = (&self.masks[route * words..], self.route_weights[route]);
            for (neuron, scale) in part.neurons.clone().zip(&mut scales[part.column..]) {
                let is_predicted = words == 0 || mask[neuron / 64] >> (neuron % 64) & 1 == 1;
                *scale = if is_predicted { weight } else { 0.0 };
            }
        }
    }
}

impl JobBuffers {
    /// Takes the rows that are routed to any part of `task` through `run`, a job at a time.
    fn compute(
        &mut self,
        payload: &mut Payload,
        task: &Task,
        mut run: impl FnMut(Job) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (hidden, mut rest) = (payload.hidden, 0..payload.rows as u32);
        loop {
            let parts = &payload.parts[task.parts.clone()];
            let is_routed =
                |&row: &u32| parts.iter().any(|part| payload.route(part, row).is_some());
            self.rows.clear();
            self.rows.extend(rest.by_ref().filter(is_routed).take(JOB_ROWS));
            let rows @ 1.. = self.rows.len() else { return Ok(()) };

            let inputs = self.inputs.rows_mut(rows, hidden);
            let scales = self.scales.rows_mut(rows, task.neurons);
            let each = inputs.chunks_mut(hidden).zip(scales.chunks_mut(task.neurons));
            for (&row, (input, scales)) in self.rows.iter().zip(each) {
                input.copy_from_slice(payload.inputs.row(row as usize, hidden));
                payload.scale(task, row, scales);
            }
            let outputs = self.outputs.rows_mut(rows, hidden);
            run(Job { rows, inputs, scales, outputs })?;

            let sums = payload.outputs.rows_mut(payload.rows, hidden);
            for (&row, output) in self.rows.iter().zip(outputs.chunks(hidden)) {
                let sums = &mut sums[row as usize * hidden..];
                sums.iter_mut().zip(output).for_each(|(sum, term)| *sum += term);
            }
        }
    }
}
