//! Packs that are assembled from a program's weights, or made from other packs.

use std::{fs, ops::Range, path::Path, sync::atomic::AtomicBool};

use ganglion_kernels::Format;
use ganglion_model::{
    Activation, Architecture, BundleRow, Conversion, MatrixId, Pack, Part, Progress, Projection,
    Quant, Result, TrainedPredictor, Weights, assemble,
};
use tempfile::TempDir;

use crate::{bundles::*, fixtures::*, packs::assert_has_panel_checksums, writers::Safetensors};

/// A tiny checkpoint's tensors, found by their names.
struct Tensors(Safetensors, Architecture);

impl Tensors {
    fn of(model: &str) -> Self {
        let manifest = open(asset(model)).unwrap().manifest(Some(Quant::F32)).unwrap();
        let mut file = Safetensors::read(asset(model).join("model.safetensors"));
        if !file.0.contains_key("lm_head.weight") {
            file.rename(|name| name.replace("model.embed_tokens", "lm_head"));
        }
        Self(file, manifest.architecture)
    }

    fn bytes(&self, MatrixId { part, layer, expert }: MatrixId) -> Option<Vec<u8>> {
        let ffn = |dense: &str, routed: &str| match self.1.layers[layer].ffn.routing {
            Some(_) => format!("model.layers.{layer}.block_sparse_moe.experts.{expert}.{routed}"),
            None => format!("model.layers.{layer}.mlp.{dense}"),
        };
        let name = match part {
            Part::Embedding => "model.embed_tokens".to_owned(),
            Part::FinalNorm => "model.norm".to_owned(),
            Part::Output => "lm_head".to_owned(),
            Part::MixerNorm => format!("model.layers.{layer}.input_layernorm"),
            Part::Query | Part::QueryBias => format!("model.layers.{layer}.self_attn.q_proj"),
            Part::Key | Part::KeyBias => format!("model.layers.{layer}.self_attn.k_proj"),
            Part::Value | Part::ValueBias => format!("model.layers.{layer}.self_attn.v_proj"),
            Part::MixerOutput | Part::MixerOutputBias => {
                format!("model.layers.{layer}.self_attn.o_proj")
            }
            Part::FfnNorm => format!("model.layers.{layer}.post_attention_layernorm"),
            Part::Router => format!("model.layers.{layer}.block_sparse_moe.gate"),
            Part::Gate => ffn("gate_proj", "w1"),
            Part::Up => ffn("up_proj", "w3"),
            Part::Down => ffn("down_proj", "w2"),
            Part::PredictorFirst => ffn("predictor.fc1", "predictor.fc1"),
            Part::PredictorSecond => ffn("predictor.fc2", "predictor.fc2"),
            _ => return None,
        };
        let kind = if format!("{part:?}").ends_with("Bias") { "bias" } else { "weight" };
        let (dtype, _, bytes) = self.0.0.get(&format!("{name}.{kind}"))?;
        let format = serde_json::from_value(dtype.as_str()?.to_lowercase().into()).unwrap();
        let mut values = decode(format, bytes);
        if part == Part::Down && self.1.is_sparse() {
            let rows = values.chunks(self.1.layers[layer].ffn.neurons).map(<[f32]>::to_vec);
            values = transposed(&rows.collect()).concat();
        }
        Some(encode(Format::F32, &values))
    }
}

impl Weights for Tensors {
    fn format(&self, id: MatrixId) -> Option<Format> {
        self.bytes(id).map(|_| Format::F32)
    }

    fn read(&self, id: MatrixId, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let start = rows.start * (out.len() / rows.len());
        out.copy_from_slice(&self.bytes(id).unwrap()[start..][..out.len()]);
        Ok(())
    }

    fn firing(&self, _: usize, _: usize, neurons: Range<usize>) -> Option<f32> {
        Some(neurons.start as f32 / 256.0)
    }
}

fn reopen(path: &Path) -> Converted {
    let pack = Pack::open(path).unwrap();
    pack.verify().unwrap();
    Converted { pack, bytes: fs::read(path).unwrap() }
}

/// A pack of a tiny model, alone in its folder.
fn packed(model: &str, quant: Quant) -> (TempDir, Converted) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.pack");
    fs::write(&path, Converted::new(asset(model), Some(quant)).bytes).unwrap();
    (folder, reopen(&path))
}

