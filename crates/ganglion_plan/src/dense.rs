//! An accelerator's share of a budget.
//!
//! An accelerator needs memory for its library, and for the sessions that hold some of each layer's
//! clusters as constants. A layer's resident clusters are split into a few blocks, and work moves
//! between the accelerator and the CPU a block at a time.

use std::iter;

use ganglion_flash::{ALIGN, slot_bytes};
use ganglion_model::{Cluster, Manifest};
use ganglion_npu::{BATCH_SIZES, Provider, Shape};

use crate::Bytes;

/// The maximum number of blocks per layer. Each costs a launch, and a session for every batch size.
const MAX_BLOCKS: usize = 4;
/// The maximum number of rows in one accelerator job.
pub const JOB_ROWS: usize = BATCH_SIZES[BATCH_SIZES.len() - 1];
/// The stack of the thread that drives the accelerator, and the lists of its work.
const DRIVER_BYTES: usize = 1 << 20;

/// The lengths of a job's inputs, scales and outputs, for graphs of up to this many `neurons`.
pub fn job_floats(hidden: usize, neurons: usize) -> [usize; 3] {
    [hidden, neurons, hidden].map(|width| JOB_ROWS * width)
}

/// The memory reserved for a GPU driver: an upper bound on what was measured for Mesa's software driver.
const GPU_DRIVER_BYTES: usize = 256 << 20;
/// The maximum that a GPU can use besides weights and KV caches, and the minimum worth opening one for.
const GPU_SCRATCH_BYTES: usize = 512 << 20;
const MIN_GPU_BYTES: usize = 8 << 20;

/// A kind of accelerator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DenseDevice {
    /// ONNX Runtime, with the provider to try first.
    Onnx(Provider),
    /// A GPU, through wgpu.
    Gpu,
}

impl DenseDevice {
    /// The memory that its library or driver takes, which is never released once it has been loaded.
    fn library_bytes(self) -> usize {
        match self {
            Self::Onnx(provider) => provider.library_bytes() as usize,
            Self::Gpu => GPU_DRIVER_BYTES,
        }
    }
}

/// An accelerator that a [`Workload`](crate::Workload) asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DenseRequest {
    /// Its kind.
    pub device: DenseDevice,
    /// An upper limit on [`DensePlan::sessions`] or, for a discrete GPU, on the card's own memory that
    /// is used. `None` means half of the budget's spare memory.
    pub sessions: Option<Bytes>,
    /// Whether its library has been loaded, and so must fit in any budget from now on.
    pub is_open: bool,
}

impl DenseRequest {
    /// Requests a `device`, with the default share of the budget.
    pub fn new(device: DenseDevice) -> Self {
        Self { device, sessions: None, is_open: false }
    }

    /// The bytes that it adds to the minimum budget.
    pub(crate) fn least_bytes(self) -> usize {
        if self.is_open { self.device.library_bytes() } else { 0 }
    }

    /// Gives the accelerator part of the `spare` bytes above the minimum budget. `whole` is the size of
    /// the model with its KV caches.
    pub(crate) fn plan(
        self,
        (footprint, whole): (&DenseFootprint, usize),
        spare: usize,
    ) -> DensePlan {
        let (device, library) = (self.device, self.device.library_bytes());
        let room = (spare + self.least_bytes()).saturating_sub(library);
        // If the budget changes during a reply, the KV cache must keep its room, whatever was requested.
        let most = if self.is_open { room / 2 } else { room };
        let asked = self.sessions.map(Bytes::to_usize);
        let sessions = match device {
            DenseDevice::Onnx(provider) => {
                footprint.fit(provider, asked.map_or(room / 2, |it| it.min(most))).bytes
            }
            // A request that exceeds the budget can only refer to a discrete card's own memory.
            DenseDevice::Gpu => match asked.filter(|&it| it <= most).unwrap_or(room / 2) {
                ..MIN_GPU_BYTES => 0,
                bytes => bytes.min(whole.saturating_add(GPU_SCRATCH_BYTES)),
            },
        };
        let library = if sessions > 0 { library } else { self.least_bytes() };
        DensePlan { device, library, sessions, allowance: sessions, asked: self.sessions }
    }
}

