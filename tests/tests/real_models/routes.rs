//! Replays of the public traces of two large models' routes, and of a run of Granite.

use std::{env, fs, path::Path, sync::Arc};

use ganglion_plan::DeviceProfile;
use ganglion_runtime::{Record, Replayed, replay};
use ganglion_tests::asset;
use ganglion_trace::recording::Recording;

fn play(recording: &Arc<Recording>, policy: &str, bytes: Option<u64>) -> Replayed {
    let device = DeviceProfile::load(asset("../plans/oneplus-12.ron")).unwrap();
    replay(recording, &policy.parse().unwrap(), bytes, &device).unwrap()
}

#[test]
#[ignore = "downloads a model"]
fn a_replay_of_granite_has_the_hit_rate_of_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.npz");
    let live = super::answer(48, |config| {
        config.policy = "lru".parse().unwrap();
        config.record = Some(Record { path: path.clone(), model: "granite".into(), inputs: false });
    });
    let replayed = play(&Arc::new(Recording::open(&path).unwrap()), "lru", None).decode;
    assert_eq!((replayed.hits, replayed.lookups), (live.decode.hits, live.decode.lookups));
    assert!(replayed.hits > 0 && replayed.hits < replayed.lookups);
}

fn shared(name: &str) -> String {
    let shared = env::var_os("GANGLION_SHARED").expect("GANGLION_SHARED names the test data");
    Path::new(&shared).join("data/routes").join(name).display().to_string()
}

#[test]
#[ignore = "needs GANGLION_SHARED"]
fn lru_and_belady_have_their_published_hit_rates() {
    for (name, mib) in [("qwen", 4000), ("gptoss", 3000)] {
        let recording = Arc::new(Recording::open(shared(&format!("{name}.route.csv"))).unwrap());
        let curve = fs::read_to_string(shared(&format!("{name}.curve.csv"))).unwrap();
        for policy in ["lru", "belady"] {
            let row = curve.lines().find_map(|row| row.strip_prefix(&format!("{mib},{policy},")));
            let published: f64 = row.unwrap().split(',').next().unwrap().parse().unwrap();
            let ours = 100.0 * play(&recording, policy, Some(mib << 20)).all.hit_rate();
            println!("{name}, {policy}: {ours:.3}% against {published}%");
            assert!((ours - published).abs() < 0.01);
        }
    }
}

#[test]
#[ignore = "needs GANGLION_SHARED"]
fn the_default_policy_closes_much_of_the_gap_to_the_optimum() {
    let mut closed = Vec::new();
    for name in ["qwen", "gptoss"] {
        let recording = Arc::new(Recording::open(shared(&format!("{name}.route.csv"))).unwrap());
        let whole: u64 = recording.geometry.clusters.iter().map(|cluster| cluster.bytes).sum();
        for percent in [5, 10, 15, 20, 25] {
            let [lru, default, belady] = ["lru", "default", "belady"].map(|policy| {
                let decode = play(&recording, policy, Some(whole * percent / 100)).decode;
                (decode.lookups - decode.hits) as f64
            });
            println!("{name} at {percent}%: {lru}, {default} and {belady} misses");
            closed.push((lru - default) / (lru - belady));
        }
    }
    let mean = closed.iter().sum::<f64>() / closed.len() as f64;
    println!("closed: {closed:.3?}, {mean:.3} on average");
    assert!(mean >= 0.28);
}
