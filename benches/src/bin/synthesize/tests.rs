//! Both files of a shrunken model, read back by the engine's own readers.

use std::{collections::HashSet, fs, path::Path};

use ganglion_kernels::{Format, PANEL_ROWS, dequantize, from_bundle_row, panel_row};
use ganglion_model::{BundleRow, Conversion, Extent, Layout, Pack, Part, Source, Table, Tensor};

use crate::{
    check, cycle::FIRST_ON_CYCLE, gguf, model::Model, shape::Shape, vocabulary::Vocabulary,
    write_pack,
};

const SMALL: Shape = Shape {
    vocab: 320,
    hidden: 512,
    layers: 2,
    heads: 8,
    kv_heads: 2,
    neurons: 256,
    ranks: &[128, 160],
    ..Shape::SPARSE_7B
};

type Rows = Vec<Vec<f32>>;

fn write(shape: Shape, pack: &Path) -> (Model, Vocabulary) {
    let source = Source::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../assets/tiny-llama"));
    let vocabulary = Vocabulary::cut(&source.unwrap(), shape.vocab).unwrap();
    let model = Model::new(shape, 7, false);
    write_pack(&model, &vocabulary, pack).unwrap();
    (model, vocabulary)
}

/// A pack's layout and bytes.
struct Opened(Layout, Vec<u8>);

impl Opened {
    fn new(path: &Path) -> Self {
        Self(Pack::open(path).unwrap().manifest().layout.clone(), fs::read(path).unwrap())
    }

    fn panels(&self, extent: Extent, tensor: Tensor) -> Rows {
        let Tensor { format, rows, cols, .. } = tensor;
        let bytes = &self.1[extent.offset as usize..][tensor.range()];
        let panels: Vec<_> = bytes.chunks(format.panel_bytes(cols)).collect();
        let row = |row| {
            decode(format, cols, |out| {
                panel_row(format, panels[row / PANEL_ROWS], row % PANEL_ROWS, out);
            })
        };
        (0..rows).map(row).collect()
    }

    /// The embeddings, the output matrix and attention.
    fn outside_ffn(&self) -> Vec<Rows> {
        let Layout { fixed, embedding, output, layers, .. } = &self.0;
        let Table { extent, tensor, .. } = embedding.table().unwrap();
        let parts = [Part::Query, Part::Key, Part::Value, Part::MixerOutput];
        let others =
            layers.iter().flat_map(|layer| parts.map(|part| (*fixed, layer.weights[&part])));
        let all = [(extent, tensor), (*fixed, *output)].into_iter().chain(others);
        all.map(|(extent, tensor)| self.panels(extent, tensor)).collect()
    }

    /// Each neuron's gate, up and down weights.
    fn neurons(&self) -> Vec<[Vec<f32>; 3]> {
        let mut neurons = Vec::new();
        for cluster in self.0.clusters() {
            if let Some(bundle) = cluster.bundle() {
                let bundles = self.1[cluster.extent.offset as usize..].chunks(bundle.bytes());
                neurons.extend(bundles.take(cluster.neurons).map(|bytes| {
                    BundleRow::ALL.map(|row| {
                        let (format, bytes) = (bundle.format(row), &bytes[bundle.range(row)]);
                        decode(format, SMALL.hidden, |out| from_bundle_row(format, bytes, out))
                    })
                }));
            } else {
                let [gate, up, down] = [cluster.gate, cluster.up, cluster.down]
                    .map(|tensor| self.panels(cluster.extent, tensor));
                let down = (0..).map(|neuron| down.iter().map(|row| row[neuron]).collect());
                neurons.extend(gate.into_iter().zip(up).zip(down).map(|((g, u), d)| [g, u, d]));
            }
        }
        neurons
    }
}

fn decode(format: Format, cols: usize, read: impl Fn(&mut [u8])) -> Vec<f32> {
    let (mut blocks, mut values) = (vec![0; format.row_bytes(cols)], vec![0.0; cols]);
    read(&mut blocks);
    dequantize(format, &blocks, &mut values);
    values
}

#[test]
fn the_pack_and_the_gguf_hold_the_same_weights() {
    let folder = tempfile::tempdir().unwrap();
    let [sparse, gguf, dense] = ["a.pack", "a.gguf", "b.pack"].map(|name| folder.path().join(name));
    let (model, vocabulary) = write(SMALL, &sparse);
    gguf::write(&model, &vocabulary, &gguf).unwrap();
    Source::open(gguf).unwrap().convert(&dense, Conversion::default()).unwrap();

    let (sparse, dense) = (Opened::new(&sparse), Opened::new(&dense));
    assert!(sparse.outside_ffn() == dense.outside_ffn());
    assert_eq!(sparse.neurons().len(), SMALL.layers * SMALL.neurons);
    assert!(sparse.neurons() == dense.neurons());
}

#[test]
fn decoding_is_as_sparse_as_asked_and_does_not_loop() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.pack");
    let Shape { predictor_input, density, skews, .. } = Shape::SPARSE_47B;
    let mixture = Shape { experts: 4, predictor_input, density, skews, ..SMALL };
    // The shares that fire are the paper's.
    for (shape, expected) in [(SMALL, 0.10), (mixture, 0.15)] {
        write(shape, &path);
        let cycle = shape.vocab - FIRST_ON_CYCLE;
        let report = check::measure(&path, shape, cycle).unwrap();
        for reply in report.tokens.chunks(cycle) {
            assert_eq!(HashSet::<_>::from_iter(reply).len(), cycle, "{reply:?}");
        }
        let [predicted, fired] = report.tally.density();
        assert!((fired / expected - 1.0).abs() < 0.15, "{fired}");
        assert!((fired / predicted - 0.8).abs() < 0.05, "{fired} of {predicted}");
    }
}
