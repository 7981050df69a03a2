//! Spawning a model with its segments and groups, and reading what starts in memory.

use std::{collections::VecDeque, fmt, sync::Arc};

use bevy_ecs::{
    change_detection::ComponentTicks,
    entity::{EntityHashMap, EntityHashSet, EntityLocation},
    prelude::*,
    system::SystemState,
};
use ganglion_flash::{Arena, Flash, Options};
use ganglion_model::{Cluster, Extent, Layout, Manifest, ModelFile, ScatteredChecksum, Tensor};
use ganglion_plan::{Footprint, Plan, Slices, slot_for};
use ganglion_trace::recording::{ClusterShape, Geometry};

use super::{
    ClusterMap, ClusterTensors, Fixed, FlashExtent, Heat, Io, IoQueue, Model, ModelLayer,
    NGramTable, NeuronCluster, Placement, Reader, Residency, Segment, SegmentKind, Slots, Sparsity,
    Table, Transfer, Transfers, Urgency, WeightGroup, Weights,
    cache::index_bytes,
    fill::{Filling, Unfilled},
    fixed::Member,
    geometry::geometry,
    model::Loaded,
    neurons, spawn_cache,
};
use crate::{compute::floats, error::Error, notices::Notices, usage::Counters};

/// How much is read at once of weights that are only being verified, if the budget has that much room.
const CHECKING_BYTES: usize = 16 << 20;

/// A progress callback for loading, called with the bytes read so far and the total. It returns false to cancel.
#[derive(Clone)]
pub struct LoadWatcher(Arc<dyn Fn(u64, u64) -> bool + Send + Sync>);

impl LoadWatcher {
    /// Wraps `watch`, which is called on the thread that loads.
    pub fn new(watch: impl Fn(u64, u64) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(watch))
    }
}

impl fmt::Debug for LoadWatcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadWatcher").finish_non_exhaustive()
    }
}

/// What a model takes besides its weights: its entities and indices, and its norms and biases.
pub(crate) fn record_bytes(
    manifest @ Manifest { architecture, layout, .. }: &Manifest,
    footprint: &Footprint,
) -> usize {
    let entity = |components: usize| {
        size_of::<(Entity, Entity, EntityLocation)>() + components * size_of::<ComponentTicks>()
    };
    let group = size_of::<(WeightGroup, FlashExtent, Weights)>() + Arena::SLOT_RECORD_BYTES;
    // While it is loaded, the manifest and the geometry have an entry for a cluster too.
    let cluster = size_of::<(NeuronCluster, ClusterTensors, Residency, Heat, Placement)>()
        + Unfilled::CLUSTER_BYTES
        + size_of::<(Cluster, ClusterShape)>();
    let slice = size_of::<(Member, Option<ganglion_flash::Lease>, Extent, Transfer, usize)>();
    let (clusters, slices) = (layout.clusters().count(), Slices::of(manifest).extents.len());
    let tables = [layout.embedding.table().map_or(layout.output, |it| it.tensor)].into_iter();
    let tables = tables.chain(layout.layer_embedding.map(|it| it.table.tensor));

    clusters * (entity(7) + group + cluster)
        + index_bytes(clusters)
        + slices * (entity(2) + group + slice)
        + layout.layers.iter().map(ModelLayer::record_bytes).sum::<usize>()
        + vectors(layout).map(|vector| vector.rows * size_of::<f32>()).sum::<usize>()
        + tables.map(|it| Table::bytes(it, it.rows / architecture.vocab)).sum::<usize>()
        + layout.ngram_tables.values().map(NGramTable::bytes).sum::<usize>()
        + layout.in_place.as_ref().map_or(0, |map| map.heap_bytes())
        + neurons::record_bytes(footprint)
}

/// The vectors of the fixed extent that are copied out of it.
fn vectors(layout: &Layout) -> impl Iterator<Item = Tensor> {
    let weights = layout.layers.iter().flat_map(|layer| &layer.weights);
    let copied = weights.filter(|(part, _)| part.is_vector() && !part.is_expert_bias());
    let predictors = layout.layers.iter().flat_map(|layer| &layer.predictors);
    let biases = predictors.flat_map(|it| [it.first.bias, it.second.bias]).flatten();
    let norms = layout.final_norm.into_iter().chain(layout.layer_embedding.map(|it| it.norm));
    copied.map(|(_, &tensor)| tensor).chain(biases.chain(norms).map(Tensor::from))
}

