//! Spawning a model: its fixed weights, segments, clusters and I/O requests.

use std::{io, sync::Arc};

use bevy_ecs::prelude::*;
use ganglion_flash::{Arena, Flash, Landed, Options, Read, Slot};
use ganglion_model::{Checksum, Cluster, Embedding, Extent, Layout, Manifest, Pack};
use ganglion_plan::{Footprint, head_page};

use super::{
    CacheSegment, EmbeddingTable, Fixed, FlashExtent, FlashQueue, Heat, Hot, IoRequest, LayerId,
    Model, ModelLayer, NeuronCluster, Residency, SegmentPair, Stream, model::floats, read_now,
};
use crate::{Config, Counters, Error, LoadWatcher};

/// Spawns the model of `pack`. A draft model is read whole, whatever the plan says.
pub(crate) fn load(
    world: &mut World,
    pack: &Pack,
    config: &Config,
    is_draft: bool,
    notices: &mut Vec<String>,
) -> Result<Entity, Error> {
    let Manifest { architecture, layout, .. } = pack.manifest();
    let footprint = Footprint::of_pack(pack, config.plan.kv);
    let flash = open(pack, config.flash.clone())?;
    for notice in flash.fallbacks().iter().map(ToString::to_string) {
        if !notices.contains(&notice) {
            notices.push(notice);
        }
    }
    let arena = Arena::new(footprint.fixed + footprint.table + footprint.whole_cache())
        .map_err(Error::memory)?;
    let idle = (0..flash.depth()).map(|_| world.spawn(IoRequest::default()).id()).collect();
    let mut queue =
        FlashQueue { pack: pack.name().into(), flash, arena, idle, submitted: 0, latest_landed: 0 };

    let cache = if is_draft { usize::MAX } else { config.plan.first_cache(&footprint) };
    let first = first_clusters(layout, &footprint, cache);
    let mut extents = vec![(layout.fixed, layout.fixed_checksum)];
    extents.extend(first.iter().map(|cluster| (cluster.extent, cluster.checksum)));
    let mut table = match layout.embedding {
        Embedding::Tied => None,
        Embedding::Table { extent, tensor, checksum } => {
            if is_draft || config.plan.holds_table {
                extents.push((extent, checksum));
            } else {
                let piece = layout.clusters().next().map_or(extent, |cluster| cluster.extent);
                let slot_bytes = footprint.slot_bytes(piece);
                check_in_pieces(&mut queue, slot_bytes, piece.padded_len(), extent, checksum)?;
            }
            let flash = open(pack, Options { depth: 1, ..config.flash.clone() })?;
            Some(EmbeddingTable { tensor, extent, checksum, whole: None, flash, panel: None })
        }
    };
    let mut slots = read_all(&mut queue, &footprint, &extents, config.on_load.as_ref())?;
    if let Some(table) = &mut table {
        table.whole = slots.split_off(1 + first.len()).pop();
    }
    let fixed = slots.remove(0);
    let mut slots = first.iter().zip(slots).peekable();

    let segments: Vec<_> = (footprint.classes.iter())
        .map(|class| SegmentPair {
            hot: world.spawn((CacheSegment::new(class.slot_bytes, class.clusters), Hot)).id(),
            stream: world.spawn((CacheSegment::new(class.slot_bytes, class.clusters), Stream)).id(),
        })
        .collect();

    let (mut layers, mut kv_offset) = (Vec::new(), 0);
    for (index, (&spec, layout)) in architecture.layers.iter().zip(&layout.layers).enumerate() {
        let mut layer = ModelLayer::new(spec, layout, fixed.bytes(), kv_offset);
        kv_offset +=
            layer.attention().kv_heads * head_page(layer.attention(), config.plan.kv).bytes();
        for &shape in &layout.clusters {
            let class = footprint
                .class_of(shape.extent)
                .expect("the footprint has a class for each cluster");
            let cluster = NeuronCluster { layer: LayerId(index), shape, segments: segments[class] };
            let slot =
                slots.next_if(|(first, _)| first.extent == shape.extent).map(|(_, slot)| slot);
            layer.experts[shape.expert].push(spawn_cluster(world, cluster, slot));
        }
        layers.push(layer);
    }

    let final_norm = floats(layout.final_norm, fixed.bytes());
    let mut segment = CacheSegment::new(fixed.capacity(), 0);
    segment.capacity = 1;
    let model = Model {
        architecture: architecture.clone(),
        footprint,
        layers,
        final_norm,
        output: layout.output,
        fixed: world.spawn((segment, Fixed(fixed))).id(),
        fixed_bytes: layout.fixed.len,
        segments,
        kv_pages: Arc::default(),
    };
    let counters = Counters { flash_bytes: queue.flash.bytes_read(), ..Counters::default() };
    let mut entity = world.spawn((model, queue, counters));
    if let Some(table) = table {
        entity.insert(table);
    }
    Ok(entity.id())
}

