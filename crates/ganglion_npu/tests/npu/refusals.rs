//! What is missing or malformed gives an error that names it, and nothing is printed.

use std::{env, fs, path::PathBuf};

use ganglion_kernels::Format::*;
use ganglion_model::{
    Activation,
    ClusterLayout::{Bundles, Panels},
};
use ganglion_npu::{Block, Error, Options, Provider, open};

use crate::support::{Sample, alone, has, on_cpu};

fn refusal(provider: Provider, change: impl FnOnce(&mut Options)) -> String {
    let mut options = Options::new(provider);
    change(&mut options);
    open(&options).err().expect("it opened").to_string()
}

#[track_caller]
fn assert_says(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_missing_or_wrong_library_is_named_and_the_right_one_still_opens() {
    let test = || {
        let folder = tempfile::tempdir().unwrap();
        let text = folder.path().join("text.so");
        fs::write(&text, "not a library").unwrap();
        let mut paths = vec![folder.path().join("absent.so"), "libno_such_runtime.so".into(), text];
        if cfg!(all(target_os = "linux", target_env = "gnu")) {
            paths.push("libm.so.6".into());
        }
        for path in paths {
            let message = refusal(Provider::Cpu, |options| options.library = Some(path.clone()));
            assert_says(&message, &[path.to_str().unwrap(), "set ORT_DYLIB_PATH"]);
        }
        if env::var_os("ORT_DYLIB_PATH").is_some() {
            assert_eq!(open(&Options::new(Provider::Cpu)).unwrap().name(), "ONNX Runtime (CPU)");
        }
    };
    assert_eq!(alone("", |command| _ = command.env("ORT_DISABLE_TELEMETRY", "1"), test), "");
}

#[test]
fn a_missing_provider_is_named() {
    let test = || {
        if !cfg!(target_vendor = "apple") {
            assert_says(&refusal(Provider::CoreMl, |_| {}), &["CoreML provider is not available"]);
        }
        let runtime = env::var_os("ORT_DYLIB_PATH").map(PathBuf::from);
        for plugin in [Some("libno_such_plugin.so".into()), runtime] {
            let message = refusal(Provider::Qnn, |options| options.plugin = plugin);
            assert_says(&message, &["QNN provider is not available", "set GANGLION_QNN_PATH"]);
        }
    };
    if has("ORT_DYLIB_PATH") {
        assert_eq!(alone("", |_| {}, test), "");
    }
}

#[test]
fn the_library_is_not_even_looked_at_until_telemetry_is_settled() {
    let test = || {
        let library = Some(env::current_exe().unwrap());
        let message = refusal(Provider::Cpu, |options| options.library = library);
        assert_says(&message, &["ORT_DISABLE_TELEMETRY=1"]);
    };
    alone("", |command| _ = command.env_remove("ORT_DISABLE_TELEMETRY"), test);
}

#[test]
fn a_malformed_block_is_refused() {
    let Some(mut backend) = on_cpu(Provider::Cpu) else { return };
    let samples = [Panels, Bundles].map(|layout| Sample::new(layout, 64, &[(32, [Q4_0; 3])]));
    let [panels, bundles] = samples.each_ref().map(|sample| sample.borrowed()[0]);
    let mut cases = vec![(64, vec![]), (64, vec![panels, bundles])];
    for (cluster, bytes) in [panels, bundles] {
        let [mut empty, mut wider, mut beyond] = [cluster; 3];
        (empty.neurons, wider.neurons, beyond.down.offset) = (0, 64, u64::MAX);
        cases.extend([empty, wider, beyond].map(|cluster| (64, vec![(cluster, bytes)])));
        cases.extend([0, 32, usize::MAX].map(|hidden| (hidden, vec![(cluster, bytes)])));
        cases.push((64, vec![(cluster, &bytes[1..])]));
    }
    for (index, (hidden, clusters)) in cases.iter().enumerate() {
        let block = Block { activation: Activation::Relu, hidden: *hidden, clusters };
        assert!(matches!(backend.load(block), Err(Error::Invalid(_))), "case {index}");
        let streamed = samples[0].batch(1).through(|job| backend.run_streamed(block, job));
        assert!(matches!(streamed, Err(Error::Invalid(_))), "case {index}");
    }
}

#[test]
fn a_job_must_fit_a_graph_that_is_loaded() {
    let Some(mut backend) = on_cpu(Provider::Cpu) else { return };
    let sample = Sample::new(Panels, 64, &[(32, [Q4_0; 3])]);
    let block = Block { activation: Activation::Silu, hidden: 64, clusters: &sample.borrowed() };
    let graph = backend.load(block).unwrap();
    assert_eq!(sample.batch(0).through(|job| backend.run(graph, job)), Ok(vec![]));

    let mut batch = sample.batch(2);
    batch.scales.pop();
    let error = batch.through(|job| backend.run(graph, job)).unwrap_err();
    assert_says(&error.to_string(), &["63 scales", "2 rows"]);

    backend.unload(graph);
    backend.unload(graph);
    assert_ne!(backend.load(block).unwrap(), graph);
    let error = sample.batch(2).through(|job| backend.run(graph, job)).unwrap_err();
    assert_says(&error.to_string(), &["not loaded"]);
}
