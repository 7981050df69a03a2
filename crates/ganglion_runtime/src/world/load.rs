//! Spawning a model: its fixed weights, segments, clusters and I/O requests.

use std::{io, sync::Arc};

use bevy_ecs::prelude::*;
use ganglion_flash::{Arena, Flash, Landed, Options, Read, Slot};
use ganglion_model::{Checksum, Extent, KvSource, Manifest, Pack, Table};
use ganglion_plan::{Footprint, head_page};
use ganglion_trace::ReadId;

use super::{
    EmbeddingTable, Fixed, FlashExtent, FlashQueue, IoRequest, LayerTable, Model, ModelLayer,
    Weights, geometry::geometry, model::floats, read_now,
};
use crate::{
    Config, Counters, Error, LoadWatcher,
    cache::{ClusterMap, spawn_cache},
    neurons::{self, LayerBundles, ReadTimes},
    replay::Tape,
};

/// Spawns the model of `pack`. A draft model is read whole, whatever the plan says.
pub(crate) fn load(
    world: &mut World,
    pack: &Pack,
    plan: &ganglion_plan::Plan,
    config: &Config,
    is_draft: bool,
    notices: &mut Vec<String>,
) -> Result<Entity, Error> {
    let Manifest { architecture, layout, .. } = pack.manifest();
    let footprint = Footprint::of_pack(pack, plan.kv);
    let flash = open(pack, config.flash.clone())?;
    for notice in flash.fallbacks().iter().map(ToString::to_string) {
        if !notices.contains(&notice) {
            notices.push(notice);
        }
    }
    let idle = (0..flash.depth()).map(|_| world.spawn(IoRequest::default()).id()).collect();
    let mut queue = FlashQueue {
        pack: pack.name().into(),
        flash,
        arena: Arena::default(),
        verify: config.verify,
        idle,
        submitted: 0,
        latest_landed: 0,
        counted_bytes: 0,
    };

    let by_neuron = !is_draft && config.reads_neurons(pack);
    if by_neuron {
        let times = ReadTimes::measure(&mut queue.flash, layout, &config.flash);
        world.insert_resource(times.map_err(|cause| queue.read_error(cause))?);
    }

    let entity = world.spawn_empty().id();
    let clusters = spawn_clusters(world, entity, pack, &footprint, plan, config, is_draft)?;
    let first = layout.clusters().zip(&clusters).filter(|(_, (_, cached))| *cached);
    let mut extents = vec![(layout.fixed, layout.fixed_checksum)];
    extents.extend(first.map(|(cluster, _)| (cluster.extent, cluster.checksum)));
    let held = layout.embedding.table().filter(|_| is_draft || plan.holds_table);
    extents.extend(held.map(|table| (table.extent, table.checksum)));
    let (watcher, total) = (config.on_load.as_ref(), extents.iter().map(|(it, _)| it.len).sum());
    let mut open_table = |table: Table| {
        let flash = open(pack, Options { depth: 1, ..config.flash.clone() })?;
        let mut opened = EmbeddingTable::new(table, flash);
        if Some(table) != held {
            let piece = layout.clusters().next().map_or(table.extent, |cluster| cluster.extent);
            let (slot_bytes, piece) = (footprint.slot_bytes(piece), piece.padded_len());
            let is_wanted = || watcher.is_none_or(|watcher| watcher.0(0, total));
            check_in_pieces(&mut queue, slot_bytes, piece, &mut opened, is_wanted)?;
        }
        Ok::<_, Error>(opened)
    };
    let table = layout.embedding.table().map(&mut open_table).transpose()?;
    let layer_table = layout.layer_embedding.map(|it| open_table(it.table)).transpose()?;
    let mut slots = read_all(&mut queue, &footprint, &extents, watcher)?.into_iter();
    let fixed = slots.next().expect("the fixed extent was read");
    for (&shape, &(cluster, cached)) in layout.clusters().zip(&clusters) {
        let slot = if cached { slots.next() } else { None };
        let weights = slot.map_or(Weights::Absent, |slot| Weights::Ready(slot, ReadId::NONE));
        world.entity_mut(cluster).insert((FlashExtent { shape, verified: cached }, weights));
    }
    if let Some(mut table) = table {
        table.whole = slots.next().inspect(|slot| table.sums.update(slot.bytes()));
        world.entity_mut(entity).insert(table);
    }
    if let Some((layout, table)) = layout.layer_embedding.zip(layer_table) {
        world.entity_mut(entity).insert(LayerTable::new(layout, table, fixed.bytes()));
    }

    let (mut layers, mut kv_offset) = (Vec::<ModelLayer>::new(), 0);
    let (mut entities, mut neurons) = (clusters.iter().map(|&(cluster, _)| cluster), 0);
    for (&spec, layout) in architecture.layers.iter().zip(&layout.layers) {
        let mut layer = ModelLayer::new(spec, layout, fixed.bytes(), kv_offset);
        let own: Vec<_> = entities.by_ref().take(layout.clusters.len()).collect();
        layer.bundles = LayerBundles::new(spec.ffn, layout, &own, neurons, fixed.bytes(), config);
        neurons += spec.ffn.experts() * spec.ffn.neurons;
        if let Some(attention) = spec.mixer.attention() {
            kv_offset += attention.cached_heads() * head_page(attention, plan.kv).bytes();
            if let KvSource::Layer(source) = attention.kv {
                layer.kv_offset = layers[source].kv_offset;
            }
        }
        layers.push(layer);
    }
    let predictors = layout.layers.iter().flat_map(|layer| &layer.predictors);
    let predictors = predictors.map(|it| it.first.weight.bytes() + it.second.weight.bytes());
    let model = Model {
        architecture: architecture.clone(),
        footprint,
        layers,
        final_norm: floats(layout.final_norm.into(), fixed.bytes()),
        output: layout.output,
        fixed: world.spawn(Fixed(fixed)).id(),
        fixed_bytes: layout.fixed.len.saturating_sub(predictors.sum()),
        kv_pages: Arc::default(),
        states: Arc::default(),
    };
    queue.counted_bytes = queue.flash.bytes_read();
    let counters = Counters {
        flash_bytes: queue.counted_bytes,
        slow_reads: queue.flash.late_reads(),
        ..Counters::default()
    };
    world.entity_mut(entity).insert((model, queue, counters));
    if by_neuron {
        neurons::spawn_segment(world, entity, pack, plan, config)?;
    }
    Ok(entity)
}