/// The clusters that fill a `cache` of this size at the start, in the order of the pack: the same
/// share of each layer. A prompt needs nearly all of them, and so has that much less to wait for.
fn first_clusters<'a>(layout: &'a Layout, footprint: &Footprint, cache: usize) -> Vec<&'a Cluster> {
    let mut ranked = Vec::new();
    for layer in &layout.layers {
        let place = |(index, cluster)| (index as f32 / layer.clusters.len() as f32, cluster);
        ranked.extend(layer.clusters.iter().enumerate().map(place));
    }
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut room: Vec<usize> = footprint.slots(cache).collect();
    let mut first = Vec::new();
    for (_, cluster) in ranked {
        if let Some(class) = footprint.class_of(cluster.extent).filter(|&class| room[class] > 0) {
            room[class] -= 1;
            first.push(cluster);
        }
    }
    first.sort_by_key(|cluster| cluster.extent.offset);
    first
}

/// Spawns a cluster: in its hot segment if it has been read, and otherwise on flash.
fn spawn_cluster(world: &mut World, cluster: NeuronCluster, slot: Option<Slot>) -> Entity {
    let hot = slot.is_some().then_some(cluster.segments.hot);
    let place = FlashExtent {
        extent: cluster.shape.extent,
        unverified: hot.is_none().then_some(cluster.shape.checksum),
    };
    let entity = world.spawn((cluster, place, slot.map_or(Residency::Flash, Residency::Hot))).id();
    if let Some(mut hot) = hot.and_then(|hot| world.get_mut::<CacheSegment>(hot)) {
        hot.insert(entity, Heat::default().0);
        hot.capacity += 1;
    }
    entity
}

fn open(pack: &Pack, options: Options) -> Result<Flash, Error> {
    let flash = Flash::open(pack.file(), pack.offset(), pack.len(), options);
    flash.map_err(|cause| Error::Read { pack: pack.name().into(), cause: Arc::new(cause) })
}

/// Reads a model's embedding table into memory, if it has one. On any failure it stays on flash.
pub(crate) fn hold_table(world: &mut World, model: Entity) {
    let mut models = world.query::<(&Model, &FlashQueue, &mut EmbeddingTable)>();
    let Ok((model, queue, table)) = models.get_mut(world, model) else { return };
    let EmbeddingTable { extent, checksum, whole: whole @ None, flash, .. } = table.into_inner()
    else {
        return;
    };
    let buffer = (&mut *whole, model.footprint.slot_bytes(*extent));
    let read = read_now(flash, &queue.arena, buffer, (extent.offset, extent.len as usize));
    if queue.check(read, *extent, Some(*checksum)).is_err() {
        *whole = None;
    }
}

/// Checks an extent that stays on flash, through one of the slots that clusters will use.
fn check_in_pieces(
    queue: &mut FlashQueue,
    slot_bytes: usize,
    piece: u64,
    extent: Extent,
    expected: u32,
) -> Result<(), Error> {
    let (mut buffer, mut sum) = (None, Checksum::default());
    for start in (0..extent.len).step_by(piece as usize) {
        let read = (extent.offset + start, piece.min(extent.len - start) as usize);
        match read_now(&mut queue.flash, &queue.arena, (&mut buffer, slot_bytes), read) {
            Ok(bytes) => sum.update(bytes),
            Err(cause) => return Err(queue.read_error(cause)),
        }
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
        queue.check(result.map(|()| slot.bytes()), extent, Some(checksum))?;
        slots[id as usize] = Some(slot);
        done += extent.len;
    }
}
