//! Bamboo, TurboSparse, ProSparse and ReluLLaMA, from safetensors and from PowerInfer's files.

use std::{fs, path::Path};

use ganglion_model::{Activation, Architecture, PredictorInput, Quant};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    fixtures::*,
    writers::{Gguf, Safetensors},
};

const TURBOSPARSE: &str = "tiny-turbosparse";
const MIXTRAL: &str = "tiny-turbosparse-mixtral";
const PROSPARSE: &str = "tiny-prosparse";

fn architecture(model: impl AsRef<Path>) -> Architecture {
    open(&model).unwrap().manifest(None).unwrap().architecture
}

fn window(model: impl AsRef<Path>) -> Option<usize> {
    let attention = *architecture(model).layers[0].mixer.attention().unwrap();
    attention.window
}

fn without_key(name: &str, key: &str) -> TempDir {
    let folder = configured(name, json!({"max_position_embeddings": 32768}));
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config.as_object_mut().unwrap().remove(key).unwrap();
    fs::write(path, config.to_string()).unwrap();
    folder
}

fn edited(name: &str, change: impl FnOnce(&mut Safetensors)) -> TempDir {
    let folder = copy_of(name);
    Safetensors::edit(&folder, change);
    folder
}

#[test]
fn each_family_has_its_activation() {
    for (model, activation) in [
        (copy_of("tiny-bamboo"), Activation::DoubleRelu),
        (copy_of(TURBOSPARSE), Activation::DoubleRelu),
        (copy_of(MIXTRAL), Activation::DoubleRelu),
        (copy_of(PROSPARSE), Activation::FatRelu { threshold: 0.6 }),
        (
            configured(PROSPARSE, json!({"hidden_act": "shiftrelu", "hidden_act_param": 1})),
            Activation::ShiftedRelu { shift: 1.0 },
        ),
        (configured(PROSPARSE, json!({"hidden_act": "relu"})), Activation::Relu),
        (configured(PROSPARSE, json!({"hidden_act": "silu"})), Activation::Silu),
        (configured("tiny-llama", json!({"hidden_act": "relu"})), Activation::Relu),
    ] {
        let layers = architecture(&model).layers;
        assert!(layers.iter().all(|layer| layer.ffn.activation == activation), "{layers:?}");
    }
}

#[test]
fn predictors_take_their_ranks_from_their_tensors() {
    use PredictorInput::{Normed, Residual};
    for (name, ranks, input, threshold) in [
        ("tiny-bamboo", &[][..], Residual, 0.0),
        (PROSPARSE, &[], Residual, 0.0),
        (TURBOSPARSE, &[32, 41, 64], Residual, 0.0),
        (MIXTRAL, &[32, 32], Normed, 0.0),
        ("tiny-bamboo.powerinfer.gguf", &[32, 48], Residual, -f32::from_bits(1)),
        ("tiny-relu.powerinfer.gguf", &[32, 48], Residual, 0.249_999_99),
    ] {
        // A quantized predictor's rank is padded.
        let manifest = open(asset(name)).unwrap().manifest(Some(Quant::F32)).unwrap();
        let found = manifest.architecture.layers.iter().filter_map(|layer| layer.ffn.predictor);
        let found: Vec<_> = found.map(|it| (it.rank, it.input, it.threshold, it.trained)).collect();
        let expected: Vec<_> = ranks.iter().map(|&rank| (rank, input, threshold, false)).collect();
        assert_eq!(found, expected, "in {name}");
    }
}

#[test]
fn a_sliding_window_is_kept_and_has_its_family_s_default() {
    assert_eq!(window(asset(TURBOSPARSE)), Some(44));
    assert_eq!(window(configured(TURBOSPARSE, json!({"sliding_window": null}))), None);
    assert_eq!(window(without_key(TURBOSPARSE, "sliding_window")), Some(4096));
    assert_eq!(window(without_key(MIXTRAL, "sliding_window")), None);
    assert_eq!(window(configured(MIXTRAL, json!({"sliding_window": 7}))), Some(7));
}

#[test]
fn the_experts_of_a_layer_may_lie_in_different_shards() {
    let folder = copy_of(MIXTRAL);
    Safetensors::shard(folder.path());
    assert_same_model(&folder, MIXTRAL);
}

