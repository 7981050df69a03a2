//! Decoding allocates nothing and spawns nothing in the layer loop.

#![expect(unsafe_code, reason = "an allocator that counts")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    collections::BTreeSet,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use bevy_ecs::prelude::*;
use ganglion_model::Quant;
use ganglion_runtime::{Runtime, Task, Token, TokenSet};
use ganglion_tests::{Model, asset, greedy, submit};

static COUNTING: AtomicBool = AtomicBool::new(false);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static COMPONENTS_ADDED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(usize::from(COUNTING.load(SeqCst)), SeqCst);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// One test, since the allocator counts for the whole process.
#[test]
fn the_layer_loop_allocates_nothing_while_any_kind_of_weight_streams() {
    assert_steady(Model::tiny("tiny-granite.gguf", None).start_with(128, 0.2));
    assert_steady(Model::family("qwen35moe", Quant::Q8_0).start_with(128, 0.2));
    for name in ["tiny-llama.gguf", "families/qwen35.gguf"] {
        let gguf = Model::in_place(&asset(name));
        assert_steady(gguf.start_with(128, 0.2));
    }
    // Its fixed weights stream, and each slice that leaves the window fits one that enters it.
    let dense = Model::family("llama3", Quant::Q8_0);
    assert_steady(dense.start(dense.streaming(&dense.workload(128), 0.0)));
    let sparse = Model::tiny("tiny-turbosparse", None);
    let mut config = sparse.config(&sparse.workload(128), 0.2);
    config.policy = "llm-in-a-flash+gate-first".parse().unwrap();
    assert_steady(sparse.start(config));
}

fn assert_steady(mut runtime: Runtime) {
    let count = |on: bool| move |_: &mut World| COUNTING.store(on, SeqCst);
    let start = count(true).after(TokenSet::Embed).before(TokenSet::Layers);
    runtime
        .app_mut()
        .add_systems(Token, (start, count(false).after(TokenSet::Layers).before(TokenSet::Logits)));
    let _updates = submit(&mut runtime, &[7; 70], Task::Generate(greedy(58)));
    (0..32).for_each(|_| assert!(runtime.step()));
    assert!(ALLOCATIONS.swap(0, SeqCst) > 0, "the first steps fill the cache");

    // The observer also sees an entity that is spawned and despawned within one step.
    let world = runtime.app_mut().world_mut();
    let observer = Observer::new(|_: On<Add<()>>| _ = COMPONENTS_ADDED.fetch_add(1, SeqCst));
    let components = world.components().iter_registered().map(|(id, _)| id);
    let observer = observer.with_components(components);
    world.spawn(observer);
    world.flush();
    COMPONENTS_ADDED.store(0, SeqCst);
    let before = entities(&mut runtime);
    (0..20).for_each(|_| assert!(runtime.step()));
    // Without io_uring, a thread allocates on its first wait for a read, whenever that comes.
    let has_ring =
        cfg!(target_os = "linux") && runtime.notices().iter().all(|it| it.contains("every token"));
    let allocations = ALLOCATIONS.load(SeqCst);
    assert!(allocations <= if has_ring { 0 } else { 2 }, "{allocations} in 20 steps");
    assert_eq!((COMPONENTS_ADDED.load(SeqCst), entities(&mut runtime)), (0, before.clone()));

    let _more = submit(&mut runtime, &[8; 4], Task::Generate(greedy(4)));
    runtime.step();
    assert!(COMPONENTS_ADDED.load(SeqCst) > 0, "a new request's sequence is seen");
    assert_ne!(entities(&mut runtime), before);
}

fn entities(runtime: &mut Runtime) -> BTreeSet<Entity> {
    let world = runtime.app_mut().world_mut();
    world.query::<Entity>().iter(world).collect()
}
