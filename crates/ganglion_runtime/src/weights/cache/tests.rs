//! Whatever is done to a cache, its index adds up, and agrees with the slots that exist.

use std::{
    collections::HashSet,
    fs::{self, OpenOptions},
    io::Write,
    iter,
    sync::Arc,
};

use bevy_ecs::system::RunSystemOnce;
use ganglion_kernels::KvFormat;
use ganglion_model::{Conversion, Source};
use ganglion_plan::{Bytes, Footprint, Plan, Tuning, Workload};
use ganglion_text::TextModel;
use ganglion_trace::recording::{ClusterShape, Geometry, LayerShape};
use proptest::{collection::vec, prelude::*, sample::Index};

use super::*;
use crate::{
    BUFFERS, Cancel, Config, Error, Generation, Priority, Request, Runtime, Task, Update,
    weights::{ClusterMap, Io, IoQueue, Models, Slots, Table, WeightGroup, Weights},
};

/// The clusters that the index says have a slot, once its sums have been checked.
fn audit(split: Res<Split>, cache: CacheIndex) -> HashSet<Entity> {
    let mut total = 0;
    for (class, &segment) in cache.model.0.segments.iter().enumerate() {
        let own = cache.clusters.iter().filter(|(_, cluster, ..)| cluster.shape.class == class);
        let own: Vec<_> = own.map(|(entity, it, at, _)| (entity, it.bytes(), at.place)).collect();
        let at = |place| own.iter().filter(move |it| it.2 == place);
        let bytes = |place| at(place).map(|it| it.1).sum::<u64>();
        let (segment, hot) = cache.segments.get(segment).unwrap();
        assert_eq!(segment.used, bytes(Place::Hot) + hot.used.1 + hot.prefetched.1);
        for ((list, size), place) in
            [(&hot.used, Place::Used), (&hot.prefetched, Place::Prefetched)]
        {
            assert!(list.len() == at(place).count() && at(place).all(|it| list.contains(&it.0)));
            assert_eq!(*size, bytes(place));
        }
        total += segment.used;
    }
    assert!(total <= cache.model.0.bytes.max(split.least));
    let cached = cache.clusters.iter().filter(|(_, _, at, _)| at.place != Place::Flash);
    cached.map(|(entity, ..)| entity).collect()
}

/// A change to the index alone.
#[derive(Clone, Debug)]
enum Entry {
    Resize { bytes: u64, rows: usize },
    Layer { layer: Index, needed: u8 },
    Guess(Index),
    Heat(Index, f64),
}

fn entry() -> impl Strategy<Value = Entry> {
    prop_oneof![
        1 => (1..120_u64, 1..40_usize).prop_map(|(bytes, rows)| Entry::Resize { bytes, rows }),
        3 => any::<(Index, u8)>().prop_map(|(layer, needed)| Entry::Layer { layer, needed }),
        3 => any::<Index>().prop_map(Entry::Guess),
        2 => any::<(Index, f64)>().prop_map(|(cluster, heat)| Entry::Heat(cluster, heat)),
    ]
}

/// Layers of experts, each of which is one cluster of the class that is given for it.
fn geometry(layers: &[Vec<usize>]) -> Geometry {
    let cluster = |layer| {
        move |(expert, &class): (usize, &usize)| {
            let bytes = [3, 7][class];
            ClusterShape { layer, expert, bytes, slot_bytes: bytes, class, neurons: 0 }
        }
    };
    let clusters =
        layers.iter().enumerate().flat_map(|(layer, it)| it.iter().enumerate().map(cluster(layer)));
    let shape = |it: &Vec<_>| LayerShape { experts: it.len(), active: 1, ..LayerShape::default() };
    Geometry {
        model: String::new(),
        hidden: 0,
        layers: layers.iter().map(shape).collect(),
        clusters: clusters.collect(),
        output_bytes: 0,
        ..Geometry::default()
    }
}

