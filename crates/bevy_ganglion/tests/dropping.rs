//! What is left of an app. This counts the process's threads, so it is its binary's only test.

#![cfg(target_os = "linux")]

use std::{fs, sync::mpsc, thread, time::Duration};

use bevy_app::prelude::*;
use bevy_ecs::world::World;
use bevy_ganglion::{Cancel, EngineBuilder, prelude::*};

/// The names of the threads that have not begun to exit. One that was joined can linger in the list.
fn threads() -> Vec<String> {
    const PF_EXITING: u64 = 4;
    let running = |stat: String| {
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let flags: u64 = fields.split_whitespace().nth(6)?.parse().ok()?;
        // The kernel's workers for io_uring are its own to end.
        (flags & PF_EXITING == 0 && !name.starts_with("iou-")).then(|| name.to_owned())
    };
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    tasks.filter_map(|task| running(fs::read_to_string(task.path().join("stat")).ok()?)).collect()
}

fn app(builder: EngineBuilder) -> App {
    let mut app = App::new();
    app.add_plugins(GanglionPlugin::new(builder)).update();
    app
}

#[test]
fn dropping_the_app_joins_every_thread_whatever_it_was_doing() {
    let cache = tempfile::tempdir().unwrap();
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../assets/tiny-granite.gguf");
    let builder = || Engine::builder(model).cache_folder(cache.path()).memory(Bytes::mib(64));
    // Bevy starts its own pool with the first schedule that it runs.
    App::new().add_systems(Update, || {}).update();
    let before = threads().len();

    // This load goes no further until it is cancelled.
    let (cancel, (begun, has_begun)) = (Cancel::new(), mpsc::channel());
    let loading = app(builder().cancel_on(cancel.clone()).on_load(move |_, _| {
        _ = begun.send(());
        while !cancel.is_cancelled() {
            thread::sleep(Duration::from_millis(1));
        }
    }));
    has_begun.recv().unwrap();
    assert!(threads().len() > before);
    drop(loading);
    assert_eq!(threads().len(), before, "{:?}", threads());

    // Models share their workers, and leave no thread behind them.
    let count = |name: &str| threads().iter().filter(|it| it.starts_with(name)).count();
    let mut shared = app(builder());
    let run_until = |app: &mut App, done: &dyn Fn(&World) -> bool| {
        while !done(app.world()) {
            thread::sleep(Duration::from_millis(1));
            app.update();
        }
    };
    let is_ready = |model: &LanguageModel| matches!(model.state(), ModelState::Ready);
    run_until(&mut shared, &|world| is_ready(world.resource::<Ganglion>()));
    let other = shared.world_mut().spawn(LanguageModel::new(builder())).id();
    run_until(&mut shared, &|world| is_ready(world.get(other).unwrap()));
    let workers = builder().prepare().unwrap().threads() - 1;
    run_until(&mut shared, &|_| count("ganglion worker") >= workers);
    assert_eq!((count("ganglion host"), count("ganglion worker")), (2, workers));
    shared.world_mut().despawn(other);
    shared.world_mut().resource_mut::<Ganglion>().unload();
    run_until(&mut shared, &|_| threads().len() == before + 1);
    shared.world_mut().spawn(LanguageModel::new(builder()));
    shared.update();
    drop(shared);
    assert_eq!(threads().len(), before, "{:?}", threads());

    for suspends in [false, true] {
        let mut app = app(builder());
        let entity = app.world_mut().spawn(Conversation::default().with_ignore_end(true)).id();
        app.world_mut().trigger(Prompt::user(entity, "Hello"));
        while app
            .world()
            .get::<ReplyState>(entity)
            .is_some_and(|it| it.is_replying() && it.text().is_empty())
        {
            thread::sleep(Duration::from_millis(1));
            app.update();
        }
        assert!(threads().len() > before);
        if suspends {
            app.world_mut().resource_mut::<Ganglion>().suspend();
        }
        drop(app);
        assert_eq!(threads().len(), before, "{:?}", threads());
    }
}
