//! An automatic budget on a machine that runs short. The machine is simulated.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use ganglion_plan::Bytes;
use ganglion_runtime::{Runtime, Task};
use ganglion_tests::{Model, Outcome, greedy, run};

static FREE: AtomicU64 = AtomicU64::new(0);

fn reply_with(runtime: &mut Runtime, free: Bytes) -> Outcome {
    FREE.store(free.0, SeqCst);
    // The engine asks the system only so often.
    thread::sleep(Duration::from_millis(60));
    run(runtime, &[7; 100], Task::Generate(greedy(28))).unwrap()
}

#[test]
fn cached_weights_go_while_memory_is_short_and_the_whole_context_stays() {
    let model = Model::tiny("tiny-granite.gguf", None);
    let mut config = model.config(&model.workload(128), 1.0);
    config.free_memory = Some(|| Some(Bytes(FREE.load(SeqCst))));
    let mut runtime = model.start(config);

    let plenty = reply_with(&mut runtime, Bytes::mib(1024));
    assert_eq!((plenty.tokens.len(), plenty.usage.lifetime.evictions), (28, 0));
    let short = reply_with(&mut runtime, Bytes(0));
    assert!(short.usage.lifetime.evictions > 0 && short.usage.decode.flash_bytes > 0);
    assert_eq!(short.tokens, plenty.tokens);

    reply_with(&mut runtime, Bytes::mib(1024));
    let again = reply_with(&mut runtime, Bytes::mib(1024));
    assert_eq!((again.tokens, again.usage.decode.flash_bytes), (plenty.tokens, 0));
}
