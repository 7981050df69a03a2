//! GGUF files, whole, split and spoiled.

use std::fs;

use ganglion_model::{Part, Quant};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::{fixtures::*, writers::Gguf};

/// The file has no extension, as an Ollama blob has none.
fn saved(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn small() -> Gguf {
    Gguf::llama(32, 48, 64)
}

/// These matrices take several pieces each, and fill neither their last panel nor their last cluster.
#[test]
fn every_weight_lands_in_its_place() {
    let (hidden, head, neurons) = (1000, 104, 307);
    let file = saved(&Gguf::llama(hidden as u64, head as u64, neurons as u64).encode(32));
    let converted = Converted::new(&file, None);
    let layout = &converted.pack.manifest().layout;
    let run = |start: usize, len: usize| (start..start + len).map(|i| i as f32).collect::<Vec<_>>();

    let layer = &layout.layers[0];
    let halves = (0..2)
        .flat_map(|h| (0..head).step_by(2).chain((1..head).step_by(2)).map(move |i| h * head + i));
    assert!(
        converted
            .rows(layout.fixed, layer.weights[&Part::Key])
            .into_iter()
            .eq(halves.map(|row| run(row * hidden, hidden)))
    );
    assert!(
        converted.rows(layout.fixed, layer.weights[&Part::Value]).concat()
            == run(0, 2 * head * hidden)
    );

    assert!(layer.clusters.len() >= 6);
    for cluster in &layer.clusters {
        let (first, count) = (cluster.first_neuron, cluster.neurons);
        assert!(
            converted.rows(cluster.extent, cluster.up).concat()
                == run(first * hidden, count * hidden)
        );
        let columns = (0..hidden).map(|row| run(row * neurons + first, count));
        assert!(converted.rows(cluster.extent, cluster.down).into_iter().eq(columns));
    }
}

#[test]
fn alignment_and_splitting_change_nothing() {
    let plain = Converted::new(saved(&small().encode(32)), None);
    let aligned = saved(&small().set("general.alignment", json!(4096)).encode(4096));
    assert!(Converted::new(aligned, None).bytes == plain.bytes);

    let folder = TempDir::new().unwrap();
    let part = |index| folder.path().join(format!("model-0000{index}-of-00002.gguf"));
    let mut first = small();
    let second = Gguf { tensors: first.tensors.split_off(5), ..Gguf::default() };
    fs::write(part(1), first.set("split.count", json!(2)).encode(32)).unwrap();
    assert_refused(part(1), "model-00002-of-00002.gguf: not found");
    assert_refused(saved(&first.encode(32)), "one of 2 parts");
    fs::write(part(2), second.encode(32)).unwrap();
    assert!(Converted::new(part(1), None).bytes == plain.bytes);
    assert!(Converted::new(part(2), None).bytes == plain.bytes);
}

#[test]
fn rope_scaling_means_what_it_does_in_a_config() {
    for kind in ["linear", "yarn"] {
        let mut file = small();
        file.set("llama.rope.scaling.type", json!(kind))
            .set("llama.rope.scaling.factor", json!(4.0))
            .set("llama.rope.scaling.original_context_length", json!(256));
        let config = json!({"type": kind, "factor": 4.0, "original_max_position_embeddings": 256});
        let (file, folder) =
            (saved(&file.encode(32)), configured("tiny-llama", json!({"rope_scaling": config})));
        let ropes = |path| open(path).unwrap().manifest(None).unwrap().architecture.ropes;
        assert_eq!(ropes(file.path()), ropes(folder.path()));
    }
}

#[test]
fn the_tokenizer_keys_are_carried_as_json() {
    let mut file = small();
    file.set("tokenizer.chat_template", json!("\"é\"\n"))
        .set("general.name", json!("Phi-3"))
        .set("tokenizer.ggml.add_bos_token", json!(true));
    let scores =
        [&[9, 0, 0, 0, 6, 0, 0, 0][..], &2_u64.to_le_bytes(), &0.5_f32.to_le_bytes(), &[0; 4]];
    file.keys.insert("tokenizer.ggml.scores".to_owned(), scores.concat());
    let expected = json!({
        "tokenizer.chat_template": "\"é\"\n",
        "general.name": "Phi-3",
        "tokenizer.ggml.add_bos_token": true,
        "tokenizer.ggml.scores": [0.5, 0.0],
    });

    let packed =
        Converted::new(saved(&file.encode(32)), Some(Quant::F16)).pack.text_files().unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&packed["gguf_tokenizer.json"]).unwrap(), expected);
    let unknown = saved(&file.set("general.architecture", json!("mamba")).encode(32));
    assert_eq!(open(&unknown).unwrap().text_files().unwrap(), packed);
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let cases: [(fn(&mut Gguf), _); 11] = [
        (|file| _ = file.set("general.architecture", json!("mamba")), "`mamba`"),
        (|file| _ = file.set("llama.expert_count", json!(8)), "`expert_used_count` is not set"),
        (|file| _ = file.set("llama.rope.dimension_count", json!(24)), "rope.dimension_count"),
        (|file| _ = file.set("general.alignment", json!(0)), "general.alignment"),
        (|file| _ = file.keys.remove("llama.attention.head_count"), "head_count` is not set"),
        (|file| file.add_counting("blk.0.ffn_up.bias", &[64]), "blk.0.ffn_up.bias"),
        (|file| file.add_counting("output_norm.weight", &[32]), "second copy"),
        (|file| file.tensors[4].kind = 43, "is F8_E4M3, which is not supported"),
        (|file| file.add_counting("blk.0.ffn_up.scale", &[1]), "blk.0.ffn_up.scale"),
        (|file| _ = file.set("prism.hadamard.version", json!(1)), "Hadamard"),
        (|file| _ = file.tensors.remove(8), "lacks the up matrix of layer 0"),
    ];
    for (spoil, words) in cases {
        let mut file = small();
        spoil(&mut file);
        assert_refused(saved(&file.encode(32)), words);
    }
}

