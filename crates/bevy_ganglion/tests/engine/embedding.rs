use std::{fs, path::PathBuf};

use bevy_ganglion::{ErrorKind, Pooling, Quant, prelude::*};
use safetensors::SafeTensors;
use serde_json::json;

use crate::support::*;

/// The texts, and what `transformers` or `sentence-transformers` made of them.
fn reference(name: &str) -> (Vec<String>, Vec<Vec<f32>>) {
    let bytes = fs::read(asset("reference/embeddings.safetensors")).unwrap();
    let header = SafeTensors::read_metadata(&bytes).unwrap().1;
    let texts = serde_json::from_str(&header.metadata().as_ref().unwrap()["texts"]).unwrap();
    let tensor = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    let values: Vec<_> =
        tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    (texts, values.chunks(tensor.shape()[1]).map(<[f32]>::to_vec).collect())
}

/// Both are of unit length, so the cosine is 1 less half of the squared distance.
fn least_cosine(engine: &Engine, name: &str) -> f64 {
    let (texts, expected) = reference(name);
    let found = engine.embed(&texts).unwrap();
    assert_eq!((found.len(), found[0].len()), (texts.len(), expected[0].len()));
    let distance = |(own, theirs): (&Embedding, &Vec<f32>)| {
        own.iter().zip(theirs).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>()
    };
    1.0 - found.iter().zip(&expected).map(distance).fold(0.0, f64::max) / 2.0
}

/// A copy of a folder of `assets/`, with some files written over.
fn variant(cache: &Cache, folder: &str, files: &[(&str, &[u8])]) -> PathBuf {
    let copy = tempfile::tempdir_in(&cache.0).unwrap().keep();
    fs::create_dir(copy.join("1_Pooling")).unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        let own = Some(asset(folder).join(name)).filter(|path| path.exists());
        fs::copy(own.unwrap_or_else(|| asset("tiny-llama").join(name)), copy.join(name)).unwrap();
    }
    files.iter().for_each(|(name, bytes)| fs::write(copy.join(name), bytes).unwrap());
    copy
}

#[test]
fn an_embedding_model_gives_what_sentence_transformers_does() {
    let engine = Cache::new().builder("tiny-embedding").quant(Quant::F16).build().unwrap();
    assert!(least_cosine(&engine, "tiny-embedding.own") > 0.99999);
}

#[test]
fn each_kind_of_layer_pools_as_transformers_does() {
    let cache = Cache::new();
    for model in ["tiny-llama", "tiny-granite", "families/qwen35", "families/gemma4"] {
        for (pooling, name) in [(Pooling::Mean, "mean"), (Pooling::LastToken, "last")] {
            let folder = variant(&cache, model, &[]);
            let builder =
                cache.builder(folder.to_str().unwrap()).quant(Quant::F16).pooling(pooling);
            let cosine = least_cosine(&builder.build().unwrap(), &format!("{model}.{name}"));
            assert!(cosine > 0.99999, "{model}, {name}: {cosine}");
        }
    }
}

#[test]
#[ignore = "downloads a model"]
fn a_real_model_pools_as_transformers_does() {
    const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
    for (pooling, name) in [(Pooling::Mean, "mean"), (Pooling::LastToken, "last")] {
        let builder =
            Engine::builder(MODEL).quant(Quant::F16).memory(Bytes::mib(512)).pooling(pooling);
        let cosine = least_cosine(&builder.build().unwrap(), &format!("{MODEL}.{name}"));
        assert!(cosine > 0.999, "{name}: {cosine}");
    }
}