/// Rates with many ties.
fn rates(pack: &Pack) -> Vec<Vec<f32>> {
    let layers = (0..).zip(&pack.manifest().architecture.layers);
    let noises = layers.map(|(seed, layer)| noise(seed, layer.ffn.experts() * layer.ffn.neurons));
    noises.map(|values| values.iter().map(|it| (it.abs() * 8.0).floor() / 8.0).collect()).collect()
}

/// The neurons from the highest rate to the lowest, found without a sort.
fn falling(rates: &[f32]) -> Vec<usize> {
    let with =
        |eighths: u8| (0..rates.len()).filter(move |&i| rates[i] * 8.0 == f32::from(eighths));
    (0..=8).rev().flat_map(with).collect()
}

fn picked(rows: &Rows, order: &[usize]) -> Rows {
    order.iter().map(|&index| rows[index].clone()).collect()
}

fn trained(rank: usize, layer: usize) -> TrainedPredictor {
    let [first, first_bias, second, second_bias] =
        [(0, rank * 64), (1, rank), (2, 256 * rank), (3, 256)]
            .map(|(seed, len)| noise(4 * layer as u32 + seed, len));
    TrainedPredictor { first, first_bias, second, second_bias }
}

/// Its matrix, and its bias as a column.
fn weights(converted: &Converted, projection: Projection) -> [Rows; 2] {
    let fixed = converted.pack.manifest().layout.fixed;
    [projection.weight, projection.bias.unwrap().into()].map(|it| converted.rows(fixed, it))
}

#[test]
fn assembled_weights_make_the_pack_that_their_checkpoint_makes() {
    for (model, quant) in [
        ("tiny-turbosparse", Quant::Q4_0),
        ("tiny-turbosparse-mixtral", Quant::F32),
        ("tiny-llama", Quant::Q8_0),
    ] {
        let (folder, expected) = packed(model, quant);
        let (tensors, path) = (Tensors::of(model), folder.path().join("assembled.pack"));
        let text = expected.pack.text_files().unwrap();
        let conversion = Conversion { quant: Some(quant), ..Conversion::default() };
        let pack = assemble(&tensors.1, &text, &tensors, &path, conversion).unwrap();
        pack.verify().unwrap();
        assert_eq!(pack.text_files().unwrap(), text);
        assert_eq!(pack.panel_checksums().unwrap(), expected.pack.panel_checksums().unwrap());

        let mut manifest = pack.manifest().clone();
        for layer in &mut manifest.layout.layers {
            let starts = layer.clusters.iter().map(|cluster| cluster.first_neuron as f32 / 256.0);
            assert!(layer.firing.drain(..).eq(starts));
        }
        assert!(&manifest == expected.pack.manifest(), "{model}");
    }
}

#[test]
fn a_model_that_is_not_whole_is_not_assembled() {
    let (mut tensors, folder) = (Tensors::of("tiny-bamboo"), TempDir::new().unwrap());
    tensors.0.0.remove("model.layers.1.mlp.up_proj.weight");
    let path = folder.path().join("model.pack");
    let outcome = assemble(&tensors.1, &[].into(), &tensors, &path, Conversion::default());
    assert_says(outcome, "it lacks the up matrix of layer 1");

    tensors.1.layers[0].ffn.activation = Activation::FatRelu { threshold: f32::NAN };
    let outcome = assemble(&tensors.1, &[].into(), &tensors, &path, Conversion::default());
    assert_says(outcome, "the activation's threshold is NaN");
    assert_eq!(files_in(folder.path()), [""; 0]);
}