fn vector_extents(layout: &Layout) -> impl Iterator<Item = Extent> {
    vectors(layout).map(|vector| Extent {
        offset: layout.fixed.offset + vector.offset,
        len: (vector.rows * size_of::<f32>()) as u64,
    })
}

/// The weights of a head that was dropped, which a pack's checksum still covers.
fn dropped_extents(layout: &Layout) -> impl Iterator<Item = Extent> {
    const PIECE_BYTES: u64 = 256 << 10;

    let Extent { offset, len } =
        if layout.in_place.is_some() { Extent::default() } else { layout.dropped };
    let piece = move |done| Extent { offset: offset + done, len: PIECE_BYTES.min(len - done) };
    (0..len).step_by(PIECE_BYTES as usize).map(piece)
}

/// Spawns `groups` into the slots of `segment` from the `first` on. Each comes, and is returned, with the
/// size of its slot.
fn spawn_groups(
    world: &mut World,
    segment: Entity,
    first: usize,
    groups: impl Iterator<Item = (usize, impl Bundle)>,
) -> Vec<(Entity, usize)> {
    let spawn = |(index, (slot_bytes, rest))| {
        (world.spawn((WeightGroup { segment, index, slot_bytes }, rest)).id(), slot_bytes)
    };
    (first..).zip(groups).map(spawn).collect()
}

/// What loading takes from the configuration.
pub(crate) struct Loader<'a> {
    pub plan: &'a Plan,
    pub flash: &'a Options,
    pub trained_predictor: bool,
    pub keeps_routes: bool,
    pub preload: bool,
    pub most_new_bytes: usize,
    pub watcher: Option<&'a LoadWatcher>,
    pub notices: &'a Notices,
}

