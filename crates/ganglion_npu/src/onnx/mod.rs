//! The ONNX Runtime back end.
//!
//! A loaded block is a session for each batch size, with the weights as constants. A streamed block
//! goes cluster by cluster through sessions that have no weights, so that a model needs only a few
//! of them, and the weights in flight are never more than one cluster's.
//!
//! Only the CPU provider supports dynamic batch sizes. One session serves all three sizes there,
//! with a third of the memory.

mod batch;
mod library;
mod memory;
mod network;
mod proto;
mod rows;
mod weights;

use std::collections::HashMap;

use half::f16;
use ort::session::Session;

use self::{
    batch::{Part, batches},
    library::Library,
    memory::{pages, release_heap},
    network::{Matrix, Network},
    proto::Model,
};
use crate::{BATCH_SIZES, Block, DenseBackend, Error, Graph, Job, Options, Provider};

/// How many sessions for streamed clusters are kept: every batch size, for three sizes of cluster.
const STREAMED_SESSIONS: usize = 3 * BATCH_SIZES.len();

pub struct Onnx {
    name: String,
    /// The provider that graphs are built for.
    graphs_of: Provider,
    loaded: HashMap<Graph, Loaded>,
    /// The number of blocks that have ever been loaded.
    loads: u64,
    /// Sessions for streamed clusters, keyed by network and batch size, least recently used first.
    streamed: Vec<((Network, Option<usize>), Session)>,
    library: Library,
}

struct Loaded {
    network: Network,
    /// Without the padding.
    neurons: usize,
    /// One for each batch size, or one for all.
    sessions: Vec<Session>,
}

impl Onnx {
    pub fn open(options: &Options) -> Result<Self, Error> {
        Ok(Self {
            name: format!("ONNX Runtime ({})", options.provider),
            graphs_of: options.graphs_of.unwrap_or(options.provider),
            loaded: HashMap::new(),
            loads: 0,
            streamed: Vec::new(),
            library: Library::open(options)?,
        })
    }

    /// The static row count of the graph for a batch size, or `None` if the graph is dynamic.
    fn graph_rows(&self, size: usize) -> Option<usize> {
        (self.graphs_of != Provider::Cpu).then_some(size)
    }

    fn compile(&self, network: &Network, block: Block) -> Result<Vec<Session>, Error> {
        let mut model = weights::constants(network, block)?;
        let mut graphs = BATCH_SIZES.map(|size| self.graph_rows(size)).to_vec();
        graphs.dedup();
        let session = |rows| {
            let session = self.library.session(model.with(network.operators(rows)));
            release_heap();
            session
        };
        graphs.into_iter().map(session).collect()
    }

    fn streamed_session(&mut self, network: Network, size: usize) -> Result<&mut Session, Error> {
        let rows = self.graph_rows(size);
        let key = (network, rows);
        let entry = match self.streamed.iter().position(|(kept, _)| *kept == key) {
            Some(index) => self.streamed.remove(index),
            None => {
                if self.streamed.len() == STREAMED_SESSIONS {
                    self.streamed.remove(0);
                }
                let session = self.library.session(Model::new(&[])?.with(network.operators(rows)));
                release_heap();
                (key, session?)
            }
        };
        Ok(&mut self.streamed.push_mut(entry).1)
    }

    /// Adds the outputs of a block of one cluster, whose neurons start at `first` in the job's.
    fn stream(&mut self, cluster: Block, first: usize, job: &mut Job) -> Result<(), Error> {
        let network = Network::streamed(self.graphs_of, cluster);
        let part = Part { network: &network, neurons: first..first + cluster.shape().neurons() };
        let live = part.live_rows(job);
        if live.is_empty() {
            return Ok(());
        }
        let each = network.hidden * network.neurons * size_of::<f16>();
        let mut halves = pages(Matrix::ALL.len() * each)?;
        for (matrix, out) in Matrix::ALL.into_iter().zip(halves.chunks_exact_mut(each)) {
            weights::write_halves(&network, cluster, matrix, out);
        }
        let weights: Vec<&[f16]> = halves.chunks_exact(each).map(bytemuck::cast_slice).collect();
        batches(&live).try_for_each(|(index, rows)| {
            let size = BATCH_SIZES[index];
            part.add(self.streamed_session(network, size)?, (size, rows), &weights, job)
        })
    }
}

impl DenseBackend for Onnx {
    fn name(&self) -> &str {
        &self.name
    }

    fn batch_sizes(&self) -> &[usize] {
        &BATCH_SIZES
    }

    fn load(&mut self, block: Block) -> Result<Graph, Error> {
        rows::check(block)?;
        let network = Network::resident(self.graphs_of, block);
        let sessions = self.compile(&network, block).inspect_err(|_| release_heap())?;
        self.loads += 1;
        let graph = Graph(self.loads);
        self.loaded.insert(graph, Loaded { network, neurons: block.shape().neurons(), sessions });
        Ok(graph)
    }

    fn unload(&mut self, graph: Graph) {
        self.loaded.remove(&graph);
        release_heap();
    }

    fn run(&mut self, graph: Graph, mut job: Job) -> Result<(), Error> {
        let Loaded { network, neurons, sessions } = (self.loaded.get_mut(&graph))
            .ok_or_else(|| Error::Invalid(format!("{graph:?}, which is not loaded")))?;
        batch::begin(&mut job, network.hidden, *neurons)?;
        let part = Part { network, neurons: 0..*neurons };
        batches(&part.live_rows(&job)).try_for_each(|(index, rows)| {
            let session = index % sessions.len();
            part.add(&mut sessions[session], (BATCH_SIZES[index], rows), &[], &mut job)
        })
    }

    fn run_streamed(&mut self, block: Block, mut job: Job) -> Result<(), Error> {
        rows::check(block)?;
        batch::begin(&mut job, block.hidden, block.shape().neurons())?;
        let mut first = 0;
        for clusters in block.clusters.chunks(1) {
            self.stream(Block { clusters, ..block }, first, &mut job)?;
            first += clusters[0].0.neurons;
        }
        Ok(())
    }
}

impl Drop for Onnx {
    fn drop(&mut self) {
        self.loaded.clear();
        self.streamed.clear();
        release_heap();
    }
}
