//! Benchmarks a back end, so that the planner can compare it with the CPU's kernels.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Block, DenseBackend, Error, Job};

/// A back end's speed. A job takes `launch + weights / rate`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// The fixed overhead of a job, in seconds.
    pub launch: f64,
    /// One for each of the back end's batch sizes, in order.
    pub batches: Vec<Rate>,
}

/// The speed at one batch size, in weights per second. Each weight counts once for the whole batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    /// The batch size.
    pub rows: usize,
    /// The rate for a loaded block.
    pub resident: f64,
    /// The rate for a streamed block, including the conversion of its weights.
    pub streamed: f64,
}

/// Times `block` at each batch size, both resident and streamed, spending about `each` on every
/// case.
///
/// [`Rates::launch`] is extrapolated to zero weights from the one-row times of the whole block and
/// of its first cluster. It is therefore zero for a block of one cluster.
///
/// # Errors
///
/// If the back end fails. The block is then not left loaded.
pub fn measure(
    backend: &mut dyn DenseBackend,
    block: Block,
    each: Duration,
) -> Result<Rates, Error> {
    let sizes = backend.batch_sizes().to_vec();
    let resident = time_resident(backend, block, &sizes, each)?;
    let weights = block.shape().weights() as f64;

    let mut launch = 0.0;
    if let ([_, _, ..], Some(&whole)) = (block.clusters, resident.first()) {
        let first = Block { clusters: &block.clusters[..1], ..block };
        let part = time_resident(backend, first, &sizes[..1], each)?[0];
        let share = first.shape().weights() as f64 / weights;
        launch = ((part - whole * share) / (1.0 - share)).clamp(0.0, part.min(whole));
    }

    // Noise can make the launch overhead seem to be the whole job, so the rate is capped.
    let rate = |seconds: f64| weights / (seconds - launch).max(seconds / 10.0);
    let mut batches = Vec::new();
    for (&rows, resident) in sizes.iter().zip(resident) {
        let streamed = time(block, rows, each, |job| backend.run_streamed(block, job))?;
        batches.push(Rate { rows, resident: rate(resident), streamed: rate(streamed) });
    }
    Ok(Rates { launch, batches })
}

fn time_resident(
    backend: &mut dyn DenseBackend,
    block: Block,
    sizes: &[usize],
    each: Duration,
) -> Result<Vec<f64>, Error> {
    let graph = backend.load(block)?;
    let times = sizes.iter().map(|&rows| time(block, rows, each, |job| backend.run(graph, job)));
    let times = times.collect();
    backend.unload(graph);
    times
}

/// The median seconds of a job, after a first run that may build a graph.
fn time(
    block: Block,
    rows: usize,
    each: Duration,
    mut run: impl FnMut(Job) -> Result<(), Error>,
) -> Result<f64, Error> {
    let inputs: Vec<f32> = (0..rows * block.hidden).map(|i| (i as f32).sin() / 8.0).collect();
    let scales = vec![1.0; rows * block.shape().neurons()];
    let mut outputs = vec![0.0; inputs.len()];
    let mut once = || {
        let start = Instant::now();
        run(Job { rows, inputs: &inputs, scales: &scales, outputs: &mut outputs })?;
        Ok(start.elapsed().max(Duration::from_nanos(1)))
    };
    once()?;
    let start = Instant::now();
    let mut times = vec![once()?];
    while start.elapsed() < each {
        times.push(once()?);
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64())
}