#[test]
fn reordering_moves_each_experts_bundles_and_predictor_rows_together() {
    let (folder, old) = packed("tiny-turbosparse-mixtral", Quant::Q4_0);
    let (rates, path) = (rates(&old.pack), folder.path().join("model.pack"));
    let mut last = None;
    let progress = &mut |progress| last = Some(progress);
    let conversion = Conversion { progress: Some(progress), ..Conversion::default() };
    old.pack.reorder(&rates, &path, conversion).unwrap();
    assert!(last.is_some_and(|Progress { done, total }| done == total));

    let new = reopen(&path);
    let layout = &new.pack.manifest().layout;
    assert_eq!(new.pack.text_files().unwrap(), old.pack.text_files().unwrap());
    let kept = 4096..4096 + layout.predictors_start() as usize;
    assert!(new.bytes[kept.clone()] == old.bytes[kept]);
    for (index, layer) in layout.layers.iter().enumerate() {
        let mut means = Vec::new();
        for (expert, rates) in rates[index].chunks(256).enumerate() {
            let order = falling(rates);
            for row in BundleRow::ALL {
                let [old, new] = [&old, &new].map(|pack| bundle_rows(pack, index, expert, row));
                assert!(new == picked(&old, &order));
            }
            let predictor = layer.predictors[expert];
            let rows = |it: Projection| [&old, &new].map(|pack| pack.rows(layout.fixed, it.weight));
            let ([old_first, first], [old_second, second]) =
                (rows(predictor.first), rows(predictor.second));
            assert!(first == old_first && second == picked(&old_second, &order));
            let clusters = order.chunks(layer.clusters[0].neurons);
            means.extend(
                clusters.map(|it| it.iter().map(|&i| rates[i]).sum::<f32>() / it.len() as f32),
            );
        }
        assert_eq!(layer.firing, means);
    }
}

#[test]
fn trained_predictors_are_added_reordered_and_replaced() {
    let (folder, plain) = packed("tiny-bamboo", Quant::Q4_0);
    let path = folder.path().join("model.pack");
    let train = |pack: &Pack, rank, quant| {
        let conversion = Conversion { quant, ..Conversion::default() };
        pack.with_predictors(rank, |layer| Ok(trained(rank, layer)), &path, conversion).unwrap();
        reopen(&path)
    };
    let small = train(&plain.pack, 20, None);
    let (manifest, given) = (small.pack.manifest(), trained(20, 1));
    assert!(manifest.architecture.layers[1].ffn.predictor.is_some_and(|it| it.trained));
    let predictor = manifest.layout.layers[1].predictors[0];
    let rows = |values: &[f32], cols| values.chunks(cols).map(<[f32]>::to_vec).collect();
    for (found, weight, bias, cols, shape) in [
        (predictor.first, &given.first, &given.first_bias, 64, (32, 64)),
        (predictor.second, &given.second, &given.second_bias, 20, (256, 32)),
    ] {
        let weight = rounded(Format::Q8_0, &rows(weight, cols), shape);
        let bias = rounded(Format::F32, &rows(bias, 1), (shape.0, 1));
        assert!(weights(&small, found) == [weight, bias]);
    }
    let sums =
        |pack: &Pack| pack.manifest().layout.extents().skip(1).map(|it| it.1).collect::<Vec<_>>();
    assert_eq!(sums(&small.pack), sums(&plain.pack));

    // The second matrix is too large to be reordered in one pass.
    let large = train(&small.pack, 3500, Some(Quant::F32));
    let rates = rates(&large.pack);
    large.pack.reorder(&rates, &path, Conversion::default()).unwrap();
    let second = large.pack.manifest().layout.layers[1].predictors[0].second;
    let expected = weights(&large, second).map(|rows| picked(&rows, &falling(&rates[1])));
    assert!(weights(&reopen(&path), second) == expected);

    assert!(train(&large.pack, 20, None).bytes == small.bytes);
}

#[test]
fn a_pack_in_parts_is_reordered_as_the_whole_is() {
    let (folder, whole) = packed("tiny-turbosparse", Quant::Q8_0);
    let parts = whole.pack.split(folder.path().join("parts"), 12 << 10).unwrap();
    let path = folder.path().join("reordered.pack");
    let [from_whole, from_parts] = [&whole.pack, &Pack::open(&parts[0]).unwrap()].map(|pack| {
        pack.reorder(&rates(pack), &path, Conversion::default()).unwrap();
        fs::read(&path).unwrap()
    });
    assert!(from_whole == from_parts);
}

#[test]
fn an_older_pack_gains_panel_checksums_when_it_is_rewritten() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.pack");
    let old = Pack::open(asset("formats/version-2.pack")).unwrap();
    old.reorder(&rates(&old), &path, Conversion::default()).unwrap();
    assert_has_panel_checksums(&reopen(&path));
}

/// A model whose embedding and output rows, of any number, hold their own numbers.
struct Numbered<'a>(&'a Tensors);

impl Weights for Numbered<'_> {
    fn format(&self, id: MatrixId) -> Option<Format> {
        match id.part {
            Part::Embedding | Part::Output => Some(Format::Q4_0),
            _ => self.0.format(id),
        }
    }

    fn read(&self, id: MatrixId, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        if self.format(id) != Some(Format::Q4_0) {
            return self.0.read(id, rows, out);
        }
        out.fill(0);
        let size = out.len() / rows.len();
        for (row, out) in rows.zip(out.chunks_mut(size)) {
            out[2..6].copy_from_slice(&(row as u32).to_le_bytes());
        }
        Ok(())
    }
}

