//! The back end on a GPU, through wgpu. Its shaders read a cluster's panels as a pack has them.

mod device;
mod job;
mod pipelines;
mod shaders;

use std::collections::HashMap;

use device::Device;
use ganglion_model::{Cluster, ClusterLayout};
use job::{ROWS, Scratch};
use pipelines::{Pipelines, bind};
use wgpu::{BindGroup, BufferUsages};

use crate::{Block, DenseBackend, Error, Graph, Job};

pub struct Gpu {
    device: Device,
    pipelines: Pipelines,
    loaded: HashMap<Graph, Loaded>,
    loads: u64,
    scratch: Option<Scratch>,
}

/// A block on the device. Each cluster has a buffer, which keeps them far below any limit on a binding.
struct Loaded {
    hidden: usize,
    neurons: usize,
    activation: (u32, f32),
    clusters: Vec<(Cluster, BindGroup)>,
}

impl Gpu {
    pub fn open(forced: bool) -> Result<Self, Error> {
        let device = Device::open(forced)?;
        let pipelines = Pipelines::new(&device.handle);
        device.check()?;
        Ok(Self { device, pipelines, loaded: HashMap::new(), loads: 0, scratch: None })
    }

    fn upload(&mut self, block: Block) -> Result<Loaded, Error> {
        block.check()?;
        let (Self { device, pipelines, .. }, activation) =
            (self, job::activation(block.activation)?);
        let mut upload = |&(cluster, bytes): &(Cluster, &[u8])| {
            if cluster.layout != ClusterLayout::Panels {
                return Err(Error::Invalid(
                    "a sparse model's bundles, for which it has no shader".into(),
                ));
            }
            let matrices = [cluster.gate, cluster.up, cluster.down];
            matrices.iter().try_for_each(|it| pipelines.prepare(&device.handle, it.format))?;
            let len = matrices.iter().map(|it| it.range().end).max().unwrap_or(0);
            let buffer = device.buffer(len, BufferUsages::STORAGE)?;
            device.queue.write_buffer(&buffer, 0, &bytes[..len]);
            Ok((
                cluster,
                bind(&device.handle, &pipelines.weights_layout, [buffer.as_entire_binding()]),
            ))
        };
        let clusters = block.clusters.iter().map(&mut upload).collect::<Result<_, _>>()?;
        Ok(Loaded { hidden: block.hidden, neurons: block.shape().neurons(), activation, clusters })
    }
}

impl Loaded {
    fn run(
        &self,
        (device, pipelines): (&Device, &Pipelines),
        scratch: &mut Option<Scratch>,
        mut job: Job,
    ) -> Result<(), Error> {
        let (hidden, neurons) = (self.hidden, self.neurons);
        job.begin(hidden, neurons)?;
        device.check()?;
        let scratch = Scratch::suit(scratch, device, pipelines, self)?;
        let parts = job.inputs.chunks(ROWS * hidden).zip(job.scales.chunks(ROWS * neurons));
        for ((inputs, scales), outputs) in parts.zip(job.outputs.chunks_mut(ROWS * hidden)) {
            scratch.run(
                device,
                pipelines,
                self,
                Job { rows: inputs.len() / hidden, inputs, scales, outputs },
            )?;
        }
        job.outputs.iter().all(|it| it.is_finite()).then_some(()).ok_or(Error::NotFinite)
    }
}

impl DenseBackend for Gpu {
    fn name(&self) -> &str {
        &self.device.name
    }

    fn batch_sizes(&self) -> &[usize] {
        &crate::BATCH_SIZES
    }

    fn load(&mut self, block: Block) -> Result<Graph, Error> {
        let loaded = self.upload(block)?;
        self.device.flush()?;
        self.loads += 1;
        self.loaded.insert(Graph(self.loads), loaded);
        Ok(Graph(self.loads))
    }

    fn unload(&mut self, graph: Graph) {
        self.loaded.remove(&graph);
        if self.loaded.is_empty() {
            self.scratch = None;
        }
        // A failure is kept for the next call.
        _ = self.device.flush();
    }

    fn run(&mut self, graph: Graph, job: Job) -> Result<(), Error> {
        let block = self
            .loaded
            .get(&graph)
            .ok_or_else(|| Error::Invalid(format!("{graph:?}, which is not loaded")))?;
        block.run((&self.device, &self.pipelines), &mut self.scratch, job)
    }

    fn run_streamed(&mut self, block: Block, job: Job) -> Result<(), Error> {
        self.upload(block)?.run((&self.device, &self.pipelines), &mut self.scratch, job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_is_lost_or_asked_for_too_much_gives_an_error() {
        let device = match Device::open(true) {
            Err(cause) if std::env::var_os("CI").is_none() => return eprintln!("skipped: {cause}"),
            device => device.unwrap(),
        };
        let too_large = device.buffer(1 << 40, BufferUsages::STORAGE).unwrap_err();
        assert!(too_large.to_string().contains("binds at most"), "{too_large}");
        device.flush().unwrap();
        device.handle.destroy();
        let lost = device.flush().and_then(|()| device.flush()).unwrap_err();
        assert!(lost.to_string().contains("lost"), "{lost}");
    }
}