/// Spawns a `model`'s clusters, and says of each whether it is to be read at the start. A draft
/// model's are outside the cache, where no policy sees them.
fn spawn_clusters(
    world: &mut World,
    model: Entity,
    pack: &Pack,
    footprint: &Footprint,
    plan: &ganglion_plan::Plan,
    config: &Config,
    is_draft: bool,
) -> Result<Vec<(Entity, bool)>, Error> {
    let first_cache = plan.first_cache(footprint).max(footprint.least_cache()) as u64;
    let geometry = geometry(pack, footprint, first_cache);
    if is_draft {
        let clusters: Vec<_> = geometry.clusters.iter().map(|_| world.spawn_empty().id()).collect();
        world.entity_mut(model).insert(ClusterMap::new(&geometry, &clusters));
        return Ok(clusters.into_iter().map(|cluster| (cluster, true)).collect());
    }
    let by_neuron = config.reads_neurons(pack);
    if let Some(record) = &config.record {
        if by_neuron {
            return Err(Error::NotRecordable);
        }
        world.insert_resource(Tape::create(record, &geometry, &plan.tactics)?);
    }
    let layers = &pack.manifest().layout.layers;
    let widest = layers.iter().map(|layer| layer.clusters.len()).max();
    config.recorder.set_grid(layers.len(), widest.unwrap_or(0));
    // Without a predictor every cluster is needed, however seldom its neurons fire.
    let is_profiled = by_neuron && pack.manifest().is_profiled();
    let rates = layers.iter().filter(|_| is_profiled).flat_map(|layer| &layer.firing);
    let rates: Vec<_> = rates.copied().collect();
    Ok(spawn_cache(world, model, &geometry, &plan.tactics, &rates, first_cache))
}