#[test]
fn a_table_of_many_pieces_and_reads_has_the_checksum_of_every_panel() {
    let (mut tensors, folder) = (Tensors::of("tiny-bamboo"), TempDir::new().unwrap());
    // The checksums alone take two reads, and a panel's 576 bytes divide no read.
    tensors.1.vocab = 1_100_001;
    let (path, weights) = (folder.path().join("model.pack"), Numbered(&tensors));
    let pack = assemble(&tensors.1, &[].into(), &weights, &path, Conversion::default()).unwrap();
    assert_has_panel_checksums(&reopen(&path));
    pack.with_predictors(32, |layer| Ok(trained(32, layer)), &path, Conversion::default()).unwrap();
    assert_has_panel_checksums(&reopen(&path));
}

#[test]
fn panel_checksums_take_neither_the_place_nor_the_name_of_a_text_file() {
    let (tensors, folder) = (Tensors::of("tiny-llama"), TempDir::new().unwrap());
    let path = folder.path().join("model.pack");
    let with = |text| assemble(&tensors.1, &text, &tensors, &path, Conversion::default());
    let full =
        with((0..16).map(|number| (format!("{number}.txt"), vec![number])).collect()).unwrap();
    assert_eq!((full.text_files().unwrap().len(), full.panel_checksums().unwrap()), (16, None));
    assert_says(
        with([("panel_checksums.bin".into(), vec![0])].into()),
        "no text file may be called",
    );
}

#[test]
fn damage_is_not_given_new_checksums() {
    let (folder, whole) = packed("tiny-bamboo", Quant::Q4_0);
    let path = folder.path().join("model.pack");
    let layout = &whole.pack.manifest().layout;
    let extents: Vec<_> = layout.extents().map(|(extent, _)| extent).collect();
    for extent in [extents[0], extents[1], extents[extents.len() - 1]] {
        let mut bytes = whole.bytes.clone();
        bytes[extent.offset as usize + 20] ^= 1;
        fs::write(&path, &bytes).unwrap();
        let (pack, words) = (Pack::open(&path).unwrap(), format!("byte {} fails", extent.offset));
        assert_says(pack.reorder(&rates(&pack), &path, Conversion::default()), &words);
        let layer = |layer| Ok(trained(32, layer));
        assert_says(pack.with_predictors(32, layer, &path, Conversion::default()), &words);
        assert!(fs::read(&path).unwrap() == bytes);
        assert_eq!(files_in(folder.path()), ["model.pack"]);
    }
}

#[test]
fn what_cannot_be_rewritten_is_refused_and_leaves_no_file() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("new.pack");
    let [dense, own, plain] = ["tiny-llama", "tiny-turbosparse", "tiny-bamboo"]
        .map(|it| Converted::new(asset(it), None).pack);
    let train = |pack: &Pack, rank, given: TrainedPredictor| {
        pack.with_predictors(rank, |_| Ok(given.clone()), &path, Conversion::default())
    };
    assert_says(train(&dense, 32, trained(32, 0)), "no exact zeros");
    assert_says(train(&own, 32, trained(32, 0)), "a predictor of its own");
    assert_says(train(&plain, 0, trained(0, 0)), "rank is 0");
    assert_says(train(&plain, 32, trained(31, 0)), "has 1984 values, not 32 × 64");
    let second_bias = vec![f32::NAN; 256];
    assert_says(
        train(&plain, 32, TrainedPredictor { second_bias, ..trained(32, 0) }),
        "not finite",
    );

    assert_says(dense.reorder(&rates(&dense), &path, Conversion::default()), "no exact zeros");
    let mut wrong = rates(&plain);
    wrong[1][7] = f32::NAN;
    for rates in [&wrong[..], &wrong[..1]] {
        assert_says(plain.reorder(rates, &path, Conversion::default()), "from 0 to 1 for each");
    }
    let conversion = Conversion { cancel: Some(&AtomicBool::new(true)), ..Conversion::default() };
    assert_says(plain.reorder(&rates(&plain), &path, conversion), "cancelled");
    assert_eq!(files_in(folder.path()), [""; 0]);
}
