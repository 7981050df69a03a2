//! Sparse checkpoints, whose neurons must come out of their bundles as they went in.

use std::fs;

use ganglion_kernels::{Format, dequantize, from_bundle_row, quantize};
use ganglion_model::{Bundle, BundleRow, Conversion, Pack, Quant, checksum};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    fixtures::*,
    packs::{open_bytes, with_index},
    writers::{Gguf, GgufTensor, Safetensors},
};

pub type Rows = Vec<Vec<f32>>;

/// Values that do not repeat, and that no two calls share.
pub fn noise(seed: u32, len: usize) -> Vec<f32> {
    let value = |i: u32| checksum(&(i ^ seed << 24).wrapping_mul(0x9E37_79B9).to_le_bytes());
    (0..len as u32).map(|i| (value(i) >> 8) as f32 / (1 << 23) as f32 - 1.0).collect()
}

pub fn encode(format: Format, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; format.row_bytes(values.len())];
    quantize(format, values, &mut bytes);
    bytes
}

pub fn decode(format: Format, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / format.block_bytes() * format.block_len()];
    dequantize(format, bytes, &mut values);
    values
}

/// What `rows` come to in `format`, with zeros up to `shape`.
pub fn rounded(format: Format, rows: &Rows, shape: (usize, usize)) -> Rows {
    let round = |index| {
        let mut row: Vec<f32> = rows.get(index).cloned().unwrap_or_default();
        row.resize(shape.1, 0.0);
        decode(format, &encode(format, &row))
    };
    (0..shape.0).map(round).collect()
}

pub fn source_rows(file: &Safetensors, name: &str) -> Rows {
    let (_, shape, bytes) = &file.0[&format!("model.layers.{name}.weight")];
    let cols = shape[1].as_u64().unwrap() as usize;
    decode(Format::Bf16, bytes).chunks(cols).map(<[f32]>::to_vec).collect()
}

pub fn transposed(rows: &Rows) -> Rows {
    (0..rows[0].len()).map(|col| rows.iter().map(|row| row[col]).collect()).collect()
}

/// One of the three rows of each of an expert's bundles.
pub fn bundle_rows(converted: &Converted, layer: usize, expert: usize, row: BundleRow) -> Rows {
    let (manifest, mut rows) = (converted.pack.manifest(), Vec::new());
    for cluster in manifest.layout.layers[layer].clusters_of(expert) {
        let bundle = cluster.bundle().unwrap();
        let mut blocks = vec![0; bundle.format(row).row_bytes(manifest.architecture.hidden)];
        for bytes in converted.extent(cluster.extent).chunks(bundle.bytes()) {
            assert!(bundle.is_intact(bytes, row));
            from_bundle_row(bundle.format(row), &bytes[bundle.range(row)], &mut blocks);
            rows.push(decode(bundle.format(row), &blocks));
        }
    }
    rows
}

/// `names` are those of the gate, up and down matrices after the layer's number.
#[track_caller]
fn assert_bundled(
    converted: &Converted,
    file: &Safetensors,
    names: [&str; 3],
    at: (usize, Format),
) {
    let (expert, format) = at;
    for (row, name) in BundleRow::ALL.into_iter().zip(names) {
        let rows = source_rows(file, &format!("1.{name}"));
        let rows = if row == BundleRow::Down { transposed(&rows) } else { rows };
        let expected = rounded(format, &rows, (rows.len(), rows[0].len()));
        assert!(bundle_rows(converted, 1, expert, row) == expected, "{row:?} in {format}");
    }
}

const MLP: [&str; 3] = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"];

fn first_bundle(pack: &Pack) -> Bundle {
    pack.manifest().layout.layers[0].clusters[0].bundle().unwrap()
}

#[test]
fn each_recipe_bundles_a_neurons_gate_up_and_down() {
    let file = Safetensors::read(asset("tiny-bamboo/model.safetensors"));
    for (quant, format) in [
        (Quant::F32, Format::F32),
        (Quant::F16, Format::F16),
        (Quant::Bf16, Format::Bf16),
        (Quant::Q8_0, Format::Q8_0),
        (Quant::Q5_0, Format::Q8_0),
        (Quant::Q4_0, Format::Q4_0),
        (Quant::Q4KM, Format::Q4_0),
    ] {
        let converted = Converted::new(asset("tiny-bamboo"), Some(quant));
        assert_bundled(&converted, &file, MLP, (0, format));
        assert!(converted.pack.manifest().layout.layers[1].clusters.len() >= 6);
    }
}

