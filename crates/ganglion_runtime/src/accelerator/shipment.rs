//! A layer's work for the accelerator, with a copy of all that it needs.
//!
//! It changes hands whole, so the driver's thread borrows nothing from the world.

use std::{
    io,
    ops::Range,
    time::{Duration, Instant},
};

use ganglion_flash::Lease;
use ganglion_model::{Activation, Cluster};
use ganglion_npu::{Block, DenseBackend, Error, Graph, Job};
use ganglion_plan::{JOB_ROWS, Widths};
use ganglion_trace::{ReadId, Recorder, queue_span};

use crate::world::Buffer;

#[derive(Default)]
pub(super) struct Shipment {
    /// The rows and the neurons that its buffers have room for.
    pub room: (usize, usize),
    pub layer: usize,
    pub activation: Option<Activation>,
    pub tasks: Vec<Task>,
    pub cargo: Cargo,
    /// What the resident tasks took, and the streamed ones.
    pub times: [Duration; 2],
    job: JobBuffers,
}

/// One graph's work.
pub(super) struct Task {
    pub weights: TaskWeights,
    /// The number of neurons in the graph.
    pub neurons: usize,
    /// Its part of [`Cargo::parts`].
    pub parts: Range<usize>,
}

pub(super) enum TaskWeights {
    Resident(Graph),
    /// With the read that brought them.
    Streamed(Cluster, Lease, ReadId),
}

/// A cluster that is needed. The rest of a graph's neurons are scaled to nothing.
pub(super) struct Part {
    /// Where it starts among the graph's neurons.
    pub column: usize,
    /// Its neurons, counted within its expert.
    pub neurons: Range<usize>,
    /// Its expert's part of [`Cargo::route_rows`].
    pub routes: Range<usize>,
}

#[derive(Default)]
pub(super) struct Cargo {
    pub rows: usize,
    pub hidden: usize,
    /// `[rows][hidden]`
    pub inputs: Buffer<f32>,
    /// `[rows][hidden]`: the sum over all the tasks.
    pub outputs: Buffer<f32>,
    pub parts: Vec<Part>,
    /// As in [`Routes`](crate::world::Routes).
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

impl Shipment {
    /// A shipment for steps of up to `rows`, and graphs of up to `neurons`.
    pub fn new(widths: &Widths, (rows, neurons): (usize, usize)) -> io::Result<Self> {
        let cargo = Cargo {
            inputs: Buffer::new(rows * widths.hidden)?,
            outputs: Buffer::new(rows * widths.hidden)?,
            route_rows: Vec::with_capacity(rows * widths.experts),
            route_weights: Vec::with_capacity(rows * widths.experts),
            masks: Vec::with_capacity(rows * widths.masks),
            ..Cargo::default()
        };
        let job = JobBuffers {
            rows: Vec::with_capacity(JOB_ROWS),
            inputs: Buffer::new(JOB_ROWS * widths.hidden)?,
            scales: Buffer::new(JOB_ROWS * neurons)?,
            outputs: Buffer::new(JOB_ROWS * widths.hidden)?,
        };
        Ok(Self { room: (rows, neurons), cargo, job, ..Self::default() })
    }

    /// Adds a graph of this many `neurons`, of which these `parts` are needed.
    pub fn add(&mut self, weights: TaskWeights, neurons: usize, parts: impl Iterator<Item = Part>) {
        let first = self.cargo.parts.len();
        self.cargo.parts.extend(parts);
        self.tasks.push(Task { weights, neurons, parts: first..self.cargo.parts.len() });
    }

    /// Runs every task. Each lease ends with its task, or with the first failure.
    pub fn compute(
        &mut self,
        backend: &mut dyn DenseBackend,
        recorder: &Recorder,
    ) -> Result<(), Error> {
        let Self { layer, activation, tasks, cargo, times, job, .. } = self;
        let (hidden, activation) = (cargo.hidden, activation.expect("the layer was described"));
        cargo.outputs.rows_mut(cargo.rows, hidden).fill(0.0);
        // The streamed ones come last and so go first, since reads may be waiting for their slots.
        for task in tasks.drain(..).rev() {
            let (started, neurons) = (Instant::now(), task.neurons);
            match &task.weights {
                &TaskWeights::Resident(graph) => {
                    let _span =
                        queue_span!(recorder, "npu", "resident", layer = *layer, neurons = neurons);
                    job.compute(cargo, &task, |job| backend.run(graph, job))?;
                    times[0] += started.elapsed();
                }
                TaskWeights::Streamed(cluster, bytes, read) => {
                    let _span =
                        queue_span!(recorder, "npu", "streamed", layer = *layer, neurons = neurons)
                            .follows(*read);
                    let block = Block { activation, hidden, clusters: &[(*cluster, bytes)] };
                    job.compute(cargo, &task, |job| backend.run_streamed(block, job))?;
                    times[1] += started.elapsed();
                }
            }
        }
        Ok(())
    }
}

impl Cargo {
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
        cargo: &mut Cargo,
        task: &Task,
        mut run: impl FnMut(Job) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (hidden, mut rest) = (cargo.hidden, 0..cargo.rows as u32);
        loop {
            let parts = &cargo.parts[task.parts.clone()];
            let is_routed = |&row: &u32| parts.iter().any(|part| cargo.route(part, row).is_some());
            self.rows.clear();
            self.rows.extend(rest.by_ref().filter(is_routed).take(JOB_ROWS));
            let rows @ 1.. = self.rows.len() else { return Ok(()) };

            let inputs = self.inputs.rows_mut(rows, hidden);
            let scales = self.scales.rows_mut(rows, task.neurons);
            let each = inputs.chunks_mut(hidden).zip(scales.chunks_mut(task.neurons));
            for (&row, (input, scales)) in self.rows.iter().zip(each) {
                input.copy_from_slice(cargo.inputs.row(row as usize, hidden));
                cargo.scale(task, row, scales);
            }
            let outputs = self.outputs.rows_mut(rows, hidden);
            run(Job { rows, inputs, scales, outputs })?;

            let sums = cargo.outputs.rows_mut(cargo.rows, hidden);
            for (&row, output) in self.rows.iter().zip(outputs.chunks(hidden)) {
                let sums = &mut sums[row as usize * hidden..];
                sums.iter_mut().zip(output).for_each(|(sum, term)| *sum += term);
            }
        }
    }
}
