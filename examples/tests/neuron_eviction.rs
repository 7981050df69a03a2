//! Runs the example of this name on the tiny TurboSparse.

#[expect(dead_code, reason = "its `main`")]
#[path = "../neuron_eviction.rs"]
mod example;

use bevy_ganglion::{Plan, prelude::*};

const ASSETS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../assets");

#[test]
fn a_replay_has_the_hits_of_the_run_and_the_optimum_has_more() {
    let folder = tempfile::tempdir().unwrap();
    let model = format!("{ASSETS}/tiny-turbosparse");
    let builder =
        || Engine::builder(model.as_str()).cache_folder(folder.path()).context(128).threads(2);

    // Any budget holds so small a model whole, so a plan limits the cache to half of it.
    let device = Device::load(format!("{ASSETS}/formats/version-2.device.ron")).unwrap();
    let report = builder().memory(Bytes::mib(64)).simulate(device).prepare().unwrap().plan();
    let plan = (report.unwrap().plan.as_ron())
        .replace(r#"cache: "1MiB""#, r#"cache: "320KiB""#)
        .replace(r#"stream: "1MiB""#, r#"stream: "128KiB""#)
        .replace(r#""0-7""#, r#""0""#);
    let builder = builder().plan(Plan::from_ron(plan).unwrap());

    let rates = example::compare(builder, &folder.path().join("run.npz")).unwrap();
    let [run, replayed, default, optimum] = [0, 1, 2, 3].map(|index| rates[index].1);
    assert_eq!(run, replayed, "{rates:?}");
    assert_ne!(run, default, "{rates:?}");
    assert!(0.0 < run && run.max(default) < optimum && optimum < 1.0, "{rates:?}");
}
