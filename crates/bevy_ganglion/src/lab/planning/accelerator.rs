//! Timing an NPU on some of a model's own clusters, or a GPU.

use std::{error::Error, time::Duration};

use ganglion_flash::{Arena, Flash, Options, Read};
use ganglion_model::ModelFile;
use ganglion_npu::{Block, Provider, Shape};
use ganglion_plan::DenseRates;
use ganglion_runtime::Config;

const CLUSTERS: usize = 4;
const EACH: Duration = Duration::from_millis(40);

/// The speed of `provider`, if it can be opened and timed within `memory`. Its library stays loaded.
pub(super) fn measure(
    provider: Provider,
    file: &dyn ModelFile,
    memory: usize,
) -> Result<DenseRates, Box<dyn Error>> {
    let manifest = file.manifest();
    if !manifest.architecture.suits_accelerators() {
        return Err("it does not support this model's experts".into());
    }
    let (spec, layer) = (&manifest.architecture.layers[0], &manifest.layout.layers[0]);
    let (clusters, hidden) = (layer.clusters.iter().take(CLUSTERS), manifest.architecture.hidden);
    let mut flash =
        Flash::open_windows(file.windows(), Options { depth: 1, ..Options::default() })?;
    let slots: Vec<_> =
        clusters.clone().map(|it| flash.slot_bytes(it.extent.len as usize)).collect();
    let (costs, read) =
        (provider.costs(Shape::new(hidden, clusters.clone())), slots.iter().sum::<usize>());
    if provider.library_bytes() + costs.resident + costs.passing() + read as u64 > memory as u64 {
        return Err("the budget has no room for it".into());
    }
    let mut backend = ganglion_npu::open(&ganglion_npu::Options::new(provider))?;

    let (arena, mut weights) = (Arena::default(), Vec::new());
    for (cluster, bytes) in clusters.clone().zip(slots) {
        let slot = arena.slot(bytes).ok_or("there is no memory for its weights")?;
        let (offset, len) = (cluster.extent.offset, cluster.extent.len as usize);
        flash.submit(Read { id: 0, offset, len, slot })?;
        let landed = flash.wait().ok_or("a read was lost")?;
        landed.result?;
        weights.push(landed.slot);
    }
    let clusters: Vec<_> = clusters.copied().zip(weights.iter().map(|slot| slot.bytes())).collect();
    let block = Block { activation: spec.ffn.activation, hidden, clusters: &clusters };
    Ok(DenseRates::new(provider, &ganglion_npu::measure(&mut *backend, block, EACH)?))
}

/// The name and the speeds of the GPU that `config` would use, which is timed within `memory`.
#[cfg(feature = "gpu")]
pub(super) fn describe_gpu(config: &Config, memory: usize) -> Result<String, Box<dyn Error>> {
    let mut gpu = ganglion_gpu::Gpu::open(
        config.dense.gpu.clone(),
        config.dense.timeout,
        Default::default(),
    )?;
    let rates = gpu.measure(memory)?;
    let own = gpu
        .info()
        .own_memory
        .map(|bytes| format!(", {} of its own memory by default", crate::Bytes::from(bytes)));
    Ok(format!("{}{}: {rates}", gpu.info().name, own.unwrap_or_default()))
}

#[cfg(not(feature = "gpu"))]
pub(super) fn describe_gpu(_: &Config, _: usize) -> Result<String, Box<dyn Error>> {
    Err("this program was built without the cargo feature `gpu`".into())
}