/// Makes an entry, and returns the clusters that it needs.
fn enter(
    In(entry): In<Entry>,
    map: Single<&ClusterMap>,
    mut split: ResMut<Split>,
    mut cache: CacheIndex,
) -> Vec<Entity> {
    let mut needed = Vec::new();
    match entry {
        Entry::Resize { bytes, rows } => {
            split.restart(bytes, None);
            cache.resize(&split, rows).unwrap();
        }
        Entry::Layer { layer, needed: mask } => {
            let layer = layer.index(map.0.len());
            let experts = map.0[layer].clusters.iter().enumerate();
            needed.extend(experts.filter(|(at, _)| mask >> at & 1 == 1).map(|(_, it)| it));
            let mut misses = Vec::new();
            let found =
                |cluster, _: &_, place| misses.extend((place == Place::Flash).then_some(cluster));
            cache.look_up(layer, needed.iter().copied(), found).unwrap();
            for miss in misses {
                assert!(cache.admit(miss, Urgency::Demand, false).unwrap());
            }
        }
        Entry::Guess(cluster) => {
            let all: Vec<_> = cache.clusters.iter().map(|(entity, ..)| entity).collect();
            cache.admit(*cluster.get(&all), Urgency::Prefetch, false).unwrap();
        }
        Entry::Heat(..) => {}
    }
    needed
}

/// Something that happens to a running model.
#[derive(Clone, Debug)]
enum Event {
    Submit(Vec<u32>),
    Steps(usize),
    Cancel,
    /// Room for this share of the weights, beyond the least.
    Budget(f64),
    Suspend,
    /// The pack loses all but this share of its bytes, or gets them back.
    Truncate(f64),
    Audit,
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => vec(0..200_u32, 1..24).prop_map(Event::Submit),
        4 => (1..4_usize).prop_map(Event::Steps),
        1 => Just(Event::Cancel),
        2 => prop_oneof![Just(0.0), 0.0..1.5].prop_map(Event::Budget),
        1 => Just(Event::Suspend),
        2 => prop_oneof![Just(1.0), 0.3..1.0].prop_map(Event::Truncate),
        1 => Just(Event::Audit),
    ]
}

/// Lets the reads catch up with the index, and compares the two with the arena.
fn audit_slots(world: &mut World, plan: &Plan, footprint: &Footprint) {
    let finish = |models: Res<Models>, mut io: Io| io.of(models.main).unwrap().finish().unwrap();
    world.run_system_once(finish).unwrap();
    let cached = world.run_system_once(audit).unwrap();
    let (mut bytes, mut fixed) = (0, 0);
    let mut groups = world.query::<(Entity, &WeightGroup, Has<NeuronCluster>, Has<Table>)>();
    for (entity, group, is_cluster, is_table) in groups.iter(world) {
        match &world.get::<Slots>(group.segment).unwrap().0[group.index] {
            Weights::Ready(slot, _) | Weights::Failed(slot) => {
                assert!(!is_cluster || cached.contains(&entity) && !slot.is_leased());
                assert_eq!(slot.capacity(), group.slot_bytes);
                bytes += slot.capacity();
                fixed += if is_cluster || is_table { 0 } else { slot.capacity() };
            }
            other => assert!(!cached.contains(&entity), "a cached cluster is {other:?}"),
        }
    }
    assert!(fixed <= world.resource::<Split>().fixed);
    assert!(fixed <= plan.decoding_shares(footprint, 0).fixed);
    let queue = world.query::<&IoQueue>().single(world).unwrap();
    assert_eq!((queue.arena.live_bytes(), queue.idle.len()), (bytes, queue.flash.depth()));
}

