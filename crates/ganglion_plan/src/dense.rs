//! An accelerator's share of a budget.
//!
//! It has its library, and sessions that hold some of each layer's clusters as constants. A layer's
//! resident clusters are cut into a few blocks, which are the steps in which work can move between
//! the accelerator and the CPU.

use std::iter;

use ganglion_flash::{ALIGN, slot_bytes};
use ganglion_model::{Cluster, Manifest};
use ganglion_npu::{BATCH_SIZES, Provider, Shape};

use crate::Bytes;

/// The most blocks in a layer. Each costs a launch, and a session for every batch size.
const MOST_BLOCKS: usize = 4;
/// The most rows in one job of an accelerator's.
pub const JOB_ROWS: usize = BATCH_SIZES[BATCH_SIZES.len() - 1];
/// The stack of the thread that drives the accelerator, and the lists of its work.
const DRIVER_BYTES: usize = 1 << 20;

/// The lengths of a job's inputs, scales and outputs, for graphs of up to this many `neurons`.
pub fn job_floats(hidden: usize, neurons: usize) -> [usize; 3] {
    [hidden, neurons, hidden].map(|width| JOB_ROWS * width)
}

/// What a GPU's driver takes, which bounds what was measured of Mesa's software one.
const GPU_DRIVER_BYTES: usize = 256 << 20;
/// What a GPU could use besides weights and KV caches, and the least that is worth opening one for.
const GPU_SCRATCH_BYTES: usize = 512 << 20;
const LEAST_GPU_BYTES: usize = 8 << 20;

/// A kind of accelerator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DenseDevice {
    /// ONNX Runtime, with the provider to try first.
    Onnx(Provider),
    /// A GPU, through wgpu.
    Gpu,
}

impl DenseDevice {
    /// What its library or its driver takes, for good once it has been loaded.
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
    /// The most that [`DensePlan::sessions`] may be, or that a card gives of its own memory. `None` is
    /// half of what the budget has to spare.
    pub sessions: Option<Bytes>,
    /// Whether its library has been loaded, and so must fit in any budget from now on.
    pub is_open: bool,
}

impl DenseRequest {
    /// Asks for a `device`, with the usual share of the budget.
    pub fn new(device: DenseDevice) -> Self {
        Self { device, sessions: None, is_open: false }
    }

    /// What it adds to the least budget.
    pub(crate) fn least_bytes(self) -> usize {
        if self.is_open { self.device.library_bytes() } else { 0 }
    }

    /// Gives it a part of the `spare` bytes that a budget has beyond its least. `whole` is the size of
    /// the model with its KV caches.
    pub(crate) fn plan(
        self,
        (footprint, whole): (&DenseFootprint, usize),
        spare: usize,
    ) -> DensePlan {
        let (device, library) = (self.device, self.device.library_bytes());
        let room = (spare + self.least_bytes()).saturating_sub(library);
        // A budget that changes under a reply must leave its KV cache room, whatever was asked for.
        let most = if self.is_open { room / 2 } else { room };
        let asked = self.sessions.map(Bytes::to_usize);
        let sessions = match device {
            DenseDevice::Onnx(provider) => {
                footprint.fit(provider, asked.map_or(room / 2, |it| it.min(most))).bytes
            }
            // More than there is room for can only be meant for a card's own memory.
            DenseDevice::Gpu => match asked.filter(|&it| it <= most).unwrap_or(room / 2) {
                ..LEAST_GPU_BYTES => 0,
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
    /// What that was before it was [settled](crate::Plan::settle_dense).
    pub allowance: usize,
    /// [`DenseRequest::sessions`].
    pub asked: Option<Bytes>,
}

/// What decides how many of a model's clusters an accelerator can hold.
#[derive(Clone, Debug)]
pub struct DenseFootprint {
    hidden: usize,
    /// Each layer's largest cluster, and how many clusters it has.
    layers: Vec<(Option<Cluster>, usize)>,
}

/// The clusters that fit in an allowance.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Residents {
    /// For each layer, how many clusters each of its blocks has.
    pub blocks: Vec<Vec<usize>>,
    /// The most neurons in a job, resident or streamed.
    pub neurons: usize,
    /// What they take at the peak, scratch included.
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
            let parts = own.min(MOST_BLOCKS);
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
