//! The headers and the shapes of a model.

use std::fs;

use ganglion_model::checksum;
use serde_json::{Map, json};

use crate::support::Sandbox;

const HUGE: u64 = 1 << 40;

fn name(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn gguf(tensors: u64, keys: u64, rest: &[u8]) -> Vec<u8> {
    [b"GGUF\x03\0\0\0".as_slice(), &tensors.to_le_bytes(), &keys.to_le_bytes(), rest].concat()
}

/// A type, and a length: how a string starts, and also the items of an array.
fn counted(kind: u32, len: u64) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &len.to_le_bytes()].concat()
}

#[test]
fn a_gguf_header() {
    const ARRAY: [u8; 4] = 9_u32.to_le_bytes();
    let value = |value: &[u8]| gguf(0, 1, &[&name("key"), value].concat());
    let llama = [name("general.architecture"), counted(8, 5), b"llama".into()].concat();
    let sandbox = Sandbox::new();
    for (header, words) in [
        (gguf(HUGE, 0, &[]), "tensors, and the limit is 65536"),
        (gguf(0, HUGE, &[]), "keys, and the limit is 4096"),
        (gguf(0, 1, &HUGE.to_le_bytes()), "a name, and the limit is 1024"),
        (value(&counted(8, 200 << 20)), "a string, and the limit is 33554432"),
        (value(&[ARRAY.into(), counted(0, 128 << 20)].concat()), "runs past 128 MiB"),
        (value(&[ARRAY.into(), counted(9, 1).repeat(100_000)].concat()), "more than 4 deep"),
        (gguf(1, 1, &[llama.clone(), name("t"), counted(5, 0)].concat()), "the limit is 4"),
    ] {
        sandbox.write_huge("m.gguf", &header);
        sandbox.capped("inspect m.gguf").assert_refused(1, &["m.gguf", words]);
    }

    // Zeros are tensors without a name or a dimension.
    let split = [llama, name("split.count"), 2_u32.to_le_bytes().into(), vec![2, 0]].concat();
    sandbox.write_huge("m-00001-of-00002.gguf", &gguf(1, 2, &split));
    sandbox.write_huge("m-00002-of-00002.gguf", &gguf(65_536, 0, &[]));
    sandbox.capped("inspect m-00001-of-00002.gguf").assert_refused(1, &["more than 65536 tensors"]);
}

#[test]
fn the_files_of_a_checkpoint() {
    let header = [&(200_u64 << 20).to_le_bytes()[..], b"{"].concat();
    for (file, start, words) in [
        ("model.safetensors", &header[..], "the limit is 32 MiB"),
        ("model.safetensors.index.json", b"{", "over 32 MiB"),
        ("config.json", b"{", "over 2 MiB"),
        ("tokenizer.json", b"{", "over 128 MiB"),
        ("chat_template.jinja", b"{", "over 128 MiB"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write_huge(&format!("llama/{file}"), start);
        if file.contains("index") {
            std::fs::remove_file(sandbox.path("llama/model.safetensors")).unwrap();
        }
        sandbox.capped("inspect llama").assert_refused(1, &[file, words]);
    }

    let sandbox = Sandbox::new();
    std::fs::remove_file(sandbox.path("llama/model.safetensors")).unwrap();
    let shards: Map<_, _> = (0..4097).map(|it| (it.to_string(), it.to_string().into())).collect();
    sandbox.write("llama/model.safetensors.index.json", json!({"weight_map": shards}).to_string());
    sandbox.capped("inspect llama").assert_refused(1, &["shards is 4097", "4096"]);
    sandbox.write("llama/config.json", format!("{{\"a\": {}", "[".repeat(100_000)));
    sandbox.capped("inspect llama").assert_refused(1, &["config.json", "recursion limit"]);
}

#[test]
fn the_shapes_of_a_model() {
    let sandbox = Sandbox::new();
    let config = fs::read(sandbox.path("llama/config.json")).unwrap();
    let mut config: Map<_, _> = serde_json::from_slice(&config).unwrap();
    config.insert("model_type".into(), "mixtral".into());
    config
        .extend([("num_local_experts".into(), 2.into()), ("num_experts_per_tok".into(), 1.into())]);
    for (key, limit) in [
        ("num_hidden_layers", "1024"),
        ("vocab_size", "2097152"),
        ("hidden_size", "65536"),
        ("intermediate_size", "262144"),
        ("num_attention_heads", "1024"),
        ("head_dim", "512"),
        ("num_local_experts", "4096"),
        ("max_position_embeddings", "1073741824"),
    ] {
        let mut config = config.clone();
        config.insert(key.into(), 2_000_000_000.into());
        sandbox.write("llama/config.json", json!(config).to_string());
        sandbox.capped("inspect llama").assert_refused(1, &["config.json", limit]);
    }
}

#[test]
fn the_index_of_a_pack() {
    let fields = [4096_u64, 200 << 20, 256 << 20].map(u64::to_le_bytes);
    let header = [b"GANGPACK\x03\0\0\0\0\0\0\0", fields.as_flattened()].concat();
    let sandbox = Sandbox::new();
    sandbox.write_huge("m.pack", &[&header[..], &checksum(&header).to_le_bytes()].concat());
    sandbox.capped("inspect m.pack").assert_refused(1, &["m.pack", "16 MiB"]);
}

/// A debug build sets 40 MiB aside, so these files have 20 to be parsed in.
#[test]
fn no_file_is_parsed_past_the_budget() {
    let zeros = |count| format!("{{\"padding\": [{}0],", "0,".repeat(count));
    for (file, count) in [("config.json", 900_000), ("tokenizer.json", 12_000_000)] {
        let sandbox = Sandbox::new();
        let text = std::fs::read_to_string(sandbox.path("llama").join(file)).unwrap();
        sandbox.write(&format!("llama/{file}"), text.replacen('{', &zeros(count), 1));
        for model in ["llama", "llama.pack"] {
            let refusal = sandbox.run(&format!("run {model} -p Hi -n 1 --memory 60MiB"));
            refusal.assert_refused(1, &["too small", "reading", file.trim_end_matches(".json")]);
            let least = refusal.stderr.rsplit(' ').next().unwrap().trim();
            let reply = sandbox.json(&format!("run {model} -p Hi -n 1 --memory {least}"));
            let least: bevy_ganglion::Bytes = least.parse().unwrap();
            crate::support::assert_peak_within(&reply, least.0);
            if file == "config.json" {
                break;
            }
            sandbox.run("pack llama -o llama.pack").succeeded();
        }
    }
}