proptest! {
    #[test]
    fn the_transfers_carry_out_what_the_index_says(
        layers in vec(vec(0..2_usize, 1..8), 1..4),
        bytes in 1..120_u64,
        entries in vec(entry(), 0..30),
    ) {
        let mut world = World::new();
        let model = world.spawn_empty().id();
        let cached = spawn_cache(&mut world, model, (&geometry(&layers), &Tuning::default(), bytes), |_| ());
        let mut holders: HashSet<_> = cached.into_iter().collect();
        let layers = &world.get::<ClusterMap>(model).unwrap().0;
        let clusters: Vec<_> = layers.iter().flat_map(|layer| layer.clusters.clone()).collect();
        for entry in entries {
            if let Entry::Heat(cluster, heat) = &entry {
                world.entity_mut(*cluster.get(&clusters)).insert(Heat(*heat));
            }
            let mut absent = world.run_system_cached_with(enter, entry).unwrap();
            absent.retain(|cluster| !holders.contains(cluster));
            for Transfer { from, to, .. } in world.get_mut::<Transfers>(model).unwrap().drain(..) {
                prop_assert!(from.is_none_or(|from| holders.remove(&from)));
                prop_assert!(to.is_none_or(|to| holders.insert(to)));
                absent.retain(|&cluster| Some(cluster) != to);
            }
            prop_assert!(absent.is_empty(), "a miss is never read");
            prop_assert_eq!(&holders, &world.run_system_cached(audit).unwrap());
        }
    }
}

#[test]
fn no_slot_is_lost_to_a_failed_read_a_cancelled_request_or_a_change_of_budget() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.pack");
    let source =
        Source::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../../assets/tiny-granite.gguf"));
    let pack = source.unwrap().convert(&path, Conversion::default()).unwrap();
    let text = Arc::new(TextModel::from_files(&pack.text_files().unwrap()).unwrap());
    let whole = fs::read(&path).unwrap();
    let truncate = |share: f64| {
        let mut file = OpenOptions::new().write(true).truncate(true).open(&path).unwrap();
        file.write_all(&whole[..(whole.len() as f64 * share) as usize]).unwrap();
    };

    let footprint = Footprint::of_file(&pack, KvFormat::F16);
    let mut workload = Workload::new(pack.manifest(), footprint.clone(), BUFFERS);
    (workload.context, workload.threads) = (Some(32), 1);
    let parts = workload.breakdown();
    let plan = |share: f64| {
        let mut plan = workload.plan(Bytes::mib(64)).unwrap();
        let least =
            plan.step_bytes(plan.decode) + parts.kv_cache.to_usize() + parts.cache.to_usize();
        plan.pool = least + (footprint.whole() as f64 * share) as usize;
        (plan.holds_model, plan.holds_table, plan.pins_fixed) = (false, false, false);
        plan
    };

    let (updates, heard) = async_channel::unbounded();
    proptest!(ProptestConfig::with_cases(24), |(events in vec(event(), 8..24))| {
        truncate(1.0);
        let mut runtime = Runtime::new(&pack, None, text.clone(), plan(0.2), Config::default()).unwrap();
        let mut last = 0.2;
        let mut cancel = Cancel::default();
        for event in events.into_iter().chain([Event::Audit]) {
            match event {
                Event::Submit(prompt) => {
                    let task = Task::Generate(Generation { max_tokens: Some(4), ..Default::default() });
                    cancel = Cancel::default();
                    let (updates, cancel, priority) = (updates.clone(), cancel.clone(), Priority::Normal);
                    runtime.submit(Request { prompt, task, updates, cancel, priority, owner: None, client: None });
                }
                Event::Steps(count) => {
                    runtime.resume();
                    (0..count).for_each(|_| _ = runtime.step());
                }
                Event::Cancel => cancel.cancel(),
                Event::Budget(share) => {
                    last = share;
                    runtime.set_plan(plan(share));
                }
                Event::Suspend => runtime.suspend(),
                Event::Truncate(share) => truncate(share),
                Event::Audit => {
                    while runtime.fill() {}
                    audit_slots(runtime.app_mut().world_mut(), &plan(last), &footprint);
                }
            }
        }
    });
    let heard: Vec<_> = iter::from_fn(|| heard.try_recv().ok()).collect();
    assert!(heard.iter().any(|update| matches!(update, Update::Failed(Error::Read { .. }))));
    assert!(heard.iter().any(|update| matches!(update, Update::Token { .. })));
}
