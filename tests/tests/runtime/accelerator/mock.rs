//! A dense back end in plain f32, for packs of f32, which can be made to fail.

use std::{
    collections::HashMap,
    panic,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use ganglion_kernels::{Format, PANEL_ROWS, from_bundle_row, panel_row};
use ganglion_model::{Activation, BundleRow, Cluster};
use ganglion_npu::{Block, DenseBackend, Error, Graph, Job};

#[derive(Clone, Copy, Debug)]
pub enum Failure {
    Error,
    Panic,
    NotFinite,
    Hang,
}

/// What a test can see of a mock.
#[derive(Default)]
pub struct Tally {
    /// How many neurons its graphs hold now.
    pub neurons: AtomicUsize,
    /// How many times it has been asked to load or to run.
    pub calls: AtomicUsize,
    /// How many of those streamed their weights.
    pub streamed: AtomicUsize,
}

pub struct Mock {
    tally: Arc<Tally>,
    /// How it fails, and from which call on.
    failure: Option<(Failure, usize)>,
    graphs: HashMap<Graph, Network>,
}

impl Mock {
    pub fn new(tally: &Arc<Tally>, failure: Option<(Failure, usize)>) -> Self {
        Self { tally: Arc::clone(tally), failure, graphs: HashMap::new() }
    }

    /// Counts a call, and returns what its outputs are to be multiplied by.
    fn call(&self) -> Result<f32, Error> {
        let call = self.tally.calls.fetch_add(1, SeqCst);
        match self.failure.filter(|&(_, from)| call >= from) {
            None => Ok(1.0),
            Some((Failure::NotFinite, _)) => Ok(f32::NAN),
            Some((Failure::Error, _)) => Err(Error::Failed("it overheated".into())),
            Some((Failure::Hang, _)) => loop {
                std::thread::park();
            },
            Some((Failure::Panic, _)) => panic::resume_unwind(Box::new("it caught fire")),
        }
    }
}

impl DenseBackend for Mock {
    fn name(&self) -> &str {
        "a mock"
    }

    fn batch_sizes(&self) -> &[usize] {
        &[1]
    }

    fn load(&mut self, block: Block) -> Result<Graph, Error> {
        let graph = Graph(self.tally.calls.load(SeqCst) as u64);
        self.call()?;
        self.tally.neurons.fetch_add(block.shape().neurons(), SeqCst);
        self.graphs.insert(graph, Network::new(block));
        Ok(graph)
    }

    fn unload(&mut self, graph: Graph) {
        let network = self.graphs.remove(&graph).expect("the graph is loaded");
        self.tally.neurons.fetch_sub(network.neurons.len(), SeqCst);
    }

    fn run(&mut self, graph: Graph, job: Job) -> Result<(), Error> {
        self.call().map(|factor| self.graphs[&graph].run(job, factor))
    }

    fn run_streamed(&mut self, block: Block, job: Job) -> Result<(), Error> {
        self.tally.streamed.fetch_add(1, SeqCst);
        self.call().map(|factor| Network::new(block).run(job, factor))
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.tally.neurons.store(0, SeqCst);
    }
}

struct Network {
    activation: Activation,
    hidden: usize,
    /// Each one's gate, up and down weights.
    neurons: Vec<[Vec<f32>; 3]>,
}

impl Network {
    fn new(Block { activation, hidden, clusters }: Block) -> Self {
        let neurons = clusters.iter().flat_map(|(cluster, bytes)| {
            let [gate, up, down] = [0, 1, 2].map(|matrix| rows(cluster, bytes, matrix));
            (0..cluster.neurons).map(move |neuron| {
                let down = match cluster.bundle() {
                    Some(_) => down[neuron].clone(),
                    None => down.iter().map(|row| row[neuron]).collect(),
                };
                [gate[neuron].clone(), up[neuron].clone(), down]
            })
        });
        Self { activation, hidden, neurons: neurons.collect() }
    }

    fn run(&self, Job { rows, inputs, scales, outputs }: Job, factor: f32) {
        let (hidden, neurons) = (self.hidden, self.neurons.len());
        let sizes = [inputs.len(), scales.len(), outputs.len()];
        assert_eq!(sizes, [hidden, neurons, hidden].map(|width| rows * width));
        outputs.fill(0.0);
        let rows = inputs.chunks(hidden).zip(scales.chunks(neurons));
        for ((input, scales), output) in rows.zip(outputs.chunks_mut(hidden)) {
            let dot = |weights: &[f32]| weights.iter().zip(input).map(|(w, x)| w * x).sum();
            for ([gate, up, down], scale) in self.neurons.iter().zip(scales) {
                let value = self.activation.of_gate(dot(gate)) * self.activation.of_up(dot(up));
                let value = value * scale * factor;
                output.iter_mut().zip(down).for_each(|(sum, weight)| *sum += value * weight);
            }
        }
    }
}

/// The rows of a cluster's gate, up or down matrix.
fn rows(cluster: &Cluster, bytes: &[u8], matrix: usize) -> Vec<Vec<f32>> {
    let (tensor, format) = ([cluster.gate, cluster.up, cluster.down][matrix], Format::F32);
    assert_eq!(tensor.format, format);
    let row = |row: usize| {
        let mut out = vec![0; format.row_bytes(tensor.cols)];
        if let Some(bundle) = cluster.bundle() {
            let own = &bytes[row * bundle.bytes()..][bundle.range(BundleRow::ALL[matrix])];
            from_bundle_row(format, &own[..format.bundle_row_bytes(tensor.cols)], &mut out);
        } else {
            let size = format.panel_bytes(tensor.cols);
            let panel = &bytes[tensor.range()][row / PANEL_ROWS * size..][..size];
            panel_row(format, panel, row % PANEL_ROWS, &mut out);
        }
        out.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
    };
    (0..tensor.rows).map(row).collect()
}