#[test]
fn sparse_settings_that_cannot_be_honoured_are_refused_by_name() {
    for (name, changes, words) in [
        (TURBOSPARSE, json!({"hidden_act": "silu"}), "`hidden_act` is \"silu\""),
        (TURBOSPARSE, json!({"hidden_act": null}), "`hidden_act` is not set"),
        (TURBOSPARSE, json!({"sliding_window": 0}), "window is 0"),
        (
            TURBOSPARSE,
            json!({"model_type": "llama", "sliding_window": null}),
            "fc1.weight` has no place",
        ),
        (MIXTRAL, json!({"hidden_act": "relu2"}), "relu2"),
        (MIXTRAL, json!({"num_local_experts": 3}), "experts.3.predictor.fc1.weight` has no place"),
        (PROSPARSE, json!({"hidden_act": "leaky_relu"}), "leaky_relu"),
        (PROSPARSE, json!({"hidden_act": null}), "`hidden_act` is not set"),
        (PROSPARSE, json!({"hidden_act_param": null}), "`hidden_act_param` is not set"),
        (PROSPARSE, json!({"hidden_act_param": "0.01"}), "not a number"),
        (PROSPARSE, json!({"hidden_act_param": 1e300}), "is inf"),
        (PROSPARSE, json!({"model_type": "llama"}), "fatrelu"),
        (PROSPARSE, json!({"sliding_window": 16}), "sliding_window"),
    ] {
        assert_refused(configured(name, changes), words);
    }
}

#[test]
fn a_missing_predictor_or_expert_is_named() {
    for (name, part, words) in [
        (TURBOSPARSE, "1.mlp.predictor", "lacks the first predictor matrix of layer 1"),
        (TURBOSPARSE, "predictor.fc1", "lacks the first predictor matrix of layer 0"),
        (TURBOSPARSE, "2.mlp.predictor.fc2", "lacks the second predictor matrix of layer 2"),
        (MIXTRAL, "predictor", "lacks the first predictor matrix of layer 0"),
        (MIXTRAL, "1.block_sparse_moe.experts.2.predictor.fc2", "of layer 1 for expert 2"),
        (MIXTRAL, "experts.3.w2", "lacks the down matrix of layer 0 for expert 3"),
    ] {
        assert_refused(edited(name, |file| file.0.retain(|name, _| !name.contains(part))), words);
    }
}

#[test]
fn a_predictor_or_expert_that_does_not_suit_the_others_is_refused() {
    let predictor = |layer, part| format!("model.layers.{layer}.mlp.predictor.{part}");
    for (from, to, words) in [
        (
            predictor(0, "fc2.weight"),
            predictor(1, "fc2.weight"),
            "is [256, 32], but the settings and its layer's rank make it [256, 41]",
        ),
        (predictor(0, "fc2.weight"), predictor(0, "fc1.weight"), "make it [256, 64]"),
        ("model.norm.weight".into(), predictor(0, "fc1.bias"), "fc1.bias` has no place"),
    ] {
        assert_refused(edited(TURBOSPARSE, |file| file.duplicate(&from, &to)), words);
    }
    let empty = (json!("BF16"), json!([0, 64]), Vec::new());
    let folder = edited(TURBOSPARSE, |file| _ = file.0.insert(predictor(0, "fc1.weight"), empty));
    assert_refused(folder, "rank is 0");

    let name = "model.layers.0.block_sparse_moe.experts.1.w1.weight";
    let folder = edited(MIXTRAL, |file| file.0.get_mut(name).unwrap().0 = json!("F16"));
    assert_refused(folder, "in another expert");
}

#[test]
fn powerinfer_s_magic_decides_what_a_file_must_hold() {
    let activation = |name| architecture(asset(name)).layers[0].ffn.activation;
    assert_eq!(activation("tiny-relu.powerinfer.gguf"), Activation::Relu);
    assert_eq!(activation("tiny-bamboo.powerinfer.gguf"), Activation::DoubleRelu);

    let folder = TempDir::new().unwrap();
    let write = |file: &Gguf, magic: &[u8]| {
        let path = folder.path().join("model");
        fs::write(&path, [magic, &file.encode(32)[4..]].concat()).unwrap();
        path
    };
    let mut file = Gguf::llama(32, 16, 64);
    assert_refused(write(&file, b"PWRI"), "lacks the first predictor matrix of layer 0");
    file.add_counting("blk.0.fc1.weight", &[32, 5]);
    file.add_counting("blk.0.fc2.weight", &[5, 64]);
    assert_refused(write(&file, b"PWRI"), "`blk.0.ffn_down.weight` has no place");
    file.tensors.retain(|tensor| !tensor.name.contains("down"));
    file.add_counting("blk.0.ffn_down_t.weight", &[32, 64]);
    assert_eq!(architecture(write(&file, b"PWRI")).layers[0].ffn.predictor.unwrap().rank, 5);
    assert_refused(write(&file, b"GGUF"), "`blk.0.fc1.weight` has no place");

    let not_a_number = [6_u32.to_le_bytes(), f32::NAN.to_le_bytes()].concat();
    file.keys.insert("powerinfer.sparse_threshold".to_owned(), not_a_number);
    assert_refused(write(&file, b"PWRI"), "`powerinfer.sparse_threshold` is not finite");
    for name in ["falcon", "opt", "granitemoe"] {
        file.set("general.architecture", json!(name));
        let words =
            format!("`{name}` is not supported. Choose a model of one of these: llama, bamboo");
        assert_refused(write(&file, b"PWRI"), &words);
    }
}
