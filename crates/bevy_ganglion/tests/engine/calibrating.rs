//! Sparse models, whose neurons are profiled and sorted as they are converted.

use std::{
    fs,
    path::Path,
    sync::{Arc, Mutex},
};

use bevy_ganglion::{Cancel, ConversionStage, EngineBuilder, ErrorKind, Observer, prelude::*};
use ganglion_model::Pack;

use crate::support::*;

const TEXT: &str = "The ferry left at ten past six, when the harbour was still grey.";

fn engine(pack: &Path) -> EngineBuilder {
    Engine::builder(pack).memory(Bytes::mib(64))
}

fn logit_bits(builder: EngineBuilder) -> Vec<u32> {
    let mut engine = builder.build().unwrap();
    let tokens = engine.tokenizer().encode(TEXT).unwrap();
    let scores = engine.score(&tokens, 0).unwrap();
    scores.flat_map(|it| it.unwrap().values().to_vec()).map(f32::to_bits).collect()
}

fn files(cache: &Cache) -> Vec<String> {
    let names = fs::read_dir(&cache.0).unwrap().map(|entry| entry.unwrap().file_name());
    names
        .map(|name| name.into_string().unwrap())
        .filter(|name| !name.ends_with(".origin"))
        .collect()
}

fn is_profiled(builder: EngineBuilder) -> bool {
    builder.inspect().unwrap().sparsity.unwrap().firing.is_some()
}

/// Cancels as soon as `stage` starts.
fn cancelled_at(builder: EngineBuilder, stage: ConversionStage) -> EngineBuilder {
    let cancel = Cancel::new();
    builder.cancel_on(cancel.clone()).on_progress(move |progress| {
        if progress.stage == stage {
            cancel.cancel();
        }
    })
}

#[test]
fn sorting_changes_no_bit_and_puts_the_most_needed_neurons_first() {
    for (model, has_predictor) in [("tiny-bamboo", false), ("tiny-turbosparse-mixtral", true)] {
        let cache = Cache::new();
        let (plain, sorted) = (cache.path("plain.pack"), cache.path("sorted.pack"));
        cache.builder(model).without_calibration().write_pack(&plain).unwrap();
        cache.builder(model).calibration(TEXT).write_pack(&sorted).unwrap();
        assert_eq!(files(&cache).len(), 2);
        assert!(!is_profiled(engine(&plain)));

        let manifest = Pack::open(&sorted).unwrap().manifest().clone();
        let ffn = manifest.architecture.layers[0].ffn;
        let counts = vec![vec![0_u32; ffn.experts() * ffn.neurons]; manifest.layout.layers.len()];
        let counts = Arc::new(Mutex::new(counts));
        let seen = Arc::clone(&counts);
        let observer = Observer::new(move |row| {
            let mask = if has_predictor { row.predicted } else { row.fired };
            let counts = &mut seen.lock().unwrap()[row.layer][row.expert * ffn.neurons..];
            (0..ffn.neurons).for_each(|i| counts[i] += (mask[i / 64] >> (i % 64)) as u32 & 1);
        });
        let bits = logit_bits(engine(&sorted).observe(observer));
        assert!(bits == logit_bits(engine(&plain)), "{model}");

        let tokens = bits.len() / manifest.architecture.vocab;
        for (layer, counts) in manifest.layout.layers.iter().zip(&*counts.lock().unwrap()) {
            assert!(counts.chunks(ffn.neurons).all(|expert| expert.iter().rev().is_sorted()));
            assert!(layer.firing.first() > layer.firing.last());
            for (counts, rate) in counts.chunks(layer.clusters[0].neurons).zip(&layer.firing) {
                let share = counts.iter().sum::<u32>() as f32 / (counts.len() * tokens) as f32;
                assert!((share - rate).abs() < 1e-6, "{share} is not {rate}");
            }
        }
    }
}

#[test]
fn a_first_use_that_is_cancelled_is_finished_by_the_next() {
    let cache = Cache::new();
    let builder = || cache.builder("tiny-turbosparse");
    let error = cancelled_at(builder(), ConversionStage::Profiling).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert!(files(&cache).len() == 1 && !is_profiled(builder()));

    let stages = || {
        let (sender, seen) = std::sync::mpsc::channel();
        let watched = builder().on_progress(move |progress| {
            if progress.done == progress.total {
                sender.send(progress.stage).unwrap();
            }
        });
        drop(watched.build().unwrap());
        seen.try_iter().collect::<Vec<_>>()
    };
    assert_eq!(stages(), [ConversionStage::Profiling, ConversionStage::Reordering]);
    assert!(files(&cache).len() == 1 && is_profiled(builder()));
    assert_eq!(stages(), []);
}

#[test]
fn a_pack_that_is_cancelled_leaves_the_old_file_and_no_other() {
    let cache = Cache::new();
    let path = cache.path("model.pack");
    fs::write(&path, "old").unwrap();
    for stage in [ConversionStage::Profiling, ConversionStage::Reordering] {
        let builder = cancelled_at(cache.builder("tiny-bamboo").calibration(TEXT), stage);
        assert_eq!(builder.write_pack(&path).unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(files(&cache), ["model.pack"]);
        assert_eq!(fs::read(&path).unwrap(), b"old");
    }
}

#[test]
fn a_pack_is_profiled_only_on_request_and_then_in_place_or_into_parts() {
    let cache = Cache::new();
    let path = cache.path("model.pack");
    cache.builder("tiny-bamboo").without_calibration().write_pack(&path).unwrap();
    engine(&path).write_pack(&path).unwrap();
    drop(engine(&path).build().unwrap());
    assert!(!is_profiled(engine(&path)));

    let parts = engine(&path).calibration(TEXT).write_pack_parts(cache.path("set"), Bytes::mib(1));
    let parts = parts.unwrap();
    engine(&path).calibration(TEXT).write_pack(&path).unwrap();
    assert!(is_profiled(engine(&path)));
    assert_eq!(Pack::open(&parts[0]).unwrap().manifest(), Pack::open(&path).unwrap().manifest());
    assert_eq!(files(&cache).len(), 1 + parts.len());
}

#[test]
fn what_cannot_be_profiled_is_refused_before_anything_is_written() {
    let cache = Cache::new();
    let gguf = cache.path("model.gguf");
    fs::copy(asset("tiny-relu.powerinfer.gguf"), &gguf).unwrap();
    let other = cache.path("model.pack");
    for (builder, path, words) in [
        (cache.builder("tiny-llama").calibration(TEXT), &other, "not a sparse model"),
        (cache.builder("tiny-bamboo").calibration(""), &other, "text is empty"),
        (cache.builder("tiny-bamboo").memory(Bytes::mib(1)), &other, "without calibration"),
        (cache.builder("tiny-bamboo"), &cache.path(""), "not a file"),
        (engine(&gguf).cache_folder(cache.path("")), &gguf, "would replace the model"),
    ] {
        let message = builder.write_pack(path).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        assert_eq!(files(&cache), ["model.gguf"]);
    }
}