#[test]
fn what_stands_in_for_a_file_or_for_a_later_part_is_named() {
    let (folder, whole) = (TempDir::new().unwrap(), small().encode(32));
    let part = |index| folder.path().join(format!("model-0000{index}-of-00002.gguf"));
    let first = Gguf { tensors: Vec::new(), ..small() }.set("split.count", json!(2)).encode(32);
    fs::write(part(1), first).unwrap();
    for (bytes, words) in [
        (&b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"[..], "Git LFS pointer"),
        (b"<!doctype html>\n<html>", "HTML page"),
        (b"", "empty"),
        (&whole[..whole.len() - 1], "truncated"),
    ] {
        assert_refused(saved(bytes), words);
        fs::write(part(2), bytes).unwrap();
        assert_refused(part(1), words);
        assert_refused(part(1), "model-00002-of-00002.gguf");
    }
}

#[test]
fn a_tensor_that_lies_outside_the_file_is_refused() {
    let (whole, name) = (small().encode(32), b"output_norm.weight");
    // After its name come its rank, its one dimension and its type.
    let at = whole.windows(name.len()).position(|it| it == name).unwrap() + name.len() + 16;
    for offset in [whole.len() as u64, u64::MAX - 31] {
        let mut bytes = whole.clone();
        bytes[at..at + 8].copy_from_slice(&offset.to_le_bytes());
        assert_refused(saved(&bytes), "truncated");
    }
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let whole = small().encode(32);
    for len in (4..1200).step_by(37).chain([whole.len() - 1]) {
        assert_refused(saved(&whole[..len]), "truncated");
    }
}

#[test]
fn counts_that_no_file_could_hold_are_refused() {
    for (at, words) in [(8, "tensors"), (16, "keys"), (24, "bytes in a name")] {
        let mut bytes = small().encode(32);
        bytes[at..at + 8].fill(0xFF);
        assert_refused(saved(&bytes), words);
    }
}

#[test]
fn no_spoiled_header_byte_causes_a_panic() {
    let whole = small().encode(32);
    let file = saved(&whole);
    let mut refused = 0;
    for at in 0..1000 {
        let mut bytes = whole.clone();
        bytes[at] ^= 0xFF;
        fs::write(&file, bytes).unwrap();
        refused += usize::from(open(&file).and_then(|source| source.manifest(None)).is_err());
    }
    assert!(refused > 700, "{refused}");
}

#[test]
fn a_files_sampling_settings_are_kept_in_its_pack() {
    let mut model = small();
    model.set("general.sampling.top_k", json!(7));
    let files = Converted::new(saved(&model.encode(32)), None).pack.text_files().unwrap();
    assert_eq!(files["gguf_sampling.json"], br#"{"top_k":7}"#);
}
