//! The plain `mmap` baseline: bundles are computed where the pack is mapped, and the kernel reads
//! and evicts their pages.

use std::{io, sync::Arc, thread, time::Instant};

use bevy_app::App;
use bevy_ecs::prelude::*;
use ganglion_flash::{FlashModel, Mapped, Options, Paging, page_size};
use ganglion_model::ModelFile;
use ganglion_trace::span;

use crate::{
    compute::BAND_ROWS,
    error::Error,
    notices::Notices,
    queues::{Accumulators, Awaited, FeedForward, LayerInputs, neurons::as_arrivals},
    stage::{NeuronSource, replace_systems},
    usage::Counters,
    weights::{
        NeuronCache,
        neurons::{Located, NeuronReads},
    },
};

/// The pack, and any device that is simulated. It is empty until the model has been loaded.
#[derive(Default, Resource)]
struct MappedPack(Option<(Mapped, Option<FlashModel>)>);

/// Uses the predictor to choose neurons, and page faults to read them.
pub(super) fn plugin(app: &mut App) {
    super::sparse::no_cache(app);
    replace_systems(app.init_resource::<MappedPack>(), NeuronSource, as_arrivals(compute_mapped));
}

/// Maps `pack`, if the policy has asked for that and the model is read `by_neuron`.
pub(crate) fn open(
    world: &mut World,
    pack: &dyn ModelFile,
    flash: &Options,
    by_neuron: bool,
) -> Result<(), Error> {
    if !world.contains_resource::<MappedPack>() {
        return Ok(());
    }
    let notices = world.resource::<Notices>();
    if !by_neuron {
        notices.say("the model has no predictor, so the mmap policy maps nothing");
        return Ok(());
    }
    notices.say("mapped weights skip checksums, and only a cgroup limit holds them to the budget");
    let bytes = match pack.windows()[..] {
        [(file, offset, len)] => Mapped::new(file, offset, len),
        _ => Err(io::Error::other("a pack in parts cannot be mapped: join them first")),
    };
    let bytes =
        bytes.map_err(|cause| Error::Read { pack: pack.name().into(), cause: Arc::new(cause) })?;
    world.insert_resource(MappedPack(Some((bytes, flash.simulate.clone()))));
    Ok(())
}

/// Computes the neurons that the engine's own cache lacks. Their checksums are not compared.
fn compute_mapped(
    inputs: LayerInputs,
    out: Accumulators,
    mut pack: ResMut<MappedPack>,
    cold: Single<(&mut NeuronCache, &mut NeuronReads)>,
    mut awaited: Single<&mut Awaited>,
    mut counters: Query<&mut Counters>,
) -> Result {
    let (before, started) = (Paging::of_process(), Instant::now());
    let (ffn, (mut cache, mut reads)) = (FeedForward::new(&inputs, &out)?, cold.into_inner());
    let (Some(bundles), Some((mapped, simulated))) = (ffn.bundles(), &mut pack.0) else {
        return Ok(());
    };
    let _span = span!(ffn.compute.recorder, "mapped", layer = ffn.batch.layer);
    // Kernel readahead helps in prefill, but in decoding it would only evict needed pages.
    mapped.expect_scattered(ffn.batch.rows() <= BAND_ROWS);
    let NeuronReads { misses, ready, .. } = &mut *reads;
    ready.clear();
    ready.extend((0..).zip(&*misses).map(|(place, miss)| Located { place, ..miss.at }));
    bundles.compute_neurons(ready, |at| &mapped[misses[at.place as usize].offset as usize..]);
    awaited.neurons = false;

    let Paging { faults, bytes } = Paging::of_process().since(before);
    if let Some(model) = simulated.as_ref().filter(|_| faults > 0) {
        // A page fault blocks its thread for the device's latency, and the queue for the transfer time.
        let each = model.service_time(bytes / faults);
        let threads = ffn.compute.pool.threads() as u32;
        let due = ((model.latency() + each) / threads).max(each).mul_f64(faults as f64);
        thread::sleep(due.saturating_sub(started.elapsed()));
    }
    let counters = &mut *counters.get_mut(ffn.batch.model)?;
    (counters.flash_bytes, counters.reads) =
        (counters.flash_bytes + bytes, counters.reads + faults);
    // Only the kernel knows which neurons it lacked, so this is an estimate.
    cache.missed = bytes / (bundles.bundle.bytes() + page_size()) as u64;
    Ok(())
}
