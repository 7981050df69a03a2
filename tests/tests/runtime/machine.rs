//! Machines with too few cores, and long use.

use std::{
    env, fs, hint,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use ganglion_faults::keep_to_one_core;
use ganglion_model::Quant;
use ganglion_runtime::Task;
use ganglion_tests::{Expected, Model, greedy, run};

use crate::sparsity::device;

#[test]
fn eight_threads_finish_a_reply_on_one_core_that_another_never_gives_up() {
    let expected = Expected::read("tiny-granite/expected.safetensors");
    let (model, is_over) = (Model::tiny("tiny-granite.gguf", None), AtomicBool::new(false));
    let reply = || {
        let mut workload = model.workload(32);
        workload.threads = 8;
        let (mut runtime, prompt) =
            (model.start(model.config(&workload, 0.3)), &expected.tokens[..Expected::PROMPT]);
        run(&mut runtime, prompt, Task::Generate(greedy(2))).unwrap().tokens
    };
    let hog = || {
        while !is_over.load(Ordering::Relaxed) {
            hint::spin_loop();
        }
    };
    let tokens = thread::scope(|scope| {
        let crowded = scope.spawn(move || {
            keep_to_one_core();
            scope.spawn(hog);
            reply()
        });
        let tokens = crowded.join();
        is_over.store(true, Ordering::Relaxed);
        tokens
    });
    assert_eq!(tokens.unwrap(), expected.greedy[..2]);
}

#[test]
fn memory_stays_level_while_the_working_set_turns_over() {
    const NAME: &str = "machine::memory_stays_level_while_the_working_set_turns_over";
    const ALONE: &str = "GANGLION_TEST_ALONE";
    // Resident memory is the whole process's, so the test runs again in one of its own.
    if env::var_os(ALONE).is_none() {
        let mut again = Command::new(env::current_exe().unwrap());
        let output = again.args(["--exact", NAME]).env(ALONE, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains(" 1 passed"), "{report}");
    }
    for name in ["tiny-granite", "tiny-turbosparse-mixtral"] {
        let model = Model::tiny(name, Some(Quant::F32));
        let mut config = model.config(&model.workload(32), 0.3);
        // The real disk's times would decide how neurons are read, and so which slots are touched.
        config.flash.simulate = device(10_000, 1);
        let mut runtime = model.start(config);
        let mut talk = |topic: u32| {
            let outcome = run(&mut runtime, &[7 * topic; 2], Task::Generate(greedy(2))).unwrap();
            (resident_bytes(), outcome.usage.lifetime.flash_bytes)
        };
        let (settled, before) = (0..8).map(&mut talk).max().unwrap();
        let (peak, _) = (8..40).map(&mut talk).max().unwrap();
        let read = talk(40).1 - before;
        assert!(read > 8 * model.pack.len(), "{name} read only {read} bytes");
        assert!(peak < settled + model.pack.len() / 8, "{name} grew from {settled} to {peak}");
    }
}

fn resident_bytes() -> u64 {
    let status = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}