#[test]
fn each_expert_has_its_own_bundles_and_predictor() {
    let file = Safetensors::read(asset("tiny-turbosparse-mixtral/model.safetensors"));
    let converted = Converted::new(asset("tiny-turbosparse-mixtral"), Some(Quant::Q8_0));
    let layout = &converted.pack.manifest().layout;
    assert!(layout.layers[1].predictors.len() > 1);
    for (expert, predictor) in layout.layers[1].predictors.iter().enumerate() {
        let name = |matrix| format!("block_sparse_moe.experts.{expert}.{matrix}");
        let names = ["w1", "w3", "w2"].map(name);
        assert_bundled(&converted, &file, names.each_ref().map(|it| &**it), (expert, Format::Q8_0));
        let second = source_rows(&file, &format!("1.{}", name("predictor.fc2")));
        let expected = rounded(Format::Q8_0, &second, (256, 32));
        assert!(converted.rows(layout.fixed, predictor.second.weight) == expected);
    }
}

#[test]
fn a_down_matrix_of_many_pieces_is_transposed_by_any_number_of_threads() {
    // No block divides these rows, so they are bundled in F16, and their last strip is short.
    let (hidden, neurons) = (72, 6001);
    let head_dim = open(asset("tiny-bamboo")).unwrap().manifest(None).unwrap().architecture.ropes
        [0]
    .frequencies
    .len()
        * 2;
    let sizes = json!({"hidden_size": hidden, "intermediate_size": neurons, "head_dim": head_dim});
    let folder = configured("tiny-bamboo", sizes);
    Safetensors::edit(&folder, |file| {
        for (seed, (name, (_, shape, bytes))) in (0..).zip(&mut file.0) {
            let mut dims: Vec<usize> = serde_json::from_value(shape.take()).unwrap();
            let is_output = name.contains("o_proj") || name.contains("down_proj");
            let axis = if is_output { 0 } else { dims.len() - 1 };
            dims[axis] = hidden;
            if name.contains(".mlp.") {
                dims[1 - axis] = neurons;
            }
            (*shape, *bytes) =
                (json!(dims), encode(Format::Bf16, &noise(seed, dims.iter().product())));
        }
    });
    let file = Safetensors::read(folder.path().join("model.safetensors"));
    let converted = Converted::new(&folder, Some(Quant::Q4_0));
    assert_bundled(&converted, &file, MLP, (0, Format::F16));

    let path = folder.path().join("model.pack");
    let conversion = Conversion { quant: Some(Quant::Q4_0), threads: 0, ..Conversion::default() };
    open(&folder).unwrap().convert(&path, conversion).unwrap();
    assert!(fs::read(&path).unwrap() == converted.bytes);
}

#[test]
fn a_rank_that_splits_a_block_is_padded_with_zeros() {
    let file = Safetensors::read(asset("tiny-turbosparse/model.safetensors"));
    for (quant, format, rank) in [(Quant::Q4KM, Format::Q4_0, 64), (Quant::F32, Format::F32, 41)] {
        let converted = Converted::new(asset("tiny-turbosparse"), Some(quant));
        let manifest = converted.pack.manifest();
        assert_eq!(manifest.architecture.layers[1].ffn.predictor.unwrap().rank, rank);
        let predictor = manifest.layout.layers[1].predictors[0];
        for (name, found, shape) in
            [("fc1", predictor.first, (rank, 64)), ("fc2", predictor.second, (256, rank))]
        {
            let rows = source_rows(&file, &format!("1.mlp.predictor.{name}"));
            let found = converted.rows(manifest.layout.fixed, found.weight);
            assert!(found == rounded(format, &rows, shape), "{name} in {format}");
        }
    }
}

#[test]
fn quantized_weights_keep_their_values_or_are_refused() {
    let folder = TempDir::new().unwrap();
    let powerinfer = |kind, format| {
        let mut file = Gguf::llama(64, 16, 96);
        file.tensors.retain(|tensor| !tensor.name.contains("down"));
        file.add_counting("blk.0.fc1.weight", &[64, 5]);
        file.add_counting("blk.0.fc2.weight", &[5, 96]);
        let (name, bytes) =
            ("blk.0.ffn_down_t.weight".to_owned(), encode(format, &noise(0, 96 * 64)));
        file.tensors.push(GgufTensor { name, dims: vec![64, 96], kind, bytes });
        let path = folder.path().join("model.gguf");
        fs::write(&path, [b"PWRI", &file.encode(32)[4..]].concat()).unwrap();
        path
    };
    let converted = Converted::new(powerinfer(8, Format::Q8_0), Some(Quant::Q4_0));
    let formats = BundleRow::ALL.map(|row| first_bundle(&converted.pack).format(row));
    assert_eq!(formats, [Format::Q4_0, Format::Q4_0, Format::Q8_0]);
    let expected = decode(Format::Q8_0, &encode(Format::Q8_0, &noise(0, 96 * 64)));
    assert!(bundle_rows(&converted, 0, 0, BundleRow::Down).concat() == expected);

    assert_refused(powerinfer(6, Format::Q5_0), "the down matrix of layer 0 is in Q5_0");
}

