mod balancing;

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Barrier, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use bevy_ecs::prelude::*;

use super::{Executor, Pool, Streaming, WhileStreaming, prepare};

#[derive(Default, Resource)]
struct Log(Mutex<String>);

fn note(letter: char) -> impl Fn(Res<Log>) {
    move |log| log.0.lock().unwrap().push(letter)
}

struct Rig {
    world: World,
    schedule: Schedule,
    pool: Arc<Pool>,
}

impl Rig {
    fn new(threads: usize) -> Self {
        Self::with(Executor::Pool, threads)
    }

    fn with(executor: Executor, threads: usize) -> Self {
        let (mut world, mut schedule) = (World::new(), Schedule::default());
        world.init_resource::<Log>();
        executor.install(&mut schedule, &mut world);
        Self { world, schedule, pool: Arc::new(Pool::new(threads)) }
    }

    fn prepare(&mut self) -> Option<String> {
        prepare(&mut self.schedule, &mut self.world, &self.pool).unwrap()
    }

    fn run(&mut self) -> String {
        self.prepare();
        self.schedule.run(&mut self.world);
        std::mem::take(&mut self.world.resource::<Log>().0.lock().unwrap())
    }
}

#[test]
fn every_tile_is_done_once() {
    for threads in 1..=4 {
        let pool = Pool::new(threads);
        let mut counts = vec![0; 200];
        for len in 0..=200 {
            pool.for_each(counts[..len].iter_mut(), |count| *count += 1);
        }
        assert_eq!(counts, (1..=200).rev().collect::<Vec<_>>());
    }
}

#[test]
fn sleeping_workers_wake_for_tiles() {
    let (pool, meeting, met) = (Pool::new(3), Barrier::new(3), AtomicUsize::new(0));
    thread::sleep(Duration::from_millis(50));
    pool.for_each(0..3, |_| {
        meeting.wait();
        met.fetch_add(1, SeqCst);
    });
    assert_eq!(met.into_inner(), 3);
}

#[test]
fn a_panic_on_a_worker_reaches_the_caller_and_leaves_the_pool_usable() {
    let (pool, meeting) = (Pool::new(2), Barrier::new(2));
    let fail_on_the_worker = |_| {
        meeting.wait();
        assert_eq!(Pool::worker(), 0);
    };
    assert!(
        panic::catch_unwind(AssertUnwindSafe(|| pool.for_each(0..2, fail_on_the_worker))).is_err()
    );
    pool.for_each(0..2, |_| _ = meeting.wait());
}

#[test]
fn systems_keep_to_their_edges() {
    for threads in 1..=4 {
        let mut rig = Rig::new(threads);
        rig.schedule.add_systems(
            (note('a'), ((note('b'), note('c')).chain(), note('x')), note('d')).chain(),
        );
        for _ in 0..500 {
            assert!(["axbcd", "abxcd", "abcxd"].contains(&rig.run().as_str()));
        }
    }
}

#[test]
fn branches_run_side_by_side() {
    let (mut rig, meeting) = (Rig::new(2), Arc::new(Barrier::new(2)));
    let meet = || {
        let meeting = Arc::clone(&meeting);
        move || _ = meeting.wait()
    };
    rig.schedule.add_systems((note('a'), (meet(), meet()), note('b')).chain());
    assert_eq!(rig.run(), "ab");
}

#[test]
fn unordered_systems_that_conflict_take_turns() {
    #[derive(Resource)]
    struct Total(u32);

    let add = |mut total: ResMut<Total>| {
        let before = total.0;
        thread::sleep(Duration::from_millis(1));
        total.0 = before + 1;
    };
    let mut rig = Rig::new(3);
    rig.world.insert_resource(Total(0));
    rig.schedule.add_systems((add, add, add));
    (0..10).for_each(|_| _ = rig.run());
    assert_eq!(rig.world.resource::<Total>().0, 30);
}

#[test]
fn run_conditions_and_commands_added_later_are_honoured() {
    let mut rig = Rig::new(2);
    rig.schedule.add_systems(note('a'));
    assert_eq!(rig.run(), "a");
    rig.schedule.add_systems(note('x').run_if(|| false));
    assert_eq!(rig.run(), "a");

    let mut rig = Rig::new(2);
    rig.schedule.add_systems(|mut commands: Commands| {
        commands.insert_resource(Log(Mutex::new("new".into())));
    });
    assert_eq!(rig.run(), "new");
}

#[test]
fn a_notice_names_what_makes_the_schedule_serial_once_and_only_on_the_pool() {
    #[derive(Clone, Debug, Hash, PartialEq, Eq, SystemSet)]
    struct Mine;
    fn plain() {}
    fn deferred(_: Commands) {}
    fn exclusive(_: &mut World) {}
    fn non_send(_: Option<NonSend<u8>>) {}

    let cases: [(fn(&mut Schedule) -> &mut Schedule, _); 7] = [
        (|it| it.add_systems(plain.run_if(|| true)), "::plain` has a run condition"),
        (|it| it.configure_sets(Mine.run_if(|| true)), "the set `Mine` has a run condition"),
        (|it| it.add_systems((plain, plain).run_if(|| true)), "plain)` has a run condition"),
        (|it| it.add_systems((deferred, plain).chain()), "::deferred` has commands"),
        (|it| it.add_systems(exclusive), "::exclusive` is exclusive"),
        (|it| it.add_systems(non_send), "::non_send` is non-send"),
        (|it| it.add_systems(plain), "65 systems, which is more than 64"),
    ];
    for (change, cause) in cases {
        let mut rig = Rig::new(2);
        (0..64).for_each(|_| _ = rig.schedule.add_systems(note('a')));
        assert_eq!((rig.prepare(), rig.run().len()), (None, 64));
        change(&mut rig.schedule);
        let notice = rig.prepare().unwrap_or_default();
        assert!(notice.contains(cause), "{cause}: {notice}");
        assert_eq!((rig.prepare(), rig.run().len()), (None, 64));

        let mut rig = Rig::with(Executor::SingleThreaded, 1);
        change(&mut rig.schedule);
        assert_eq!(rig.prepare(), None);
    }
}

#[test]
fn a_panicking_system_ends_the_run() {
    let mut rig = Rig::new(2);
    let fail = || assert_eq!(Pool::worker(), usize::MAX);
    rig.schedule.add_systems(((note('a'), fail), note('b')).chain());
    assert!(panic::catch_unwind(AssertUnwindSafe(|| rig.run())).is_err());
    assert!(!rig.world.resource::<Log>().0.lock().unwrap().contains('b'));
}

#[test]
fn streaming_systems_are_skipped_and_the_order_around_them_is_kept() {
    for executor in [Executor::Pool, Executor::SingleThreaded] {
        let mut rig = Rig::with(executor, 3);
        rig.schedule.add_systems(
            (note('a'), (note('x'), note('x')).in_set(WhileStreaming), note('b')).chain(),
        );
        for streaming in [false, true].repeat(100) {
            rig.world.insert_resource(Streaming(streaming));
            assert_eq!(rig.run(), if streaming { "axxb" } else { "ab" });
        }
    }
}