impl Loader<'_> {
    /// Spawns the model of `file`. A draft model is read whole, whatever the plan says, and its
    /// clusters are in its fixed segment, where no policy sees them.
    pub fn load(
        &self,
        world: &mut World,
        file: &dyn ModelFile,
        is_draft: bool,
    ) -> Result<(Entity, Geometry)> {
        let manifest @ Manifest { architecture, layout, .. } = file.manifest();
        let keeps_routes = self.keeps_routes && !is_draft;
        let footprint =
            Footprint::of_file(file, self.plan.kv).keeping_routes(architecture, keeps_routes);
        let slices = Slices::of(manifest);
        let shares = self.plan.first_shares(&footprint);
        let (model, geometry) = self.open(world, file, &footprint, is_draft)?;

        let segment = world.spawn_empty().id();
        let extents = slices.extents.iter().copied().chain(vector_extents(layout));
        let extents = extents.chain(dropped_extents(layout));
        let parts = extents.map(|it| (slot_for(layout, it, true), FlashExtent::new(it, None)));
        let parts = spawn_groups(world, segment, 0, parts);
        let table = slices.tables.first().filter(|_| layout.embedding.table().is_some());
        let mut members = parts[..table.map_or(slices.staged(), |it| it.slices()).end].to_vec();

        let shapes: Vec<_> = layout.clusters().collect();
        let cluster = |index: usize| {
            let &shape @ Cluster { extent, checksum, .. } = shapes[index];
            (FlashExtent::new(extent, Some(checksum)), ClusterTensors(shape))
        };
        let (capacity, slots, cached) = if is_draft {
            let sizes = geometry.clusters.iter().map(|shape| shape.slot_bytes as usize);
            let clusters = spawn_groups(world, segment, parts.len(), sizes.zip((0..).map(cluster)));
            let entities: Vec<_> = clusters.iter().map(|&(entity, _)| entity).collect();
            world.entity_mut(model).insert(ClusterMap::new(&geometry, &entities));
            members.extend(clusters);
            (footprint.whole(), parts.len() + shapes.len(), Vec::new())
        } else {
            let cache = (&geometry, &self.plan.tuning, shares.cache as u64);
            (shares.fixed, parts.len(), spawn_cache(world, model, cache, cluster))
        };
        let mut fixed = Fixed::new(members.into_iter(), slices.stages.clone());
        fixed.resize(capacity, &footprint, &mut Transfers::default());
        let size = Segment::new(SegmentKind::Fixed, capacity as u64);
        world.entity_mut(segment).insert((Slots::new(slots), size));

        let sliced = slices.tensors.iter().map(|&sliced| (sliced.tensor, sliced)).collect();
        let mut loaded = Loaded { sliced, vectors: Default::default() };
        let (output, mut tables) = (loaded.sliced[&layout.output], slices.tables.iter());
        let embedding = layout.embedding.table().and_then(|_| tables.next()).unwrap_or(&output);
        let stored = file.panel_checksums().map_err(|cause| Error::Model(Arc::new(cause)))?;
        let (has_checksums, mut stored) = (stored.is_some(), stored.into_iter().flatten());
        let own = layout.embedding.table().and_then(|_| stored.next());
        let embedding = Table::spawn(world, (layout, &slices), *embedding, 1, own);
        let layer_table = tables.next().map(|&it| {
            Table::spawn(world, (layout, &slices), it, architecture.layers.len(), stored.next())
        });
        let own_tables = || [embedding].into_iter().chain(layer_table);

        // The first token needs all of a dense layer, unless that is read by neuron.
        let map = world.get::<ClusterMap>(model).filter(|_| geometry.read_rates.is_empty());
        let layers = map.iter().flat_map(|map| &map.0).filter(|layer| layer.shape.active == 0);
        let dense: EntityHashSet = layers.flat_map(|layer| &layer.clusters).copied().collect();

        let mut state = SystemState::<(Io, Query<&mut Table>)>::new(world);
        let (mut io, mut tables) = state.get_mut(world)?;
        let (reader, vectors) = (&mut io.of(model)?, vectors(layout).collect::<Vec<_>>());
        // Weights that stay on flash are read now only if their checksums have to be computed.
        let mut unchecked = 0..if layout.in_place.is_some() { 0 } else { slices.extents.len() };
        if has_checksums {
            unchecked.end = slices.staged().end;
            for (index, &extent) in slices.extents.iter().enumerate().skip(unchecked.end) {
                let table = tables.iter_many(own_tables()).flatten().find(|it| it.has_slice(index));
                *reader.extent(parts[index].0)? =
                    table.ok_or("a slice has no table")?.place(extent);
            }
        }
        let wanted =
            unchecked.chain(slices.extents.len()..parts.len()).map(|index| (index, parts[index]));
        let is_eager = is_draft || self.preload;
        let pinned = fixed.hold_pinned(is_eager).iter().filter(|it| it.is_held).map(|it| it.group);
        let (kept, unread): (Vec<_>, Vec<_>) =
            cached.into_iter().partition(|it| is_eager || dense.contains(it));
        let room = (capacity + shares.cache).min(CHECKING_BYTES);
        self.read_all(
            reader,
            wanted.collect(),
            pinned.chain(kept).collect(),
            room,
            |index, bytes| {
                if let Some(&vector) =
                    index.checked_sub(slices.extents.len()).and_then(|it| vectors.get(it))
                {
                    loaded.vectors.insert(vector, floats(bytes).collect());
                }
                let mut tables = tables.iter_many_mut(own_tables());
                while let Some(Ok(mut table)) = tables.fetch_next() {
                    table.note(index, bytes);
                }
            },
        )?;
        if layout.in_place.is_none() {
            check_extents(reader, layout, &parts)?;
        }
        fixed.lease_held(reader)??;
        for &cluster in &unread {
            *reader.weights(cluster)? = Weights::Unread;
        }
        reader.queue.unfilled = Unfilled::new(unread, self.most_new_bytes);
        reader.transfers.reserve(2 * slices.extents.len());
        let Counters { flash_bytes, slow_reads, .. } = *reader.counters;
        *reader.counters = Counters { flash_bytes, slow_reads, ..Counters::default() };
        parts[slices.extents.len()..].iter().for_each(|&(vector, _)| _ = world.despawn(vector));
        world.entity_mut(segment).insert(fixed);
        world.insert_resource(Filling(true));

        let ngrams = layout.ngram_tables.values().map(|&it| NGramTable::spawn(world, layout, it));
        let tables = (embedding, layer_table, ngrams.collect());
        let own = Model::new(manifest, footprint, loaded, self.trained_predictor, segment, tables);
        Ok((world.entity_mut(model).insert(own).id(), geometry))
    }

    /// Spawns the queue that reads `file`, and the cold segment of a model that is read by neuron.
    fn open(
        &self,
        world: &mut World,
        file: &dyn ModelFile,
        footprint: &Footprint,
        is_draft: bool,
    ) -> Result<(Entity, Geometry)> {
        let flash = Flash::open_windows(file.windows(), self.flash.clone())
            .map_err(|cause| Error::Read { pack: file.name().into(), cause: Arc::new(cause) })?;
        flash.fallbacks().iter().for_each(|fallback| self.notices.say(fallback.to_string()));
        let (most, manifest) = (self.plan.decoding_shares(footprint, 0), file.manifest());
        let arena =
            Arena::expecting(if is_draft { footprint.whole() } else { most.fixed + most.cache });
        let mut queue = IoQueue::new(world, file, flash, arena);
        let by_neuron =
            !is_draft && Sparsity::of(manifest, self.trained_predictor) == Sparsity::Predicted;
        let measure = || neurons::measure_reads(&mut queue.flash, &manifest.layout, self.flash);
        let times = by_neuron.then(measure).transpose().map_err(|cause| queue.read_error(cause))?;
        let cache = self.plan.first_shares(footprint).cache as u64;
        let geometry = geometry(file, footprint, cache, times.as_ref());
        if by_neuron {
            let cold = neurons::spawn_index(world, &geometry)?;
            neurons::add_slots(world, cold, &queue.arena, footprint, &self.plan.tuning)?;
        }
        Ok((world.spawn(queue).id(), geometry))
    }

    /// Reads some `parts` of the fixed extent and the tables, showing each to `visit` with its index,
    /// and the groups that are to be `kept`. The others go first, through `room` bytes of slots.
    fn read_all(
        &self,
        reader: &mut Reader,
        parts: Vec<(usize, (Entity, usize))>,
        kept: Vec<Entity>,
        room: usize,
        mut visit: impl FnMut(usize, &[u8]),
    ) -> Result {
        let indices: EntityHashMap<_> = parts.iter().map(|&(index, it)| (it.0, index)).collect();
        let is_kept: EntityHashSet =
            kept.iter().copied().filter(|it| indices.contains_key(it)).collect();
        let passing: Vec<_> = parts
            .into_iter()
            .map(|(_, part)| part)
            .filter(|(it, _)| !is_kept.contains(it))
            .collect();
        let (mut done, mut total) = (0, 0);
        for group in passing.iter().map(|it| it.0).chain(kept.iter().copied()) {
            total += reader.extent(group)?.extent.len;
        }
        let mut land = |reader: &mut Reader, group| -> Result {
            if self.watcher.is_some_and(|watcher| !watcher.0(done, total)) {
                return Err(Error::Cancelled.into());
            }
            let bytes = reader.wait_for(group, 0)??;
            indices.get(&group).into_iter().for_each(|&index| visit(index, &bytes));
            done += bytes.len() as u64;
            Ok(())
        };

        let (mut in_flight, mut taken) = (VecDeque::new(), 0);
        for (group, bytes) in passing {
            let mut donor = None;
            while let Some((oldest, bytes)) = in_flight.pop_front_if(|_| taken + bytes > room) {
                land(reader, oldest)?;
                donor.replace(oldest).map(|it| reader.take_slot(it)).transpose()?;
                taken -= bytes;
            }
            reader.transfers.push_back(Transfer::read(donor, group, Urgency::Demand));
            in_flight.push_back((group, bytes));
            taken += bytes;
        }
        for (group, _) in in_flight {
            land(reader, group)?;
            reader.take_slot(group)?;
        }
        // A few at a time, since a wait looks at every transfer that has yet to start.
        let mut unread = kept.iter().map(|&group| Transfer::read(None, group, Urgency::Demand));
        for &group in &kept {
            let room = reader.queue.flash.depth().saturating_sub(reader.transfers.len());
            reader.transfers.extend(unread.by_ref().take(room));
            land(reader, group)?;
        }
        self.watcher.into_iter().for_each(|watcher| _ = watcher.0(total, total));
        Ok(())
    }
}

/// Compares the fixed extent and each table with the checksums that were noted for their `parts`. What
/// lies between those is padding, which is zeros.
fn check_extents(reader: &mut Reader, layout: &Layout, parts: &[(Entity, usize)]) -> Result {
    let tables = layout.tables().map(|table| (table.extent, table.checksum));
    for (whole, expected) in [(layout.fixed, layout.fixed_checksum)].into_iter().chain(tables) {
        let sum = ScatteredChecksum::new(whole.len);
        for &(part, _) in parts {
            if let &mut FlashExtent { extent, checksum: Some(checksum), .. } =
                reader.extent(part)?
                && let Some(offset) = extent.offset.checked_sub(whole.offset)
                && offset + extent.len <= whole.len
            {
                sum.add_checksum(offset, extent.len, checksum);
            }
        }
        if sum.finish() != expected {
            return Err(reader.queue.damage_at(whole.offset).into());
        }
    }
    Ok(())
}
