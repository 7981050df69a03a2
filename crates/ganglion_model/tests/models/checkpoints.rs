//! Folders of safetensors, as they are really found.

use std::fs;

use ganglion_model::{Embedding, Quant, Source, Table};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{fixtures::*, writers::Safetensors};

const LLAMA: &str = "tiny-llama";
const GRANITE: &str = "tiny-granite";

#[test]
fn shards_are_read_by_their_index_and_strays_are_not() {
    let folder = copy_of(LLAMA);
    Safetensors::shard(folder.path());
    fs::write(folder.path().join("consolidated.safetensors"), "stray").unwrap();
    assert_same_model(&folder, LLAMA);
    assert_same_model(folder.path().join("model-00002-of-00002.safetensors"), LLAMA);

    fs::remove_file(folder.path().join("model-00002-of-00002.safetensors")).unwrap();
    assert_refused(&folder, "model-00002-of-00002.safetensors: not found");
}

#[test]
fn a_shard_outside_the_folder_is_refused() {
    let folder = copy_of(LLAMA);
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    for shard in ["../model.safetensors", "a/../../model.safetensors", "/model", "..\\model"] {
        let index = json!({"weight_map": {"lm_head.weight": shard}});
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        assert_refused(&folder, "outside its folder");
    }
}

#[test]
fn a_shard_with_too_long_a_name_is_refused() {
    let folder = copy_of(LLAMA);
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let index = json!({"weight_map": {"lm_head.weight": "x".repeat(1025)}});
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    assert_refused(&folder, "over 1024 bytes");
}

#[test]
fn the_shards_are_listed_however_their_index_is_spelled() {
    let index = r#"{"metadata": {"loss": NaN, "by": "no.bin", "weight_map": {"a": "no.bin"}},
        "weight\u005fmap": {"no.bin": "a.bin", "}\":\\": "\u00e9\/é.bin", "b": "../no.bin", "c": "a.bin"},
        "note": "weight_map", "more": {"a": "no.bin"}}"#;
    let marked = format!("\u{feff}{index}");
    let folder = TempDir::new().unwrap();
    for bytes in [
        index.as_bytes().to_vec(),
        marked.as_bytes().to_vec(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        index.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        index.split_once("\"c\"").unwrap().0.into(),
    ] {
        fs::write(folder.path().join("model.safetensors.index.json"), bytes).unwrap();
        let mut files = Source::open(&folder).unwrap().files();
        files.retain(|file| file.extension().is_some_and(|it| it == "bin"));
        assert_eq!(files, ["a.bin", "é/é.bin"].map(|name| folder.path().join(name)));
    }
}

#[cfg(unix)]
#[test]
fn links_spaces_accents_and_a_trailing_slash_load() {
    let (blobs, parent) = (copy_of(LLAMA), TempDir::new().unwrap());
    let snapshot = parent.path().join("mon modèle");
    fs::create_dir(&snapshot).unwrap();
    for name in files_in(blobs.path()) {
        let blob = blobs.path().join(format!("{name}.blob"));
        fs::rename(blobs.path().join(&name), &blob).unwrap();
        std::os::unix::fs::symlink(blob, snapshot.join(name)).unwrap();
    }
    assert_same_model(parent.path().join("mon modèle/"), LLAMA);
    assert_same_model(snapshot.join("model.safetensors"), LLAMA);
}

#[cfg(unix)]
#[test]
fn a_read_only_folder_loads_and_is_not_written_to() {
    use std::os::unix::fs::PermissionsExt;

    let folder = copy_of(LLAMA);
    let set_mode = |mode| fs::set_permissions(&folder, fs::Permissions::from_mode(mode)).unwrap();
    // Permissions do not stop root, but even a file that came and went would show in this time.
    let modified = || fs::metadata(&folder).unwrap().modified().unwrap();
    let before = modified();
    set_mode(0o555);
    assert_same_model(&folder, LLAMA);
    set_mode(0o755);
    assert_eq!(modified(), before);
}

#[test]
fn a_config_reads_the_same_in_any_encoding() {
    let folder =
        configured(LLAMA, json!({"sliding_window": null, "mlp_bias": null, "new_key": [1]}));
    let path = folder.path().join("config.json");
    let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace(',', ",\r\n"));
    let little = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [text.into_bytes(), little, big] {
        fs::write(&path, bytes).unwrap();
        assert_same_model(&folder, LLAMA);
    }
}