/// What a [`Plan`](crate::Plan) sets aside for an accelerator, outside its pool, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DensePlan {
    /// Its kind.
    pub device: DenseDevice,
    /// For the library, which stays once it has been loaded.
    pub library: usize,
    /// For its copies of weights, and the scratch of loading and running them. It is zero if the
    /// budget has no room for any.
    pub sessions: usize,
    /// The value of `sessions` before [`Plan::settle_dense`](crate::Plan::settle_dense) set the actual use.
    pub allowance: usize,
    /// The limit that was requested, in [`DenseRequest::sessions`].
    pub asked: Option<Bytes>,
}

/// The model dimensions that determine how many clusters an accelerator can hold.
#[derive(Clone, Debug)]
pub struct DenseFootprint {
    hidden: usize,
    /// Each layer's largest cluster, and how many clusters it has.
    layers: Vec<(Option<Cluster>, usize)>,
}

/// The clusters that an accelerator can keep resident within a memory allowance.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Residents {
    /// For each layer, how many clusters each of its blocks has.
    pub blocks: Vec<Vec<usize>>,
    /// The maximum number of neurons in one job, resident or streamed.
    pub neurons: usize,
    /// Their peak memory in bytes, scratch included.
    pub bytes: usize,
}

impl DenseFootprint {
    /// The footprint of a model, converted or not.
    pub fn of(Manifest { architecture, layout, .. }: &Manifest) -> Self {
        let layers = layout.layers.iter().map(|layer| {
            (layer.clusters.iter().max_by_key(|it| it.neurons).copied(), layer.clusters.len())
        });
        Self { hidden: architecture.hidden, layers: layers.collect() }
    }

    /// As many clusters as `provider` can hold in `bytes`, with the same share of every layer.
    pub fn fit(&self, provider: Provider, bytes: usize) -> Residents {
        let (mut good, mut bad) = (0, self.clusters() + 1);
        while good + 1 < bad {
            let middle = good.midpoint(bad);
            let fits = self.holding(provider, middle).bytes <= bytes;
            *(if fits { &mut good } else { &mut bad }) = middle;
        }
        if good == 0 { Residents::default() } else { self.holding(provider, good) }
    }

    fn clusters(&self) -> usize {
        self.layers.iter().map(|&(_, clusters)| clusters).sum()
    }

    fn holding(&self, provider: Provider, count: usize) -> Residents {
        let (mut residents, mut passing, mut before) = (Residents::default(), 0, 0);
        let all = self.clusters();
        for (cluster, clusters) in &self.layers {
            let own = (before + clusters) * count / all - before * count / all;
            let parts = own.min(MAX_BLOCKS);
            let blocks: Vec<_> = (0..parts).map(|part| (own + part) / parts).collect();
            before += clusters;
            if let Some(cluster) = cluster {
                let shape = |len| Shape::new(self.hidden, iter::repeat_n(cluster, len));
                // Clusters are streamed one at a time, and a block is read whole to be loaded.
                passing = passing.max(provider.costs(shape(1)).passing() as usize);
                for &len in &blocks {
                    let costs = provider.costs(shape(len));
                    let read = len * slot_bytes(cluster.extent.len as usize + ALIGN);
                    passing = passing.max(costs.passing() as usize + read);
                    residents.bytes += costs.resident as usize;
                }
                let widest = blocks.last().copied().unwrap_or(1);
                residents.neurons = residents.neurons.max(shape(widest).neurons());
            }
            residents.blocks.push(blocks);
        }
        let job =
            job_floats(self.hidden, residents.neurons).iter().sum::<usize>() * size_of::<f32>();
        residents.bytes += passing + job + DRIVER_BYTES;
        residents
    }
}