fn open(pack: &Pack, options: Options) -> Result<Flash, Error> {
    let flash = Flash::open_windows(pack.windows(), options);
    flash.map_err(|cause| Error::Read { pack: pack.name().into(), cause: Arc::new(cause) })
}

/// Reads a model's embedding table into memory, if it has one. On any failure it stays on flash.
pub(crate) fn hold_table(world: &mut World, model: Entity) {
    let mut models = world.query::<(&Model, &FlashQueue, &mut EmbeddingTable)>();
    let Ok((model, queue, table)) = models.get_mut(world, model) else { return };
    let EmbeddingTable { table, whole: whole @ None, flash, .. } = table.into_inner() else {
        return;
    };
    let Table { extent, checksum, .. } = *table;
    let buffer = (&mut *whole, model.footprint.slot_bytes(extent));
    let read = read_now(flash, &queue.arena, buffer, (extent.offset, extent.len as usize));
    if queue.check(read, extent, checksum).is_err() {
        *whole = None;
    }
}

/// Checks a table that stays on flash, through one of the slots that clusters will use.
fn check_in_pieces(
    queue: &mut FlashQueue,
    slot_bytes: usize,
    piece: u64,
    table: &mut EmbeddingTable,
    is_wanted: impl Fn() -> bool,
) -> Result<(), Error> {
    let Table { extent, checksum: expected, .. } = table.table;
    let (mut buffer, mut sum) = (None, Checksum::default());
    for start in (0..extent.len).step_by(piece as usize) {
        if !is_wanted() {
            return Err(Error::Cancelled);
        }
        let read = (extent.offset + start, piece.min(extent.len - start) as usize);
        let read = read_now(&mut queue.flash, &queue.arena, (&mut buffer, slot_bytes), read);
        let bytes = read.map_err(|cause| queue.read_error(cause))?;
        sum.update(bytes);
        table.sums.update(bytes);
    }
    queue.compare(extent, sum.finish(), expected)
}

/// Reads each extent into a new slot and checks it, keeping the device's queue full.
fn read_all(
    queue: &mut FlashQueue,
    footprint: &Footprint,
    extents: &[(Extent, u32)],
    watcher: Option<&LoadWatcher>,
) -> Result<Vec<Slot>, Error> {
    let mut slots: Vec<Option<Slot>> = extents.iter().map(|_| None).collect();
    let mut unread = (0..).zip(extents);
    let (mut done, total) = (0, extents.iter().map(|(extent, _)| extent.len).sum());
    loop {
        if watcher.is_some_and(|watcher| !watcher.0(done, total)) {
            return Err(Error::Cancelled);
        }
        for (id, &(extent, _)) in
            unread.by_ref().take(queue.flash.depth() - queue.flash.in_flight())
        {
            let slot = queue.arena.slot(footprint.slot_bytes(extent));
            let slot = slot.ok_or_else(|| Error::memory(io::ErrorKind::OutOfMemory.into()))?;
            let read = Read { id, offset: extent.offset, len: extent.len as usize, slot };
            queue.flash.submit(read).map_err(|refused| queue.read_error(refused.into()))?;
        }
        let Some(Landed { id, slot, result }) = queue.flash.wait() else {
            return Ok(slots.into_iter().flatten().collect());
        };
        let (extent, checksum) = extents[id as usize];
        queue.check(result.map(|()| slot.bytes()), extent, checksum)?;
        slots[id as usize] = Some(slot);
        done += extent.len;
    }
}