#[test]
fn the_spellings_of_transformers_5_load() {
    let rope = json!({"rope_type": "default", "rope_theta": 50000.0});
    let folder = configured(GRANITE, json!({"rope_theta": null, "rope_parameters": rope}));
    Safetensors::edit(&folder, |file| {
        file.rename(|name| {
            name.replace("input_linear.weight", "experts.gate_up_proj")
                .replace("output_linear.weight", "experts.down_proj")
                .replace("router.layer", "router")
        });
    });
    assert_same_model(&folder, GRANITE);
}

#[test]
fn the_text_model_of_a_larger_checkpoint_loads() {
    let mut text: Value =
        serde_json::from_slice(&fs::read(asset("tiny-llama/config.json")).unwrap()).unwrap();
    text["num_nextn_predict_layers"] = 1.into();
    let folder =
        configured(LLAMA, json!({"model_type": "llava", "hidden_size": 7, "text_config": text}));
    Safetensors::edit(&folder, |file| {
        file.duplicate("model.norm.weight", "model.layers.3.mtp_norm.weight");
        file.duplicate("model.norm.weight", "model.layers.0.self_attn.rotary_emb.inv_freq");
        file.rename(|name| format!("language_model.{name}"));
        file.0.insert("vision_tower.ids".to_owned(), (json!("I64"), json!([1]), vec![0; 8]));
    });
    assert_same_model(&folder, LLAMA);
}

#[test]
fn a_tied_table_is_the_same_under_either_name_or_both() {
    let folder = copy_of(GRANITE);
    Safetensors::edit(&folder, |file| {
        file.duplicate("model.embed_tokens.weight", "lm_head.weight");
    });
    let (once, twice) = (Converted::new(asset(GRANITE), None), Converted::new(&folder, None));
    let (layout, twice_layout) = (&once.pack.manifest().layout, &twice.pack.manifest().layout);
    let Embedding::Table(Table { extent, tensor, .. }) = twice_layout.embedding else {
        panic!("no table")
    };
    assert!(twice.rows(extent, tensor) == once.rows(layout.fixed, layout.output));
    assert_eq!(twice_layout.fixed_checksum, layout.fixed_checksum);

    Safetensors::edit(&folder, |file| _ = file.0.remove("model.embed_tokens.weight"));
    assert_same_model(&folder, GRANITE);
}

#[test]
fn settings_that_cannot_be_honoured_are_refused_by_name() {
    for (changes, words) in [
        (
            json!({"model_type": "mamba"}),
            "`mamba` is not supported. Choose a model of one of these: llama",
        ),
        (json!({"quantization_config": {"quant_method": "gptq"}}), "gptq"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"mlp_bias": true}), "mlp_bias"),
        (json!({"sliding_window": 16}), "sliding_window"),
        (json!({"attention_bias": false}), "attention_bias"),
        (json!({"hidden_size": "64"}), "`hidden_size` is \"64\""),
        (json!({"intermediate_size": 128}), "but the settings make it"),
        (json!({"num_hidden_layers": 4}), "lacks the query bias of layer 3"),
        (json!({"num_hidden_layers": 3_000_000_000_u32}), "number of layers"),
        (json!({"num_attention_heads": 0}), "number of heads"),
        (json!({"num_key_value_heads": 3}), "cannot share"),
        (json!({"head_dim": 47}), "head size"),
        (json!({"rope_theta": 0}), "RoPE frequency"),
    ] {
        assert_refused(configured(LLAMA, changes), words);
    }
    assert_refused(
        configured(GRANITE, json!({"tie_word_embeddings": false})),
        "lacks the output matrix",
    );
    assert_refused(configured(GRANITE, json!({"num_experts_per_tok": 13})), "active experts");
}

#[test]
fn a_tensor_of_unknown_use_or_type_is_refused() {
    let folder = copy_of(LLAMA);
    Safetensors::edit(&folder, |file| {
        file.0.get_mut("lm_head.weight").unwrap().0 = json!("I16");
    });
    assert_refused(&folder, "I16");

    let folder = copy_of(LLAMA);
    let name = "model.layers.1.self_attn.q_norm.weight";
    Safetensors::edit(&folder, |file| file.duplicate("model.norm.weight", name));
    assert_refused(&folder, name);
}

#[test]
fn what_stands_in_for_a_file_is_named() {
    let whole = fs::read(asset("tiny-llama/model.safetensors")).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    for (file, bytes, words) in [
        ("model.safetensors", &pointer[..], "Git LFS pointer"),
        ("tokenizer.json", pointer, "tokenizer.json: this is a Git LFS pointer"),
        ("config.json", b"\n<!DOCTYPE html><html>", "HTML page"),
        ("config.json", b"{\"model_type\": ", "line 1"),
        ("model.safetensors", b"", "empty"),
        ("model.safetensors", &whole[..5], "truncated"),
        ("model.safetensors", &whole[..500], "truncated"),
        ("model.safetensors", &whole[..whole.len() - 1], "truncated"),
        ("model.safetensors", b"\xff\xff\xff\xff\0\0\0\0{}", "claims to be 4294967295 bytes"),
    ] {
        let folder = copy_of(LLAMA);
        fs::write(folder.path().join(file), bytes).unwrap();
        assert_refused(&folder, words);
    }
}