#[test]
fn a_header_has_a_checksum_for_each_row() {
    let converted = Converted::new(asset("tiny-bamboo"), Some(Quant::F16));
    let cluster = converted.pack.manifest().layout.layers[0].clusters[0];
    let bundle = first_bundle(&converted.pack);
    let mut bytes = converted.extent(cluster.extent)[..32 + 3 * 128].to_vec();
    let sums = bytes[32..].chunks(128).flat_map(|row| checksum(row).to_le_bytes());
    assert_eq!(bytes[..32], sums.chain([0; 20]).collect::<Vec<_>>());

    let intact = |bytes: &[u8]| BundleRow::ALL.map(|row| bundle.is_intact(bytes, row));
    assert_eq!(intact(&bytes[..32 + 128]), [true, false, false]);
    bytes[32 + 128] ^= 1;
    assert_eq!(intact(&bytes), [true, false, true]);
    assert_eq!(intact(&vec![0; bytes.len()]), [false; 3]);
}

#[test]
fn what_a_model_lacks_does_not_show_in_its_description() {
    let (dense, sparse) =
        ["tiny-llama", "tiny-bamboo"].map(|it| Converted::new(asset(it), None)).into();
    assert_eq!([dense.bytes[8], sparse.bytes[8]], [4, 4]);
    // Saved conversations are matched to their model by the first.
    let manifest = dense.pack.manifest();
    let texts = format!("{:?}{}", manifest.architecture, serde_json::to_string(manifest).unwrap());
    for absent in [
        "predictor",
        "firing",
        "shared",
        "logit_cap",
        "layer_embedding",
        "normalize_values",
        "streams",
        "ngram",
        "draft_head",
        "indexer",
        "groups",
    ] {
        assert!(!texts.contains(absent), "{absent}");
    }

    let folder = TempDir::new().unwrap();
    let parts = sparse.pack.split(folder.path().join("model.pack"), 64 << 10).unwrap();
    assert_eq!(Pack::open(&parts[1]).unwrap().manifest(), sparse.pack.manifest());
}

#[test]
fn a_sparse_manifest_that_contradicts_itself_is_refused() {
    let converted = Converted::new(asset("tiny-turbosparse"), Some(Quant::Q4_0));
    let layers = &converted.pack.manifest().layout.layers;
    let (clusters, earlier) = (layers[1].clusters.len(), layers[0].predictors[0].second.weight);
    for (pointer, value, words) in [
        ("architecture/layers/1/ffn/activation", json!("silu"), "not sparse has a predictor"),
        ("architecture/layers/1/ffn/predictor", Value::Null, "1 predictors, not 0"),
        ("architecture/layers/1/ffn/predictor/rank", json!(u32::MAX), "rank is"),
        ("architecture/layers/1/ffn/predictor/rank", json!(32), "is 64 × 64, not 32 × 64"),
        ("layout/layers/0/predictors/0/first/weight/offset", json!(0), "outside its extent"),
        ("layout/layers/1/predictors/0/first/weight/offset", json!(earlier.offset), "overlaps"),
        ("layout/layers/1/clusters/shapes/0/layout", json!("panels"), "does not suit"),
        ("layout/layers/1/clusters/shapes/0/up/format", json!("q5_0"), "a row in Q5_0"),
        ("layout/layers/1/clusters/shapes/0/up/offset", json!(64), "not of the layer's shape"),
        ("layout/layers/1/clusters/shapes/0/len", json!(28671), "do not fill its extent"),
        ("layout/layers/1/firing", json!([0.5]), "have 1 firing rates"),
        ("layout/layers/1/firing", json!(vec![1.5; clusters]), "a firing rate is 1.5"),
    ] {
        let bytes = with_index(&converted.bytes, &format!("/manifest/{pointer}"), value);
        assert_says(open_bytes(&bytes), words);
    }
}