#[test]
fn the_pooling_is_the_one_that_the_files_name() {
    let cache = Cache::new();
    let engine = |files: &[(&str, &[u8])]| {
        let folder = variant(&cache, "tiny-llama", files);
        cache.builder(folder.to_str().unwrap()).quant(Quant::F16).build().unwrap()
    };
    let with_config = |text: &str| engine(&[("1_Pooling/config.json", text.as_bytes())]);
    let flags =
        "\u{feff}{\r\n\"pooling_mode_mean_tokens\": false,\r\n\"pooling_mode_lasttoken\": true}";
    for (engine, name) in [
        (engine(&[]), "mean"),
        (with_config(flags), "last"),
        (with_config(r#"{"pooling_mode": ["lasttoken"]}"#), "last"),
        (with_config(r#"{"pooling_mode": "mean", "pooling_mode_lasttoken": true}"#), "mean"),
    ] {
        assert!(least_cosine(&engine, &format!("tiny-llama.{name}")) > 0.99999, "{name}");
    }

    let dense = json!([{"type": "sentence_transformers.models.Dense"}]).to_string();
    for (engine, cause) in [
        (with_config(r#"{"pooling_mode_cls_token": true}"#), "cls_token"),
        (with_config(r#"{"pooling_mode": ["mean", "max"]}"#), "mean+max"),
        (engine(&[("modules.json", dense.as_bytes())]), "Dense"),
    ] {
        let error = engine.embed(["Ale"]).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(cause),
            "{error}"
        );
        Expected::of("tiny-llama").assert_reply_of(&engine);
    }
}

#[test]
fn a_gguf_file_names_its_pooling() {
    // Two keys of this many bytes in all, so that the tensors stay aligned.
    const ENTRY: usize = 64;
    let (cache, mut bytes) = (Cache::new(), fs::read(asset("tiny-llama.gguf")).unwrap());
    let entry = |key: &str, value: u32| {
        [
            &(key.len() as u64).to_le_bytes(),
            key.as_bytes(),
            &4_u32.to_le_bytes(),
            &value.to_le_bytes(),
        ]
        .concat()
    };
    let pooling = entry("llama.pooling_type", 3);
    let padding = entry(&"x".repeat(ENTRY - pooling.len() - 16), 0);
    bytes[16] += 2;
    bytes.splice(24..24, [pooling, padding].concat());
    fs::write(cache.path("last.gguf"), bytes).unwrap();
    for in_place in [true, false] {
        let builder = cache.builder(cache.path("last.gguf").to_str().unwrap()).in_place(in_place);
        assert!(least_cosine(&builder.build().unwrap(), "tiny-llama.last") > 0.99999);
    }
}

#[test]
fn an_embedding_has_the_same_bits_alone_in_a_batch_and_in_the_least_budget() {
    let cache = Cache::new();
    let long = "The guild has bricked up the mine. ".repeat(12);
    let texts: Vec<_> = (0..70).map(|index| format!("{} {index}", &long[..6 * index])).collect();
    for model in ["tiny-granite.gguf", "families/qwen35.gguf", "families/gemma4.gguf"] {
        for pooling in [Pooling::Mean, Pooling::LastToken] {
            let builder = || cache.builder(model).context(400).pooling(pooling);
            let least = builder().inspect().unwrap().memory.least;
            let crowded = builder().memory(least).prefill_chunk(23).build().unwrap();
            let beside = crowded.generate(Request::user("Hello").max_tokens(40).ignore_end(true));
            let batch = crowded.embed(&texts).unwrap();
            assert_eq!(beside.unwrap().finish().unwrap().tokens.len(), 40);
            for index in [0, 17, 63, 69] {
                let alone = builder().threads(1).build().unwrap().embed([&texts[index]]).unwrap();
                assert_eq!(alone[0], batch[index], "{model}, {pooling:?}, text {index}");
            }
        }
    }
}

#[test]
fn a_text_that_cannot_be_embedded_is_named() {
    let engine = Cache::new().builder("tiny-granite.gguf").context(64).build().unwrap();
    let error = engine.embed(["Ale", &"#".repeat(100)]).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::PromptTooLong { tokens: 100, .. }));
    assert!(error.to_string().starts_with("text 1: "), "{error}");
    let appends = Cache::new().builder("tiny-embedding").build().unwrap();
    assert_eq!(appends.embed([""]).unwrap_err().kind(), ErrorKind::InvalidInput);
    // As ten tokens of text, and not as the one control token.
    let error = engine.embed(["<|im_end|>".repeat(10)]).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::PromptTooLong { .. }));
}