#[test]
fn a_shape_that_overflows_is_refused() {
    let folder = copy_of(LLAMA);
    Safetensors::edit(&folder, |file| {
        file.0.get_mut("lm_head.weight").unwrap().1 = json!([u64::MAX, 64]);
    });
    assert_refused(&folder, "do not suit its shape");
}

#[test]
fn what_is_no_model_is_refused_with_what_would_be() {
    let folder = copy_of(LLAMA);
    assert_refused(folder.path().join("absent"), "absent: not found");
    assert_refused("models/absent.gguf", "Check the path");
    assert_refused(folder.path().join("config.json"), "not a model file");
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    fs::write(folder.path().join("pytorch_model.bin"), b"PK\x03\x04").unwrap();
    assert_refused(&folder, "pytorch_model.bin is not supported");
    assert_refused(TempDir::new().unwrap(), "there is no config.json");
}

#[test]
fn text_files_need_no_weights_and_no_known_architecture() {
    let folder = configured(LLAMA, json!({"model_type": "mamba"}));
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let files = open(&folder).unwrap().text_files().unwrap();
    assert_eq!(files.len(), 4);
    for (name, bytes) in files {
        assert_eq!(bytes, fs::read(folder.path().join(name)).unwrap());
    }
}

#[test]
fn sentencepiece_s_files_are_taken_only_in_place_of_a_tokenizer_json() {
    let folder = copy_of(LLAMA);
    let names = ["tokenizer.model", "added_tokens.json"];
    names.iter().for_each(|name| fs::write(folder.path().join(name), "{}").unwrap());
    let taken = || {
        let files = Converted::new(&folder, None).pack.text_files().unwrap();
        names.map(|name| files.contains_key(name))
    };
    assert_eq!(taken(), [false; 2]);
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    assert_eq!(taken(), [true; 2]);
}

#[test]
fn the_manifest_is_known_before_conversion() {
    let source = open(asset(GRANITE)).unwrap();
    for &quant in Quant::ALL {
        let (before, after) =
            (source.manifest(Some(quant)).unwrap(), Converted::of(&source, Some(quant)));
        let after = after.pack.manifest();
        assert_eq!(before.architecture, after.architecture);
        assert!(before.layout.extents().map(|at| at.0).eq(after.layout.extents().map(|at| at.0)));
    }
}

#[test]
fn the_single_file_wins_over_old_shards_as_in_transformers() {
    let folder = copy_of(LLAMA);
    Safetensors::edit(&folder, |old| _ = old.0.remove("model.norm.weight"));
    Safetensors::shard(folder.path());
    let weights = "model.safetensors";
    fs::copy(asset(LLAMA).join(weights), folder.path().join(weights)).unwrap();
    assert_same_model(&folder, LLAMA);
    assert_refused(
        configured(LLAMA, json!({"transformers_weights": "b.safetensors"})),
        "b.safetensors",
    );
}

#[test]
fn weights_that_would_be_passed_over_are_refused() {
    let folder = copy_of(LLAMA);
    fs::write(folder.path().join("adapter_config.json"), "{}").unwrap();
    assert_refused(&folder, "adapters are not supported");
    assert_refused(configured(LLAMA, json!({"num_hidden_layers": 2})), "counts only 2 layers");
    let one_head = json!({"num_hidden_layers": 1, "num_nextn_predict_layers": 1});
    assert_refused(configured(LLAMA, one_head), "`model.layers.2.");
}

#[test]
fn pythons_words_for_numbers_are_not_damage() {
    let with = |settings: &str| {
        let folder = copy_of(LLAMA);
        let path = folder.path().join("config.json");
        let config = fs::read_to_string(&path).unwrap();
        fs::write(path, format!("{}, {settings}}}", config.trim_end().strip_suffix('}').unwrap()))
            .unwrap();
        folder
    };
    let unread = with(r#""note": "a \" NaN \\", "limits": [-Infinity, NaN, Infinity]"#);
    assert_same_model(&unread, LLAMA);
    assert_refused(with(r#""rms_norm_eps": NaN"#), "`rms_norm_eps` is \"NaN\", not a number");
}
